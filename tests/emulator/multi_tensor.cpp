#include "harness.h"
// The kernels come after the teams.
#include "core/gradient_rules.h"
#include "core/outer_step.h"

using namespace emulator;
using namespace metaopt;

// Empty, shorter than a packet, ragged, and spread over more than one team.
constexpr int64_t kSizes[] = {0, 1, 7, 130, 16384 + 67};

// The operands of one tensor. Those of size 130 start off the alignment of a packet.
template <class Stored>
struct Operands {
  int64_t size;
  std::vector<std::vector<Stored>> stored;
  std::vector<std::vector<Compute<Stored>>> state;
  int64_t step = size % 2;
  double gamma = 0.3;

  Operands(std::mt19937& generator, int64_t size) : size(size) {
    for (int i = 0; i < 4; ++i) {
      stored.push_back(uniform<Stored>(generator, size + skew()));
      state.push_back(uniform<Compute<Stored>>(generator, size + skew(), 0.1, 1));
    }
  }
  int skew() const { return size == 130; }
  void* value(int i) { return stored[i].data() + skew(); }
  void* sum(int i) { return state[i].data() + skew(); }
};

template <class Stored, class Entry, class Describe, class Launch>
void check(const char* name, DType dtype, double tolerance, const Describe& describe,
           const Launch& launch) {
  require_agreement(name, tolerance, [&](auto& device) {
    std::mt19937 generator(0);
    std::vector<Operands<Stored>> tensors;
    for (int64_t size : kSizes) tensors.emplace_back(generator, size);
    std::vector<Entry> entries;
    for (auto& tensor : tensors) entries.push_back(describe({tensor.size, dtype, 0}, tensor));
    launch(device, entries);
    Results results;
    for (const auto& tensor : tensors) {
      for (const auto& values : tensor.stored) append(results, values);
      for (const auto& values : tensor.state) append(results, values);
      results.insert(results.end(), {static_cast<double>(tensor.step), tensor.gamma});
    }
    return results;
  });
}

template <class Stored>
void check_rules(DType dtype, double tolerance) {
  using Tensor = Operands<Stored>;
  check<Stored, Discount::Entry>(
      "discount", dtype, tolerance,
      [](TensorEntry base, Tensor& t) { return Discount::Entry{base, t.value(0), &t.step}; },
      [](auto& device, auto& entries) { apply_rule(device, Discount{-0.5}, entries); });

  check<Stored, Swap::Entry>(
      "swap", dtype, 0,
      [](TensorEntry base, Tensor& t) { return Swap::Entry{base, t.value(0), t.value(1)}; },
      [](auto& device, auto& entries) { apply_rule(device, Swap{}, entries); });

  for (bool swaps : {false, true}) {
    check<Stored, InnerStep::Entry>(
        "inner step", dtype, tolerance,
        [&](TensorEntry base, Tensor& t) {
          return InnerStep::Entry{
              base, t.value(0), t.value(1), t.sum(0), swaps ? t.value(2) : nullptr, 0.1};
        },
        [](auto& device, auto& entries) { apply_rule(device, InnerStep{}, entries); });
  }

  enum Form { kTwoGradients, kIncrement, kOneGradient, kSkipped };
  for (Form form : {kTwoGradients, kIncrement, kOneGradient, kSkipped}) {
    for (bool is_adam : {false, true}) {
      const int32_t skip = form == kSkipped;
      const OuterStep rule{&skip, nullptr, 0.1, 0.4, 0.01, 0.9, 0.999, 1e-8, false};
      check<Stored, OuterStep::Entry>(
          "outer step", dtype, tolerance,
          [&](TensorEntry base, Tensor& t) {
            return OuterStep::Entry{base,
                                    t.value(0),
                                    t.value(1),
                                    form == kTwoGradients ? t.value(2) : nullptr,
                                    t.sum(0),
                                    form == kOneGradient ? t.sum(1) : t.value(3),
                                    is_adam ? t.sum(2) : nullptr,
                                    is_adam ? t.sum(3) : nullptr,
                                    &t.step,
                                    form == kOneGradient ? &t.gamma : nullptr};
          },
          [&](auto& device, auto& entries) { outer_step(device, rule, entries); });
    }
  }

  for (int spoiled : {-1, 0, 16384 + 66}) {
    std::vector<Stored> values(16384 + 67, static_cast<Stored>(1.f));
    if (spoiled >= 0) values[spoiled] = static_cast<Stored>(spoiled ? NAN : INFINITY);
    std::vector<FlagNonFinite::Entry> entries{{{16384 + 67, dtype, 0}, values.data()}};
    int32_t flag = 0;
    Device device;
    apply_rule(device, FlagNonFinite{&flag}, entries);
    require(flag == (spoiled >= 0), "finite check");
  }
}

int main() {
  check_rules<float>(DType::kFloat32, 1e-6);
  check_rules<double>(DType::kFloat64, 1e-14);
  check_rules<BFloat16>(DType::kBFloat16, 1e-2);
  check_rules<Half>(DType::kFloat16, 1e-3);
}
