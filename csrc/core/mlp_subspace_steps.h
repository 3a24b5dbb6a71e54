// One task's inner steps on the coordinates v of an MLP's weights S v, and the way back.
#pragma once

#include "core/mlp_steps.h"

namespace metaopt {

struct SubspaceRule {
  int count, dim;
  double rate;
  bool has_safeguard;  // whether a step that would raise the loss is dropped, and halves the rate
  bool is_first_order;

  // A step leaves its coordinates, the gradient by them, and its rate, which is 0 if it is dropped.
  METAOPT_INLINE int step_record() const { return 2 * dim + 1; }
};

// What a subspace adds to an MLP's workspace.
struct SubspaceLayout {
  int first, size;  // the part of a copy that holds the blocks in the subspace
  // Copies. `marks` is 1 at the weights in the subspace, and 0 elsewhere and in the padding.
  int marks, gradient, product, shared_total;
  int columns, column_totals;                         // `dim` copies each
  int factor, factor_total;                           // [dim, dim]
  int coordinates, trial, slope, upstream, by_slope;  // [dim]
  int losses;                                         // [3, count]
};

// The blocks that adapt lie in the subspace. Offsets are usable only if mlp.size is below 2^31.
template <class Device>
SubspaceLayout lay_out_subspace(std::vector<Layer>& layers, MlpLayout& mlp,
                                const SubspaceRule& rule, int rows, bool is_trained,
                                bool reaches_inputs, int element_size) {
  const bool has_hessian = is_trained && !rule.is_first_order;
  mlp = lay_out<Device>(layers, rows, 0, element_size, {false, false, has_hessian, reaches_inputs});
  int64_t first = mlp.copy_size, end = 0;
  bool has_shared = false;
  for (Layer& layer : layers) {
    for (Block* block : {&layer.weight, &layer.bias}) {
      has_shared |= block->stays;
      if (!block->adapts) continue;
      block->rate = -1;  // so that a descent from nothing writes the gradient itself
      first = std::min<int64_t>(first, block->offset);
      end = block->offset + int64_t{block->rows} * block->pitch;
    }
  }

  mlp.size = round_up<int64_t>(mlp.size, 16);  // whole packs
  const auto reserve = [&](int64_t count, int64_t size) {
    // Capped, so that absurd sizes fail the caller's check instead of wrapping round.
    const int64_t offset = std::min<int64_t>(mlp.size, INT32_MAX);
    mlp.size = offset + std::min<int64_t>(count, INT32_MAX) * size;
    return static_cast<int>(offset);
  };
  SubspaceLayout layout{};
  layout.first = static_cast<int>(first);
  layout.size = static_cast<int>(end - first);
  layout.marks = reserve(1, mlp.copy_size);
  layout.gradient = reserve(1, mlp.copy_size);
  layout.product = reserve(has_hessian, mlp.copy_size);
  layout.shared_total = is_trained && has_shared ? reserve(1, mlp.copy_size) : kNoCopy;
  layout.columns = reserve(rule.dim, mlp.copy_size);
  layout.column_totals = reserve(is_trained ? rule.dim : 0, mlp.copy_size);
  layout.factor = reserve(rule.dim, rule.dim);
  layout.factor_total = reserve(rule.dim, rule.dim);
  for (int* vector :
       {&layout.coordinates, &layout.trial, &layout.slope, &layout.upstream, &layout.by_slope}) {
    *vector = reserve(1, rule.dim);
  }
  layout.losses = reserve(3, rule.count);
  return layout;
}

// One task in the subspace whose columns the workspace holds.
template <class Team, class T>
struct SubspaceRun {
  using V = typename Team::template Pack<T>;

  const TaskRun<Team, T>& run;
  const SubspaceLayout& layout;
  const SubspaceRule& rule;

