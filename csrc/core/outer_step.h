// STORM's update of the gradient estimate and of the weights, in one pass over memory.
#pragma once

#include "core/math.h"
#include "core/multi_tensor.h"

namespace metaopt {

struct OuterStep {
  struct Entry : TensorEntry {
    void* weight;
    const void* gradient;
    const void* previous_gradient;  // null if `gradient` already has it discounted
    void* estimate;
    void* anchor;   // the previous weights; in the one-gradient form, the lookahead
    void* exp_avg;  // null without Adam
    void* exp_avg_sq;
    int64_t* step;
    double* lookahead_gamma;  // the gamma that made the lookahead; null in the exact form
  };

  const int32_t* skip;
  const double* device_lr;  // overrides `lr`
  double lr, gamma, weight_decay, beta1, beta2, eps;
  bool maximize;

  template <class Stored, class Team>
  METAOPT_DEVICE void apply(const Team& team, const Entry& entry, Span span) const {
    if (*skip) return;
    using T = Compute<Stored>;
    const double rate = device_lr ? *device_lr : lr;
    const double signed_rate = maximize ? -rate : rate;
    const T decay = static_cast<T>(rate * weight_decay);

    if (!entry.exp_avg) {
      const T size = static_cast<T>(signed_rate);
      return update<Stored>(team, entry, span,
                            [=](T weight, T estimate) { return size * estimate + decay * weight; });
    }
    const double steps = static_cast<double>(*entry.step + 1);
    const T size = static_cast<T>(signed_rate / (1 - ::pow(beta1, steps)));
    const T unbias = static_cast<T>(1 / ::sqrt(1 - ::pow(beta2, steps)));
    const T gain1 = static_cast<T>(1 - beta1), gain2 = static_cast<T>(1 - beta2);
    const T keep2 = static_cast<T>(beta2), floor = static_cast<T>(eps);
    const auto adam = [=](T weight, T estimate, T& mean, T& square) {
      mean += gain1 * (estimate - mean);
      square = keep2 * square + gain2 * estimate * estimate;
      return size * mean / (math::sqrt(square) * unbias + floor) + decay * weight;
    };
    update<Stored>(team, entry, span, adam, span.of<T>(entry.exp_avg),
                   span.of<T>(entry.exp_avg_sq));
  }

  // descent(weight, estimate, moments...) gives what to subtract from the weight.
  template <class Stored, class Team, class Descent, class... Moments>
  METAOPT_DEVICE void update(const Team& team, const Entry& entry, Span span,
                             const Descent& descent, Moments*... moments) const {
    using T = Compute<Stored>;
    const bool is_first = *entry.step == 0;
    Stored* weights = span.of<Stored>(entry.weight);
    const Stored* gradients = span.of<Stored>(entry.gradient);
    T* estimates = span.of<T>(entry.estimate);

    if (entry.lookahead_gamma) {
      const T gain = is_first ? T(1) : static_cast<T>(*entry.lookahead_gamma);
      const T reach = static_cast<T>((1 - gamma) / gamma);
      const auto transported = [=](T& weight, T gradient, T& estimate, T& lookahead,
                                   Moments&... moment) {
        estimate = gain * gradient + (1 - gain) * estimate;
        const T iterate = weight - lookahead;
        const T change = -descent(iterate, estimate, moment...);
        lookahead = reach * change;
        weight = iterate + (change + lookahead);
      };
      return team.transform(span.size, transported, weights, gradients, estimates,
                            span.of<T>(entry.anchor), moments...);
    }

    // Without a second gradient the first stands in at weight zero: it is in cache, and finite.
    const T keep = is_first ? T(0) : static_cast<T>(1 - gamma);
    const T discount = entry.previous_gradient ? T(1) : T(0);
    const Stored* seconds =
        entry.previous_gradient ? span.of<Stored>(entry.previous_gradient) : gradients;
    const auto exact = [=](T& weight, T gradient, T second, T& estimate, T& previous,
                           Moments&... moment) {
      estimate = gradient + keep * (estimate - discount * second);
      previous = weight;
      weight -= descent(weight, estimate, moment...);
    };
    team.transform(span.size, exact, weights, gradients, seconds, estimates,
                   span.of<Stored>(entry.anchor), moments...);
  }
};

// A launch of its own, because every team of OuterStep must read the counters before they change.
struct AdvanceCounters {
  OuterStep rule;
  const OuterStep::Entry* entries;
  int count;

  template <class Team>
  METAOPT_DEVICE void operator()(const Team& team, int64_t, void*) const {
    if (*rule.skip) return;
    team.for_each(count, [&](int i) {
      ++*entries[i].step;
      if (entries[i].lookahead_gamma) *entries[i].lookahead_gamma = rule.gamma;
    });
  }
};

template <class Device>
void outer_step(Device& device, const OuterStep& rule, std::vector<OuterStep::Entry>& entries) {
  const OuterStep::Entry* uploaded = apply_rule(device, rule, entries);
  device.launch(AdvanceCounters{rule, uploaded, static_cast<int>(entries.size())}, 1, 0);
}

}  // namespace metaopt
