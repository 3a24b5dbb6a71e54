// The fused inner loop: K SGD steps of an MLP on every task, from every starting point.
#pragma once

#include "core/minibatch.h"
#include "core/mlp_batch.h"
#include "core/mlp_hessian.h"
#include "core/sum_groups.h"

namespace metaopt {

// What is wanted of each inner loop. Mirrored by metaopt.ops.mlp.Goal.
enum class Goal : int32_t {
  kInnerGradient,  // the last support loss, and the mean of the inner gradients
  kQueryGradient,  // the query loss, and its gradient at the adapted weights
  kMetaGradient,   // the query loss, and its gradient at the start, through the inner steps
  kQueryOutputs,
  kCount
};

struct InnerLoop {
  Goal goal;
  Loss loss;
  double query_loss_scale;
  int steps, batch_rows;
  uint64_t minibatch_key;

  METAOPT_INLINE int differentiated_steps() const {
    return goal == Goal::kMetaGradient ? steps : 0;
  }
};

struct TaskData {
  Examples support, query;
  const int64_t* positions;  // each task's place in the whole batch; null for 0, 1, 2, ...
  int64_t count;
};

// Team (point, group) runs one starting point on a run of tasks. Memory is therefore set by the
// number of teams, not of tasks, and sums have a fixed order.
template <class T>
struct MlpAdapt {
  MlpLayout layout;
  const Layer* layers;
  int depth;
  const Source* starts;  // [points, depth, 2]
  TaskData tasks;
  InnerLoop loop;
  int64_t groups;
  bool per_task;
  T share;  // multiplies the losses and gradients

  // Each result has one slot for each task or, without `per_task`, for each group.
  T* values;            // the first point's losses or query outputs
  T* const* gradients;  // [points, depth, 2]
  int32_t* fault;       // raised by a target that the loss does not accept

  template <class Team>
  METAOPT_DEVICE void operator()(const Team& team, int64_t index, void* workspace) const {
    const int64_t point = index / groups, group = index % groups;
    const Mlp<Team, T> mlp{team, layout, layers, depth, static_cast<T*>(workspace)};
    mlp.load(starts + point * depth * 2);

    T total_loss = 0;
    const int64_t end = (group + 1) * tasks.count / groups;
    for (int64_t task = group * tasks.count / groups; task < end; ++task) {
      const T support_loss = adapt(mlp, task);
      total_loss += loop.goal == Goal::kInnerGradient ? support_loss : query(mlp, task);
      if (loop.goal == Goal::kQueryOutputs || (!per_task && task + 1 < end)) continue;
      const int64_t slot = per_task ? task : group;
      if (point == 0) team.once([&] { values[slot] = share * total_loss; });
      mlp.flush(gradients + point * depth * 2, slot,
                loop.goal == Goal::kInnerGradient ? share / loop.steps : share);
      total_loss = 0;
    }
  }

 private:
  // The copy that holds a task's weights after some steps. The first step reads the meta-weights
  // where they are, which saves copying them.
  METAOPT_DEVICE int after(int steps) const {
    if (steps == 0) return layout.start;
    return layout.stepped + (loop.differentiated_steps() ? (steps - 1) * layout.copy_size : 0);
  }

  METAOPT_DEVICE bool has_minibatches() const { return loop.batch_rows < tasks.support.rows; }

  template <class Team>
  METAOPT_DEVICE Batch<T> support_batch(const Mlp<Team, T>& mlp, int64_t task, int step) const {
    const auto take = [&](const auto& pick) {
      return gather(mlp, tasks.support, task, loop.batch_rows, pick, loop.loss, fault);
    };
    if (!has_minibatches()) return take(InOrder{});
    const int64_t position = tasks.positions ? tasks.positions[task] : task;
    return take(Minibatch(loop.minibatch_key, position, step, tasks.support.rows, loop.batch_rows));
  }

  // Takes the inner steps. Under kInnerGradient it returns the last one's loss.
  template <class Team>
  METAOPT_DEVICE T adapt(const Mlp<Team, T>& mlp, int64_t task) const {
    const bool sums_gradients = loop.goal == Goal::kInnerGradient;
    Batch<T> batch{};
    T value = 0;
    for (int step = 0; step < loop.steps; ++step) {
      const bool is_final = sums_gradients && step == loop.steps - 1;
      if (step == 0 || has_minibatches()) batch = support_batch(mlp, task, step);
      mlp.forward(loop.batch_rows, after(step));
      value = differentiate(mlp.team, batch.loss, batch.prediction, is_final);
      mlp.backward(loop.batch_rows, after(step),
                   {after(step), is_final ? kNoCopy : after(step + 1),
                    sums_gradients ? layout.total : kNoCopy});
    }
    return value;
  }

  // Runs the queries at the adapted weights, and returns their loss if the goal has one.
  template <class Team>
  METAOPT_DEVICE T query(const Mlp<Team, T>& mlp, int64_t task) const {
    const int rows = tasks.query.rows, adapted = after(loop.steps);
    Loss loss = loop.loss;
    loss.scale = loop.query_loss_scale;
    const Batch<T> batch = gather(mlp, tasks.query, task, rows, InOrder{}, loss, fault);
    mlp.forward(rows, adapted);
    if (loop.goal == Goal::kQueryOutputs) {
      const int cols = batch.prediction.cols;
      mlp.team.for_each(rows, cols, [&](int row, int col) {
        values[(task * rows + row) * cols + col] = batch.prediction.outputs(row, col);
      });
      return 0;
    }
    const T value = differentiate(mlp.team, batch.loss, batch.prediction, true);
    const int direction = loop.differentiated_steps() ? layout.direction : kNoCopy;
    mlp.backward(rows, adapted, {kNoCopy, direction, layout.total});
    pull_back(mlp, task);
    return value;
  }

  // Going back through a step turns v into v - H (rate v). With the direction held as -rate v, that
  // adds H direction to v and steps the direction along it, just as SGD treats a gradient.
  template <class Team>
  METAOPT_DEVICE void pull_back(const Mlp<Team, T>& mlp, int64_t task) const {
    Batch<T> batch{};
    for (int step = loop.differentiated_steps() - 1; step >= 0; --step) {
      if (step == loop.steps - 1 || has_minibatches()) batch = support_batch(mlp, task, step);
      descend_hessian_product(mlp, batch.loss, batch.prediction, after(step),
                              {layout.direction, step ? layout.direction : kNoCopy, layout.total});
    }
  }
};

}  // namespace metaopt