  // Takes the inner steps, and leaves a record of each in `path` unless that is null. It returns
  // whether the coordinates stayed finite. Those in the workspace are the last that were.
  METAOPT_DEVICE bool adapt(T* path) const {
    const Mlp<Team, T>& mlp = run.mlp;
    const int dim = rule.dim, rows = run.loop.batch_rows, weights = mlp.layout.stepped;
    T *coordinates = at(layout.coordinates), *trial = at(layout.trial), *slope = at(layout.slope);
    mlp.team.for_each(dim, [&](int j) { coordinates[j] = T(1) / dim; });

    Batch<T> batch{};
    const auto loss_at = [&](const T* point, bool has_features) {
      expand(point, weights);
      mlp.forward(rows, weights, has_features);
      return differentiate(mlp.team, batch.loss, batch.prediction, rule.has_safeguard);
    };
    T rate = static_cast<T>(rule.rate), loss = 0;
    bool is_evaluated = false;  // whether the last forward pass was at these coordinates
    for (int step = 0; step < run.loop.steps; ++step) {
      const bool is_new = step == 0 || run.has_minibatches();
      if (is_new) batch = run.support_batch(step);
      if (is_new || !is_evaluated) loss = loss_at(coordinates, !is_new);
      mlp.backward(rows, weights, {kNoCopy, layout.gradient, kNoCopy});
      mask(layout.gradient);
      project(layout.gradient, slope, false);
      bool is_kept = !mlp.team.sum(dim, [&](int i) {
        T direction = 0;
        for (int j = 0; j < dim; ++j) direction += at(layout.factor)[i * dim + j] * slope[j];
        trial[i] = coordinates[i] - rate * direction;
        return static_cast<int>(0 * trial[i] != 0);
      });
      if (!is_kept && !rule.has_safeguard) return false;
      if (is_kept && rule.has_safeguard) {
        const T trial_loss = loss_at(trial, true);
        is_kept = trial_loss <= loss;
        loss = trial_loss;
      }
      is_evaluated = is_kept && rule.has_safeguard;
      mlp.team.for_each(dim, [&](int j) {
        if (path) {
          T* record = path + int64_t{step} * rule.step_record();
          record[j] = coordinates[j];
          record[dim + j] = slope[j];
          if (j == 0) record[2 * dim] = is_kept ? rate : 0;
        }
        if (is_kept) coordinates[j] = trial[j];
      });
      if (!is_kept) rate /= 2;
    }
    return true;
  }

  // Writes S times `coordinates` to a copy.
  METAOPT_OUTLINED METAOPT_DEVICE void expand(const T* coordinates, int copy) const {
    for (int j = 0; j < rule.dim; ++j) {
      const T scale = coordinates[j];
      const T* column = part(layout.columns, j);
      if (j == 0) {
        map([=](V own, V& sum) { sum = scale * own; }, column, part(copy));
      } else {
        map([=](V own, V& sum) { sum += scale * own; }, column, part(copy));
      }
    }
  }

  // Runs a whole set at the expanded weights, with its loss times `scale`.
  METAOPT_DEVICE Batch<T> forward(const Examples& examples, double scale) const {
    Loss loss = run.loop.loss;
    loss.scale = scale;
    const Batch<T> batch = run.whole(examples, loss);
    run.mlp.forward(examples.rows, run.mlp.layout.stepped);
    return batch;
  }

  // Adds `share` times the gradient of (query loss + advantage support loss) to the totals.
  METAOPT_DEVICE void pull_back(const T* coordinates, const T* path, double query_scale, T share,
                                T advantage) const {
    const Mlp<Team, T>& mlp = run.mlp;
    const auto seed = [&](const Examples& examples, double scale, int from, T* input_gradient) {
      const Batch<T> batch = forward(examples, scale);
      differentiate(mlp.team, batch.loss, batch.prediction, false);
      mlp.backward(examples.rows, mlp.layout.stepped, {from, layout.gradient, kNoCopy, true});
      run.finish_batch(examples.rows, input_gradient);
    };
    expand(coordinates, mlp.layout.stepped);
    seed(run.tasks.query, query_scale, kNoCopy, run.query_gradient);
    if (advantage != 0) {
      seed(run.tasks.support, run.loop.loss.scale * advantage, layout.gradient,
           run.support_gradient);
    }
    mask(layout.gradient);
    project(layout.gradient, at(layout.upstream), false);
    add_outer(coordinates, layout.gradient, share);

    Batch<T> batch{};
    bool has_batch = false;
    for (int step = run.loop.steps - 1; step >= 0; --step) {
      const T* record = path + int64_t{step} * rule.step_record();
      if (record[2 * rule.dim] == 0) continue;
      through_factor(record, share);
      if (rule.is_first_order) continue;
      if (!has_batch) batch = run.support_batch(step);
      through_gradient(batch, record, has_batch, share);
      has_batch = !run.has_minibatches();
      if (!has_batch) run.finish_batch(run.loop.batch_rows, run.support_gradient);
    }
    if (has_batch) run.finish_batch(run.loop.batch_rows, run.support_gradient);

    // The share multiplies last, as a tiny one would make the passes' numbers subnormal.
    if (layout.shared_total == kNoCopy) return;
    const auto move = [=](V& own, V& total) {
      total += share * own;
      own = V{};
    };
    mlp.team.map_packs(mlp.layout.copy_size, move, at(mlp.layout.total), at(layout.shared_total));
  }

