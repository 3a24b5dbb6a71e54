// One task's inner steps on an MLP, and the way back through them.
#pragma once

#include "core/minibatch.h"
#include "core/mlp_batch.h"
#include "core/mlp_hessian.h"
#include "core/mlp_modes.h"

namespace metaopt {

// With f the factors and w the start, a step is u -= rate d, where d is the gradient g or one of
enum class StepKind : int32_t {
  kPlain,
  kScaled,  // f g
  kPulled,  // g + strength (u - w)
  kMixed,   // strength g + (1 - strength) f
  kModes,   // g with a matrix on each side; see core/mlp_modes.h
};

struct InnerLoop {
  Loss loss;
  int steps, batch_rows;
  uint64_t minibatch_key;
  bool keeps_path = false;  // whether each step's weights have a copy of their own
  StepKind kind = StepKind::kPlain;
  double strength = 0;
  bool has_safeguard = false;  // see TaskRun::adapt_safely

  METAOPT_INLINE bool is_learned() const {
    return kind == StepKind::kScaled || kind == StepKind::kModes;
  }
};

struct TaskData {
  Examples support, query;
  const int64_t* positions;  // each task's place in the whole batch; null for 0, 1, 2, ...
  int64_t count;
};

template <class Team, class T>
struct TaskRun {
  using V = typename Team::template Pack<T>;

  const Mlp<Team, T>& mlp;
  const InnerLoop& loop;
  const TaskData& tasks;
  int64_t task;
  int32_t* fault;
  // The task's gradients by its inputs, [rows, inputs], or null. Passes add to them, times `scale`.
  T *support_gradient, *query_gradient;
  T scale;

  // The copy that holds the task's weights after some steps. The first step reads the meta-weights
  // where they are, which saves copying them.
  METAOPT_DEVICE int after(int steps) const {
    if (steps == 0) return mlp.layout.start;
    return mlp.layout.stepped + (loop.keeps_path ? (steps - 1) * mlp.layout.copy_size : 0);
  }
  METAOPT_DEVICE int adapted() const { return after(loop.steps); }

  METAOPT_DEVICE Batch<T> whole(const Examples& examples, Loss loss) const {
    return gather(mlp, examples, task, examples.rows, InOrder{}, loss, fault);
  }

  // Takes the inner steps, and returns the last one's loss. With `sums_directions`, they go to
  // layout.total, and the last step's weights may be left unwritten.
  METAOPT_DEVICE T adapt(bool sums_directions, bool needs_loss) const {
    const int rows = loop.batch_rows, total = sums_directions ? mlp.layout.total : kNoCopy;
    Batch<T> batch{};
    T value = 0;
    for (int step = 0; step < loop.steps; ++step) {
      const bool is_last = step == loop.steps - 1, is_new = step == 0 || has_minibatches();
      const int from = after(step), to = after(step + 1);
      if (is_new) batch = support_batch(step);
      mlp.forward(rows, from, !is_new);
      value = differentiate(mlp.team, batch.loss, batch.prediction, is_last && needs_loss);
      if (loop.kind == StepKind::kPlain) {
        const bool skips_write = sums_directions && is_last;
        mlp.backward(rows, from, {from, skips_write ? kNoCopy : to, total, sums_directions});
      } else {
        mlp.backward(rows, from, {kNoCopy, kNoCopy, mlp.layout.gradient});
        step_each_weight(from, to, sums_directions);
      }
      if (sums_directions && (is_last || has_minibatches())) finish_batch(rows, support_gradient);
    }
    return value;
  }

  // Takes the inner steps, but drops one that would raise its rows' loss, and halves the rates.
  METAOPT_OUTLINED METAOPT_DEVICE void adapt_safely() const {
    const MlpLayout& layout = mlp.layout;
    const auto keep = [&](int copy) {
      mlp.map_adapting([](T, V from, V& to) { to = from; }, mlp.reading(copy),
                       mlp.writing(layout.stepped));
    };
    keep(layout.start);
    Batch<T> batch{};
    const auto loss_at = [&](int copy, bool has_features) {
      mlp.forward(loop.batch_rows, copy, has_features);
      return differentiate(mlp.team, batch.loss, batch.prediction, true);
    };
    T loss = 0, damping = 1;
    bool is_kept = false;  // if so, the last forward pass was at the current weights
    for (int step = 0; step < loop.steps; ++step) {
      const bool is_new = step == 0 || has_minibatches();
      if (is_new) batch = support_batch(step);
      if (is_new || !is_kept) loss = loss_at(layout.stepped, !is_new);
      mlp.backward(loop.batch_rows, layout.stepped, {kNoCopy, kNoCopy, layout.gradient});
      step_each_weight(layout.stepped, layout.target, false, damping);
      const T trial_loss = loss_at(layout.target, true);
      is_kept = trial_loss <= loss || loss != loss;  // a NaN in the data must reach the result
      loss = trial_loss;
      is_kept ? keep(layout.target) : void(damping /= 2);
    }
  }

