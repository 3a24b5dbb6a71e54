#include <deque>

#include "harness.h"
// The kernels come after the teams.
#include "core/mlp_subspaces.h"

using namespace emulator;
using namespace metaopt;

struct Case {
  std::vector<int> widths;
  LossKind loss;
  int rows, batch_rows;
  SubspaceRule rule;
  bool per_task, has_factors, is_body_shared;
  double temperature = 0.5;
  bool has_overflow = false;
};

template <class T, class AnyDevice>
Results compete(AnyDevice& device, const Case& c, Goal goal) {
  constexpr int kTasks = 2, kSteps = 2;
  constexpr DType kDType = sizeof(T) == 8 ? DType::kFloat64 : DType::kFloat32;
  const bool is_trained = goal == Goal::kMetaGradient, per_task = c.per_task || !is_trained;
  const int depth = c.widths.size() - 1, count = c.rule.count, dim = c.rule.dim;
  const int points = is_trained && !c.per_task ? 2 : 1;
  std::mt19937 generator(0);

  std::vector<Layer> layers;
  for (int i = 0; i < depth; ++i) {
    const Activation activation = i + 1 < depth ? Activation::kTanh : Activation::kIdentity;
    Layer layer{c.widths[i], c.widths[i + 1], activation, 0, false, true};
    layer.weight.stays = layer.bias.stays = i == 0 && c.is_body_shared;
    layer.weight.adapts = layer.bias.adapts = !layer.weight.stays;
    layers.push_back(layer);
  }
  const bool reaches_inputs = is_trained && per_task;
  MlpLayout layout;
  const SubspaceLayout subspace_layout = lay_out_subspace<AnyDevice>(
      layers, layout, c.rule, c.rows, is_trained, reaches_inputs, sizeof(T));
  const int64_t groups = group_count(device.concurrency(), points * count, kTasks);
  const int64_t slots = per_task ? kTasks : groups, runs = points * kTasks * count;

  // Every result starts as NaN, and has exactly the room that the kernel may use.
  std::deque<std::vector<T>> inputs, outputs;
  const auto input = [&](int size, float bound) {
    return Source{inputs.emplace_back(uniform<T>(generator, size, -bound, bound)).data(), kDType};
  };
  const auto output = [&](int64_t size) { return outputs.emplace_back(size, NAN).data(); };
  const auto list = [&](auto& table, bool of_subspace, const auto& make) {
    for (const Layer& layer : layers) {
      for (int size : {layer.inputs * layer.outputs, layer.outputs}) {
        table.emplace_back();
        if (layer.weight.adapts == of_subspace) table.back() = make(size);
      }
    }
  };
  std::vector<Source> tensors, factors;
  for (int basis = 0; basis < points * count; ++basis) {
    const float bound = c.has_overflow && basis == 1 ? 1e30 : 0.5;
    for (int j = 0; j <= dim; ++j)
      list(tensors, j > 0, [&](int size) { return input(size, bound); });
  }
  for (int point = 0; point < points; ++point) factors.push_back(input(count * dim * dim, 1));
  const auto labels = uniform<int64_t>(generator, kTasks * c.rows, 0, c.widths.back());
  const Source x = input(kTasks * c.rows * c.widths.front(), 1);
  const Source y = c.loss == LossKind::kCrossEntropy ? Source{labels.data(), DType::kInt64}
                                                     : input(kTasks * c.rows * c.widths.back(), 1);

  std::vector<T> support_losses(runs), coordinates(runs * dim), query_losses(runs);
  std::vector<T> paths(runs * kSteps * c.rule.step_record());
  int32_t fault = 0;
  MlpSubspaces<T> kernel{layout,
                         subspace_layout,
                         layers.data(),
                         depth,
                         tensors.data(),
                         c.has_factors ? factors.data() : nullptr,
                         {{x, y, c.rows}, {x, is_trained ? y : Source{}, c.rows}, nullptr, kTasks},
                         {{c.loss, true, 1, -100}, kSteps, c.batch_rows, 7},
                         c.rule,
                         {goal, 0.5},
                         static_cast<T>(c.temperature),
                         groups,
                         per_task,
                         1,
                         &fault,
                         support_losses.data(),
                         coordinates.data()};
  kernel.values = output(slots * (is_trained ? 1 : c.rows * c.widths.back()));
  std::vector<T*> gradients, factor_gradients;
  if (is_trained) {
    kernel.query_losses = query_losses.data();
    kernel.paths = paths.data();
    kernel.choices = output(slots * count);
    for (int point = 0; point < points; ++point) {
      list(gradients, false, [&](int size) { return output(slots * count * size); });
      list(gradients, true, [&](int size) { return output(slots * count * dim * size); });
      if (c.has_factors) factor_gradients.push_back(output(slots * count * dim * dim));
    }
    kernel.gradients = gradients.data();
    kernel.factor_gradients = factor_gradients.data();
  }
  if (reaches_inputs) {
    kernel.support_gradients = output(kTasks * count * c.rows * c.widths.front());
    kernel.query_gradients = output(kTasks * count * c.rows * c.widths.front());
  }
  for (const bool is_fitted : {false, true}) {
    kernel.is_fitted = is_fitted;
    device.launch(kernel, points * count * groups, layout.size * sizeof(T));
  }
  require(fault == 0, "the fault flag");

  Results results;
  for (const auto& values : outputs) append(results, values);
  return results;
}

int main() {
  const Case cases[] = {
      {{1, 20, 1}, LossKind::kSquaredError, 5, 5, {2, 2, 0.05, false, false}, false, false, false},
      {{3, 9, 4}, LossKind::kCrossEntropy, 6, 3, {3, 3, 9.0, true, false}, true, true, true},
      {{70, 5}, LossKind::kCrossEntropy, 4, 4, {2, 1, 0.1, false, true}, true, true, false, 1e-5},
      {{2, 3},
       LossKind::kSquaredError,
       3,
       3,
       {3, 2, 0.1, false, false},
       true,
       true,
       false,
       1,
       true},
  };
  for (const Case& c : cases) {
    require_agreement("float64", 1e-10, [&](auto& device) {
      return compete<double>(device, c, Goal::kMetaGradient);
    });
  }
  for (const Goal goal : {Goal::kMetaGradient, Goal::kQueryOutputs}) {
    require_agreement("float32", 1e-4,
                      [&](auto& device) { return compete<float>(device, cases[3], goal); });
  }
  require_agreement("safeguarded predictions", 1e-10, [&](auto& device) {
    return compete<double>(device, cases[1], Goal::kQueryOutputs);
  });
}
