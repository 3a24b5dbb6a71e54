// The weightings' solvers, on a stack of Gram matrices. metaopt/ops/weighting.py documents them.
#pragma once

#include <optional>

#include "core/hull.h"
#include "core/pcgrad.h"
#include "ops/checks.h"

namespace metaopt::ops {

// Returns the number of tasks.
inline int check_grams(const Tensor& grams) {
  constexpr int64_t kMostTasks = 1 << 14;  // kernels index two such matrices in 32 bits
  check_dtype(grams, ScalarType::Double, "grams");
  STD_TORCH_CHECK(grams.dim() == 3 && grams.size(1) == grams.size(2) && grams.is_contiguous(),
                  "grams must be contiguous, of shape [problems, tasks, tasks]");
  STD_TORCH_CHECK(grams.size(1) >= 1 && grams.size(1) <= kMostTasks, "the solvers take 1 to ",
                  kMostTasks, " tasks, not ", grams.size(1));
  return static_cast<int>(grams.size(1));
}

inline constexpr char kHullWeights[] =
    "hull_weights(Tensor grams, float? c, float resolution) -> Tensor";

template <class Device>
Tensor hull_weights(Tensor grams, std::optional<double> c, double resolution) {
  const int tasks = check_grams(grams);
  STD_TORCH_CHECK(!c || (*c >= 0 && *c < HUGE_VAL), "c must be finite and not negative");
  STD_TORCH_CHECK(resolution >= 1e-16 && resolution < 1, "resolution must be in [1e-16, 1)");
  Device device(grams);
  Tensor weights = allocate(grams, {grams.size(0), tasks}, ScalarType::Double);
  HullWeights{tasks,
              0,
              c.value_or(-1),
              resolution,
              grams.const_data_ptr<double>(),
              weights.mutable_data_ptr<double>()}
      .launch(device, grams.size(0));
  return weights;
}

inline constexpr char kProjectConflicts[] =
    "project_conflicts(Tensor grams, Tensor orders) -> Tensor";

template <class Device>
Tensor project_conflicts(Tensor grams, Tensor orders) {
  const int tasks = check_grams(grams);
  check_device(orders, grams, "orders");
  check_dtype(orders, ScalarType::Long, "orders");
  STD_TORCH_CHECK(orders.sizes().equals({tasks, tasks}) && orders.is_contiguous(),
                  "orders must be contiguous, of shape [tasks, tasks]");
  Device device(grams);
  Tensor combinations = allocate(grams, {grams.size(0), tasks, tasks}, ScalarType::Double);
  ProjectConflicts{tasks, grams.const_data_ptr<double>(), orders.const_data_ptr<int64_t>(),
                   combinations.mutable_data_ptr<double>()}
      .launch(device, grams.size(0));
  return combinations;
}

}  // namespace metaopt::ops