  // Where a gradient at the adapted weights must go for pull_back(), or if there is no way back,
  // to be the result.
  METAOPT_DEVICE Descent seed() const {
    const MlpLayout& layout = mlp.layout;
    if (!loop.keeps_path) return {kNoCopy, kNoCopy, layout.total, true};
    if (loop.is_learned()) return {kNoCopy, kNoCopy, layout.vector, true};
    return {kNoCopy, layout.direction, layout.total, true};
  }

  // Going back through a step turns v into v - H (rate v). With the direction held as -rate v, that
  // adds H direction to v and steps the direction along it, just as SGD treats a gradient.
  METAOPT_DEVICE void pull_back() const {
    if (!loop.keeps_path) return;
    const MlpLayout& layout = mlp.layout;
    Batch<T> batch{};
    for (int step = loop.steps - 1; step >= 0; --step) {
      const bool is_new = step == loop.steps - 1 || has_minibatches();
      if (is_new) batch = support_batch(step);
      if (loop.is_learned()) {
        pull_back_learned(batch, step, !is_new);
      } else {
        const Descent descent{layout.direction, step ? layout.direction : kNoCopy, layout.total,
                              true};
        descend_hessian_product(mlp, batch.loss, batch.prediction, after(step), descent, !is_new);
      }
      if (step == 0 || has_minibatches()) finish_batch(loop.batch_rows, support_gradient);
    }
  }

  // Hands on what complete passes over the current rows have left for the body and the inputs.
  METAOPT_DEVICE void finish_batch(int rows, T* input_gradient) const {
    if (!mlp.layout.reaches_body()) return;
    mlp.backward_through_body(rows);
    if (mlp.layout.first_reached >= 0) return;
    const int* picks = reinterpret_cast<const int*>(mlp.workspace + mlp.layout.picks);
    const int cols = mlp.layers[0].inputs;
    const Matrix<T> found = mlp.input_gradient();
    if (input_gradient) {
      mlp.team.for_each(rows, cols, [&](int row, int col) {
        input_gradient[int64_t{picks[row]} * cols + col] += scale * found(row, col);
      });
    }
    mlp.team.map_packs(rows * found.row_stride, [](V& value) { value = V{}; }, found.data);
  }

  METAOPT_DEVICE bool has_minibatches() const { return loop.batch_rows < tasks.support.rows; }

  METAOPT_DEVICE Batch<T> support_batch(int step) const {
    if (!has_minibatches()) return whole(tasks.support, loop.loss);
    const int64_t position = tasks.positions ? tasks.positions[task] : task;
    const Minibatch pick(loop.minibatch_key, position, step, tasks.support.rows, loop.batch_rows);
    return gather(mlp, tasks.support, task, loop.batch_rows, pick, loop.loss, fault);
  }

 private:
  // Uses up layout.gradient.
  METAOPT_DEVICE void step_each_weight(int from, int to, bool sums_directions,
                                       T damping = 1) const {
    const MlpLayout& layout = mlp.layout;
    if (loop.kind == StepKind::kModes) Modes<Team, T>{mlp}.apply();
    const StepKind kind = loop.kind == StepKind::kModes ? StepKind::kPlain : loop.kind;
    const T strength = static_cast<T>(loop.strength);
    const auto step = [=](T rate, V weight, V other, V& gradient, V& stepped, V& total) {
      const V direction = kind == StepKind::kPlain    ? gradient
                          : kind == StepKind::kScaled ? other * gradient
                          : kind == StepKind::kPulled
                              ? gradient + strength * (weight - other)
                              : strength * gradient + (1 - strength) * other;
      stepped = weight - damping * rate * direction;
      if (sums_directions) total += direction;
      gradient = V{};
    };
    const int other = kind == StepKind::kPulled ? layout.start : layout.factors;
    mlp.map_adapting(step, mlp.reading(from), mlp.reading(other), mlp.writing(layout.gradient),
                     mlp.writing(to), mlp.writing(layout.total));
  }

  METAOPT_DEVICE void pull_back_learned(const Batch<T>& batch, int step, bool has_features) const {
    const MlpLayout& layout = mlp.layout;
    const Modes<Team, T> modes{mlp};
    if (loop.kind == StepKind::kModes) {
      modes.apply_adjoint();
    } else {
      mlp.map_adapting(
          [](T rate, V vector, V factor, V& direction) { direction = -rate * factor * vector; },
          mlp.reading(layout.vector), mlp.reading(layout.factors), mlp.writing(layout.direction));
    }
    descend_hessian_product(mlp, batch.loss, batch.prediction, after(step),
                            {kNoCopy, kNoCopy, layout.product, true}, has_features,
                            layout.gradient);
    if (loop.kind == StepKind::kModes) modes.differentiate();
    const auto absorb = [=](T rate, V& gradient, V& product, V& vector, V& factor_total, V& total) {
      factor_total -= rate * vector * gradient;
      vector += product;
      gradient = product = V{};
      if (step > 0) return;
      total += vector;
      vector = V{};
    };
    mlp.map_adapting(absorb, mlp.writing(layout.gradient), mlp.writing(layout.product),
                     mlp.writing(layout.vector), mlp.writing(layout.factor_total),
                     mlp.writing(layout.total));
  }
};

}  // namespace metaopt