 private:
  METAOPT_DEVICE T* at(int offset) const { return run.mlp.workspace + offset; }
  METAOPT_DEVICE T* part(int copies, int j = 0) const {
    return at(copies + j * run.mlp.layout.copy_size + layout.first);
  }
  template <class F, class... Parts>
  METAOPT_DEVICE void map(const F& f, Parts*... parts) const {
    run.mlp.team.map_packs(layout.size, f, parts...);
  }

  // A gradient's padding may hold anything, and NaN would survive a product with zero.
  METAOPT_DEVICE void mask(int copy) const {
    map([](V mark, V& own) { own = mark != T(0) ? own : V{}; },
        static_cast<const T*>(part(layout.marks)), part(copy));
  }

  // The transposed S times a masked copy.
  METAOPT_OUTLINED METAOPT_DEVICE void project(int copy, T* result, bool adds) const {
    const Team& team = run.mlp.team;
    for (int j = 0; j < rule.dim; ++j) {
      const T product = team.template dot<T>(layout.size, part(layout.columns, j), part(copy));
      team.once([&] { result[j] = adds ? result[j] + product : product; });
    }
  }

  METAOPT_OUTLINED METAOPT_DEVICE void add_outer(const T* coordinates, int copy, T share) const {
    for (int j = 0; j < rule.dim; ++j) {
      const T scale = share * coordinates[j];
      map([=](V own, V& total) { total += scale * own; }, static_cast<const T*>(part(copy)),
          part(layout.column_totals, j));
    }
  }

  // A step is v -= rate factor slope.
  METAOPT_DEVICE void through_factor(const T* record, T share) const {
    const int dim = rule.dim;
    const T *slope = record + dim, *upstream = at(layout.upstream), rate = record[2 * dim];
    run.mlp.team.for_each(dim, [&](int j) {
      T total = 0;
      for (int i = 0; i < dim; ++i) {
        total -= rate * upstream[i] * at(layout.factor)[i * dim + j];
        at(layout.factor_total)[i * dim + j] -= share * (rate * upstream[i] * slope[j]);
      }
      at(layout.by_slope)[j] = total;
    });
  }

  // The slope is the transposed S times the gradient at S v, so S enters it twice.
  METAOPT_DEVICE void through_gradient(const Batch<T>& batch, const T* coordinates,
                                       bool has_features, T share) const {
    const Mlp<Team, T>& mlp = run.mlp;
    expand(coordinates, mlp.layout.stepped);
    expand(at(layout.by_slope), mlp.layout.direction);
    map([](V& gradient, V& product) { gradient = product = V{}; }, part(layout.gradient),
        part(layout.product));
    descend_hessian_product(mlp, batch.loss, batch.prediction, mlp.layout.stepped,
                            {kNoCopy, kNoCopy, layout.product, true}, has_features,
                            layout.gradient);
    mask(layout.product);
    project(layout.product, at(layout.upstream), true);
    add_outer(coordinates, layout.product, share);
    add_outer(at(layout.by_slope), layout.gradient, share);
  }
};

}  // namespace metaopt
