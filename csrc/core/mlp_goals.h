// What follows a task's inner steps. Each gradient is added to layout.total.
#pragma once

#include "core/mlp_steps.h"

namespace metaopt {

// Writes the outputs on the queries, [rows, outputs].
template <class Team, class T>
METAOPT_DEVICE void predict(const TaskRun<Team, T>& run, const Batch<T>& queries, T* outputs) {
  const Prediction<T>& batch = queries.prediction;
  run.mlp.forward(batch.rows, run.adapted());
  run.mlp.team.for_each(batch.rows, batch.cols, [&](int row, int col) {
    outputs[int64_t{row} * batch.cols + col] = batch.outputs(row, col);
  });
}

// The query loss at the weights in `copy`, whose gradient goes to `descent`.
template <class Team, class T>
METAOPT_DEVICE T descend_on_queries(const TaskRun<Team, T>& run, const Batch<T>& queries, int copy,
                                    Descent descent, bool has_features = false) {
  const int rows = queries.prediction.rows;
  run.mlp.forward(rows, copy, has_features);
  const T value = differentiate(run.mlp.team, queries.loss, queries.prediction, true);
  run.mlp.backward(rows, copy, descent);
  return value;
}

// MAML, or FOMAML if the steps kept no path.
template <class Team, class T>
METAOPT_DEVICE T query_gradient(const TaskRun<Team, T>& run, const Batch<T>& queries) {
  const T value = descend_on_queries(run, queries, run.adapted(), run.seed());
  run.finish_batch(queries.prediction.rows, run.query_gradient);
  run.pull_back();
  return value;
}

// BMG: further steps on the queries make a target, whose outputs or weights are then matched.
template <class Team, class T>
METAOPT_DEVICE T bootstrapped_gradient(const TaskRun<Team, T>& run, const Batch<T>& queries,
                                       int steps, bool matches_outputs) {
  using V = typename Team::template Pack<T>;
  const Mlp<Team, T>& mlp = run.mlp;
  const Prediction<T>& batch = queries.prediction;
  const int adapted = run.adapted(), target = mlp.layout.target;
  T value = 0;
  for (int step = 0; step < steps; ++step) {
    const int from = step ? target : adapted;
    const T loss = descend_on_queries(run, queries, from, {from, target, kNoCopy}, step > 0);
    if (step == 0) value = loss;
  }
  if (matches_outputs) {
    mlp.forward(batch.rows, target, true);
    exponentiate(mlp.team, batch, batch.targets);
    mlp.forward(batch.rows, adapted, true);
    differentiate_divergence(mlp.team, queries.loss, batch);
    mlp.backward(batch.rows, adapted, run.seed());
    run.finish_batch(batch.rows, run.query_gradient);
  } else {
    // The target has no more use, so it takes the direction if no copy was laid out for one.
    const int direction = run.loop.keeps_path ? mlp.layout.direction : target;
    const auto seed = [](T rate, V weight, V wanted, V& total, V& direction) {
      total += weight - wanted;
      direction = rate * (wanted - weight);
    };
    mlp.map_adapting(seed, mlp.reading(adapted), mlp.reading(target), mlp.writing(mlp.layout.total),
                     mlp.writing(direction));
  }
  run.pull_back();
  return value;
}

template <class T>
inline constexpr T kEpsilon = sizeof(T) == sizeof(double) ? 0x1p-52 : 0x1p-23;

// iMAML: solves (I + H / strength) x = the query gradient by conjugate gradients, as
// metaopt/learners/imaml.py does. The factors mark the weights that adapt, which keeps the padding
// out of the inner products.
template <class Team, class T>
METAOPT_DEVICE T implicit_gradient(const TaskRun<Team, T>& run, const Batch<T>& queries,
                                   int steps) {
  using V = typename Team::template Pack<T>;
  const Mlp<Team, T>& mlp = run.mlp;
  const MlpLayout& layout = mlp.layout;
  const T* marks = mlp.reading(layout.factors);
  T *residual = mlp.writing(layout.vector), *direction = mlp.writing(layout.direction);
  T *product = mlp.writing(layout.product), *total = mlp.writing(layout.total);
  const auto dot = [&](const T* a, const T* b) { return mlp.team.dot(layout.copy_size, a, b); };

  const T value =
      descend_on_queries(run, queries, run.adapted(), {kNoCopy, kNoCopy, layout.vector});
  mlp.map_adapting([](T, V mark, V& r, V& p) { p = r = mark > T(0) ? r : V{}; }, marks, residual,
                   direction);
  const Batch<T> support = run.whole(run.tasks.support, run.loop.loss);
  const T softness = static_cast<T>(1 / run.loop.strength);
  T squares = dot(residual, residual);
  const T negligible = squares * kEpsilon<T> * kEpsilon<T>;
  // Written so that a value that is not finite takes a step, and so reaches the result.
  for (int step = 0; step < steps && !(squares - negligible <= 0); ++step) {
    descend_hessian_product(mlp, support.loss, support.prediction, run.adapted(),
                            {kNoCopy, kNoCopy, layout.product}, step > 0);
    mlp.map_adapting([=](T, V mark, V p, V& q) { q = mark > T(0) ? p + softness * q : V{}; }, marks,
                     mlp.reading(layout.direction), product);
    const T curvature = dot(direction, product);
    const bool is_convex = !(curvature <= 0);
    const T length = is_convex ? squares / curvature : T(step == 0);
    const auto advance = [=](T, V p, V& q, V& r, V& x) {
      x += length * p;
      r -= length * q;
      q = V{};
    };
    mlp.map_adapting(advance, mlp.reading(layout.direction), product, residual, total);
    if (!is_convex) break;
    const T before = squares;
    squares = dot(residual, residual);
    const T kept = squares / before;
    mlp.map_adapting([=](T, V r, V& p) { p = r + kept * p; }, mlp.reading(layout.vector),
                     direction);
  }
  mlp.clear(layout.vector);
  return value;
}

}  // namespace metaopt
