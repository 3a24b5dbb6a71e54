// Element-wise rules that run while gradients are being gathered.
#pragma once

#include <limits>

#include "core/math.h"
#include "core/multi_tensor.h"

namespace metaopt {

template <class T>
METAOPT_INLINE void exchange(T& a, T& b) {
  const T held = a;
  a = b;
  b = held;
}

// Raises a flag if any value is infinite or NaN.
struct FlagNonFinite {
  struct Entry : TensorEntry {
    const void* values;
  };

  int32_t* flag;

  template <class Stored, class Team>
  METAOPT_DEVICE void apply(const Team& team, const Entry& entry, Span span) const {
    using T = Compute<Stored>;
    constexpr T kLargest = std::numeric_limits<T>::max();
    int found = 0;
    team.transform(
        span.size, [&](T value) { found |= !(math::abs(value) <= kLargest); },
        span.of<Stored>(entry.values));
    if (found) team.raise(flag);
  }
};

// Scales the previous point's gradient, or zeroes it for a parameter that has taken no step yet.
struct Discount {
  struct Entry : TensorEntry {
    void* gradient;
    const int64_t* step;
  };

  double factor;

  template <class Stored, class Team>
  METAOPT_DEVICE void apply(const Team& team, const Entry& entry, Span span) const {
    using T = Compute<Stored>;
    const T scale = *entry.step == 0 ? T(0) : static_cast<T>(factor);
    team.transform(
        span.size, [=](T& gradient) { gradient *= scale; }, span.of<Stored>(entry.gradient));
  }
};

// Exchanges the parameters with other weights.
struct Swap {
  struct Entry : TensorEntry {
    void* first;
    void* second;
  };

  template <class Stored, class Team>
  METAOPT_DEVICE void apply(const Team& team, const Entry& entry, Span span) const {
    team.transform(
        span.size, [](auto& first, auto& second) { exchange(first, second); },
        span.of<Stored>(entry.first), span.of<Stored>(entry.second));
  }
};

// One SGD step of an inner loop, which also adds the gradient to a running total. With `parked`,
// the stepped weights then change places with the other trajectory's.
struct InnerStep {
  struct Entry : TensorEntry {
    void* weight;
    const void* gradient;
    void* total;
    void* parked;
    double rate;
  };

  template <class Stored, class Team>
  METAOPT_DEVICE void apply(const Team& team, const Entry& entry, Span span) const {
    using T = Compute<Stored>;
    const T rate = static_cast<T>(entry.rate);
    const auto step = [=](T& weight, T gradient, T& total) {
      weight -= rate * gradient;
      total += gradient;
    };
    const auto step_and_swap = [=](T& weight, T gradient, T& total, T& parked) {
      step(weight, gradient, total);
      exchange(weight, parked);
    };
    const auto run = [&](const auto& f, auto*... more) {
      team.transform(span.size, f, span.of<Stored>(entry.weight), span.of<Stored>(entry.gradient),
                     span.of<T>(entry.total), more...);
    };
    entry.parked ? run(step_and_swap, span.of<Stored>(entry.parked)) : run(step);
  }
};

}  // namespace metaopt
