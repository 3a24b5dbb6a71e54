// The fused inner loop: K SGD steps of an MLP on every task, from every starting point.
#pragma once

#include <numeric>

#include "core/loss.h"
#include "core/minibatch.h"
#include "core/mlp.h"
#include "core/multi_tensor.h"

namespace metaopt {

struct SupportSets {
  Source x;                  // [tasks, rows, inputs]
  Source y;                  // [tasks, rows, outputs], or [tasks, rows] labels
  const int64_t* positions;  // each task's place in the whole batch; null for 0, 1, 2, ...
  int64_t tasks;
  int rows;
};

// Team (point, group) runs one starting point on a run of tasks. Memory is therefore set by the
// number of teams, not of tasks, and sums have a fixed order.
template <class T>
struct MlpAdapt {
  MlpLayout layout;
  const Layer* layers;
  int depth;
  const Source* starts;  // [points, depth, 2]
  SupportSets support;
  Loss loss;
  int steps;
  uint64_t minibatch_key;
  int64_t groups;
  bool per_task;
  T share;  // multiplies every result

  // Each result has one slot for each task or, without `per_task`, for each group.
  T* losses;            // the first point's, at the last step
  T* const* gradients;  // [points, depth, 2]: the mean inner gradients
  int32_t* fault;       // raised by a target that the loss does not accept

  template <class Team>
  METAOPT_DEVICE void operator()(const Team& team, int64_t index, void* workspace) const {
    const int64_t point = index / groups, group = index % groups;
    const Mlp<Team, T> mlp{team, layout, layers, depth, static_cast<T*>(workspace)};
    mlp.load(starts + point * depth * 2);

    T total_loss = 0;
    const int64_t end = (group + 1) * support.tasks / groups;
    for (int64_t task = group * support.tasks / groups; task < end; ++task) {
      total_loss += adapt(mlp, task);
      if (!per_task && task + 1 < end) continue;
      const int64_t slot = per_task ? task : group;
      if (point == 0) team.once([&] { losses[slot] = share * total_loss; });
      mlp.flush(gradients + point * depth * 2, slot, share / steps);
      total_loss = 0;
    }
  }

 private:
  template <class Team>
  METAOPT_DEVICE T adapt(const Mlp<Team, T>& mlp, int64_t task) const {
    const Layer& head = layers[depth - 1];
    const Prediction<T> batch{layout.batch_rows,
                              head.outputs,
                              mlp.outputs(depth - 1),
                              mlp.matrix(layout.targets, head.pitch),
                              integers(mlp, layout.labels),
                              mlp.upstream(depth - 1)};
    T value = 0;
    bool is_valid = true;
    for (int step = 0; step < steps; ++step) {
      const bool is_first = step == 0, is_last = step == steps - 1;
      if (is_first || layout.batch_rows < support.rows) is_valid &= gather(mlp, batch, task, step);
      mlp.forward(is_first);
      // NaN makes the optimizer skip the step without the host having to read the flag.
      Loss checked = loss;
      if (!is_valid) checked.scale = NAN;
      value = differentiate(mlp.team, checked, batch, is_last);
      mlp.descend(is_first, is_last);
    }
    if (!is_valid) mlp.team.raise(fault);
    return value;
  }

  // Copies one step's rows into the workspace. Returns whether the loss accepts their targets.
  template <class Team>
  METAOPT_DEVICE bool gather(const Mlp<Team, T>& mlp, const Prediction<T>& batch, int64_t task,
                             int step) const {
    const Team& team = mlp.team;
    int* picks = integers(mlp, layout.picks);
    if (batch.rows < support.rows) {
      const int64_t position = support.positions ? support.positions[task] : task;
      const Minibatch minibatch(minibatch_key, position, step, support.rows, batch.rows);
      team.for_each(batch.rows, [&](int row) { picks[row] = minibatch[row]; });
    } else {
      team.for_each(batch.rows, [&](int row) { picks[row] = row; });
    }
    const auto source_row = [&](int row) { return task * support.rows + picks[row]; };
    const auto copy = [&](const Source& source, int cols, Matrix<T> destination) {
      source.visit([&](const auto* values) {
        team.for_each(batch.rows, cols, [&](int row, int col) {
          destination(row, col) = static_cast<T>(values[source_row(row) * cols + col]);
        });
      });
    };
    copy(support.x, layers[0].inputs, mlp.inputs(0));

    if (loss.kind == LossKind::kCrossEntropy) {
      int* labels = integers(mlp, layout.labels);
      return 0 == team.sum(batch.rows, [&](int row) {
        const int64_t label = static_cast<const int64_t*>(support.y.data)[source_row(row)];
        const bool is_class = label >= 0 && label < batch.cols;
        const bool is_ignored = label == loss.ignore_index;
        labels[row] = is_ignored ? kIgnoredLabel : is_class ? static_cast<int>(label) : 0;
        return static_cast<int>(!is_class && !is_ignored);
      });
    }
    copy(support.y, batch.cols, batch.targets);
    return loss.kind != LossKind::kBinary || 0 == team.sum(batch.rows * batch.cols, [&](int i) {
      const T target = batch.targets(i / batch.cols, i % batch.cols);
      return static_cast<int>(!(target >= 0 && target <= 1));
    });
  }

  template <class Team>
  METAOPT_DEVICE static int* integers(const Mlp<Team, T>& mlp, int offset) {
    return reinterpret_cast<int*>(mlp.workspace + offset);
  }
};

// Adds up the groups' slots, in order.
struct SumGroups {
  struct Entry : TensorEntry {
    void* total;
    const void* slots;
  };

  int64_t groups;

  template <class Stored, class Team>
  METAOPT_DEVICE void apply(const Team& team, const Entry& entry, Span span) const {
    const Stored* slots = span.of<Stored>(entry.slots);
    team.for_each(span.size, [&](int i) {
      Compute<Stored> total = 0;
      for (int64_t group = 0; group < groups; ++group) total += slots[group * entry.size + i];
      span.of<Stored>(entry.total)[i] = total;
    });
  }
};

template <>
inline constexpr int64_t kShareOf<SumGroups> = 256;

// The fewest groups per point that give every worker of the device the same number of teams.
inline int64_t group_count(int64_t concurrency, int64_t points, int64_t tasks) {
  return std::min(tasks, concurrency / std::gcd(concurrency, points));
}

}  // namespace metaopt
