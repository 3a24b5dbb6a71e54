// The fused engine's operator. metaopt/ops/mlp.py documents it.
#pragma once

#include "core/mlp_adapt.h"
#include "ops/staging.h"

namespace metaopt::ops {

inline std::vector<int64_t> weight_shape(const Layer& layer) {
  if (layer.is_input_major) return {layer.inputs, layer.outputs};
  return {layer.outputs, layer.inputs};
}

// For each layer, `codes` holds (inputs, outputs, activation, is_input_major, weight's role, bias's
// role) and `constants` holds (negative slope, weight's rate, bias's rate).
inline std::vector<Layer> read_layers(const std::vector<int64_t>& codes,
                                      const std::vector<double>& constants) {
  constexpr size_t kCodes = 6, kConstants = 3;
  enum Role { kAbsent, kFixed, kAdapting };
  const size_t depth = codes.size() / kCodes;
  STD_TORCH_CHECK(
      depth > 0 && codes.size() == depth * kCodes && constants.size() == depth * kConstants,
      "each layer needs ", kCodes, " codes and ", kConstants, " constants");
  std::vector<Layer> layers;
  layers.reserve(depth);
  for (size_t i = 0; i < depth; ++i) {
    const int64_t* code = &codes[i * kCodes];
    const double* constant = &constants[i * kConstants];
    STD_TORCH_CHECK(i == 0 || code[0] == layers.back().outputs, "layer ", i,
                    " does not take the previous layer's outputs");
    Layer layer{checked_int(code[0], 1, "a layer's inputs"),
                checked_int(code[1], 1, "a layer's outputs"),
                read_code<Activation>(code[2], "activation"),
                constant[0],
                code[3] != 0,
                code[5] != kAbsent};
    layer.weight.adapts = code[4] == kAdapting;
    layer.weight.rate = constant[1];
    layer.bias.adapts = code[5] == kAdapting;
    layer.bias.rate = constant[2];
    layers.push_back(layer);
  }
  return layers;
}

// A weight and a bias for each layer of each point; an absent bias is null.
inline std::vector<Source> read_starts(const Tensors& starts, const std::vector<Layer>& layers,
                                       Sources& sources) {
  std::vector<Source> table;
  size_t next = 0;
  const auto take = [&](const std::vector<int64_t>& shape) {
    STD_TORCH_CHECK(next < starts.size(), "starts must hold every layer's tensors for each point");
    STD_TORCH_CHECK(starts[next].sizes().equals(shape), "starts[", next, "] has the wrong shape");
    check_dtype(starts[next], starts[0].scalar_type(), "starts");
    return sources.add(starts[next++], "starts");
  };
  do {
    for (const Layer& layer : layers) {
      table.push_back(take(weight_shape(layer)));
      table.push_back(layer.has_bias ? take({layer.outputs}) : Source{});
    }
  } while (next < starts.size());
  return table;
}

inline Examples read_examples(const Tensor& x, const std::optional<Tensor>& y, int64_t tasks,
                              const std::vector<Layer>& layers, LossKind loss, Sources& sources) {
  STD_TORCH_CHECK(x.dim() >= 2, "x must be [tasks, rows, ...]");
  const int rows = checked_int(x.size(1), 1, "the number of rows");
  const auto has_width = [&](const Tensor& tensor, int64_t width) {
    return tensor.dim() >= 2 && tensor.size(0) == tasks && tensor.size(1) == rows &&
           tensor.numel() / (tasks * rows) == width;
  };
  STD_TORCH_CHECK(has_width(x, layers.front().inputs), "x does not fit the first layer");
  if (!y) return {sources.add(x, "x"), {}, rows};
  const bool has_labels = loss == LossKind::kCrossEntropy;
  STD_TORCH_CHECK(has_width(*y, has_labels ? 1 : layers.back().outputs),
                  "y does not fit x and the last layer");
  if (has_labels) check_dtype(*y, ScalarType::Long, "y");
  return {sources.add(x, "x"), sources.add(*y, "y"), rows};
}

inline const int64_t* read_positions(const std::optional<Tensor>& positions, int64_t tasks,
                                     Sources& sources) {
  if (!positions) return nullptr;
  check_dtype(*positions, ScalarType::Long, "positions");
  STD_TORCH_CHECK(positions->numel() == tasks, "positions must have one entry for each task");
  return static_cast<const int64_t*>(sources.add(*positions, "positions").data);
}

inline constexpr char kMlpAdapt[] =
    "mlp_adapt(Tensor[] starts, int[] codes, float[] constants, Tensor x, Tensor y, "
    "Tensor? query_x, Tensor? query_y, Tensor? positions, int goal, int loss, bool is_mean, "
    "float loss_scale, int ignore_index, float query_loss_scale, int steps, int batch_rows, "
    "int seed, int draw, bool per_task, float share) -> (Tensor, Tensor[], Tensor)";

template <class Device>
std::tuple<Tensor, Tensors, Tensor> mlp_adapt(
    Tensors starts, std::vector<int64_t> codes, std::vector<double> constants, Tensor x, Tensor y,
    std::optional<Tensor> query_x, std::optional<Tensor> query_y, std::optional<Tensor> positions,
    int64_t goal, int64_t loss, bool is_mean, double loss_scale, int64_t ignore_index,
    double query_loss_scale, int64_t steps, int64_t batch_rows, int64_t seed, int64_t draw,
    bool per_task, double share) {
  const bool has_queries = read_code<Goal>(goal, "goal") != Goal::kInnerGradient;
  const InnerLoop loop{static_cast<Goal>(goal),
                       {read_code<LossKind>(loss, "loss"), is_mean, loss_scale, ignore_index},
                       query_loss_scale,
                       checked_int(steps, has_queries ? 0 : 1, "steps"),
                       checked_int(batch_rows, 1, "batch_rows"),
                       mix(seed, draw)};
  const bool predicts = loop.goal == Goal::kQueryOutputs;
  STD_TORCH_CHECK(
      query_x.has_value() == has_queries && query_y.has_value() == (has_queries && !predicts),
      "the query tensors do not go with the goal");

  Sources sources(x);
  std::vector<Layer> layers = read_layers(codes, constants);
  const std::vector<Source> start_table = read_starts(starts, layers, sources);
  const int depth = static_cast<int>(layers.size());
  const int64_t points = start_table.size() / (2 * depth);
  STD_TORCH_CHECK(!predicts || (points == 1 && per_task), "outputs are per task, from one point");
  STD_TORCH_CHECK(x.dim() > 0 && x.size(0) > 0, "x must be [tasks, rows, ...] with a task in it");
  const int64_t count = x.size(0);
  const TaskData tasks{
      read_examples(x, y, count, layers, loop.loss.kind, sources),
      query_x ? read_examples(*query_x, query_y, count, layers, loop.loss.kind, sources)
              : Examples{},
      read_positions(positions, count, sources), count};
  STD_TORCH_CHECK(batch_rows <= tasks.support.rows, "batch_rows exceeds the support set");

  const bool is_double = floating_dtype(starts[0], "starts") == DType::kFloat64;
  const int element_size = is_double ? sizeof(double) : sizeof(float);
  const MlpLayout layout = lay_out<Device>(layers, std::max(loop.batch_rows, tasks.query.rows),
                                           loop.differentiated_steps(), element_size);
  checked_int(layout.size, 1, "the number of values in one task's workspace");
  STD_TORCH_CHECK(layout.first_adapting < depth, "no weight or bias adapts");

  Device device(x);
  const int64_t groups = group_count(device.concurrency(), points, count);
  Results results(x, compute_type(starts[0].scalar_type()), per_task ? count : groups, per_task);
  void* values =
      predicts ? results.add({tasks.query.rows, layers.back().outputs}) : results.add({});
  std::vector<void*> gradients;
  for (int64_t point = 0; point < points && !predicts; ++point) {
    for (const Layer& layer : layers) {
      gradients.push_back(layer.weight.adapts ? results.add(weight_shape(layer)) : nullptr);
      gradients.push_back(layer.bias.adapts ? results.add({layer.outputs}) : nullptr);
    }
  }
  Tensor fault = new_flag(x);

  const auto launch = [&](auto type) {
    using T = decltype(type);
    const MlpAdapt<T> kernel{layout,
                             device.upload(layers),
                             depth,
                             device.upload(start_table),
                             tasks,
                             loop,
                             groups,
                             per_task,
                             static_cast<T>(share),
                             static_cast<T*>(values),
                             reinterpret_cast<T* const*>(device.upload(gradients)),
                             fault.mutable_data_ptr<int32_t>()};
    device.launch(kernel, points * groups, layout.size * element_size);
  };
  is_double ? launch(double{}) : launch(float{});
  const Tensors& finished = results.finish(device);
  return {finished.front(), Tensors(finished.begin() + 1, finished.end()), fault};
}

}  // namespace metaopt::ops
