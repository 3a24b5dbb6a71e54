// The fused engine's operator. metaopt/ops/mlp.py documents it.
#pragma once

#include "core/mlp_adapt.h"
#include "ops/checks.h"

namespace metaopt::ops {

// Keeps contiguous versions of the inputs alive while kernels read them.
class Sources {
 public:
  explicit Sources(const Tensor& resident) : resident_(resident) {}

  Source add(const Tensor& tensor, const char* name) {
    check_device(tensor, resident_, name);
    const DType dtype =
        tensor.scalar_type() == ScalarType::Long ? DType::kInt64 : floating_dtype(tensor, name);
    if (tensor.is_contiguous()) return {tensor.const_data_ptr(), dtype};
    copies_.push_back(torch::stable::contiguous(tensor));
    return {copies_.back().const_data_ptr(), dtype};
  }

 private:
  const Tensor& resident_;
  Tensors copies_;
};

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
    STD_TORCH_CHECK(code[2] >= 0 && code[2] < static_cast<int64_t>(Activation::kCount),
                    "unknown activation ", code[2]);
    STD_TORCH_CHECK(i == 0 || code[0] == layers.back().outputs, "layer ", i,
                    " does not take the previous layer's outputs");
    Layer layer{checked_int(code[0], 1, "a layer's inputs"),
                checked_int(code[1], 1, "a layer's outputs"),
                static_cast<Activation>(code[2]),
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
  const auto take = [&](std::initializer_list<int64_t> shape) {
    STD_TORCH_CHECK(next < starts.size(), "starts must hold every layer's tensors for each point");
    STD_TORCH_CHECK(starts[next].sizes().equals(shape), "starts[", next, "] has the wrong shape");
    check_dtype(starts[next], starts[0].scalar_type(), "starts");
    return sources.add(starts[next++], "starts");
  };
  do {
    for (const Layer& layer : layers) {
      const int64_t in = layer.inputs, out = layer.outputs;
      table.push_back(layer.is_input_major ? take({in, out}) : take({out, in}));
      table.push_back(layer.has_bias ? take({out}) : Source{});
    }
  } while (next < starts.size());
  return table;
}

inline SupportSets read_support(const Tensor& x, const Tensor& y,
                                const std::optional<Tensor>& positions,
                                const std::vector<Layer>& layers, LossKind loss, Sources& sources) {
  STD_TORCH_CHECK(x.dim() >= 2 && x.size(0) > 0, "x must be [tasks, rows, ...] with a task in it");
  const int64_t tasks = x.size(0);
  const int rows = checked_int(x.size(1), 1, "the number of rows");
  const auto has_width = [&](const Tensor& tensor, int64_t width) {
    return tensor.dim() >= 2 && tensor.size(0) == tasks && tensor.size(1) == rows &&
           tensor.numel() / (tasks * rows) == width;
  };
  const bool has_labels = loss == LossKind::kCrossEntropy;
  STD_TORCH_CHECK(has_width(x, layers.front().inputs), "x does not fit the first layer");
  STD_TORCH_CHECK(has_width(y, has_labels ? 1 : layers.back().outputs),
                  "y does not fit x and the last layer");
  if (has_labels) check_dtype(y, ScalarType::Long, "y");
  SupportSets support{sources.add(x, "x"), sources.add(y, "y"), nullptr, tasks, rows};
  if (positions) {
    check_dtype(*positions, ScalarType::Long, "positions");
    STD_TORCH_CHECK(positions->numel() == tasks, "positions must have one entry for each task");
    support.positions = static_cast<const int64_t*>(sources.add(*positions, "positions").data);
  }
  return support;
}

inline constexpr char kMlpAdapt[] =
    "mlp_adapt(Tensor[] starts, int[] codes, float[] constants, Tensor x, Tensor y, "
    "Tensor? positions, int loss, bool is_mean, float loss_scale, int ignore_index, int steps, "
    "int batch_rows, int seed, int draw, bool per_task, float gradient_scale) "
    "-> (Tensor, Tensor, Tensor)";

template <class Device>
std::tuple<Tensor, Tensor, Tensor> mlp_adapt(Tensors starts, std::vector<int64_t> codes,
                                             std::vector<double> constants, Tensor x, Tensor y,
                                             std::optional<Tensor> positions, int64_t loss_code,
                                             bool is_mean, double loss_scale, int64_t ignore_index,
                                             int64_t steps, int64_t batch_rows, int64_t seed,
                                             int64_t draw, bool per_task, double gradient_scale) {
  STD_TORCH_CHECK(loss_code >= 0 && loss_code < static_cast<int64_t>(LossKind::kCount),
                  "unknown loss ", loss_code);
  const Loss loss{static_cast<LossKind>(loss_code), is_mean, loss_scale, ignore_index};
  Sources sources(x);
  std::vector<Layer> layers = read_layers(codes, constants);
  const std::vector<Source> start_table = read_starts(starts, layers, sources);
  const SupportSets support = read_support(x, y, positions, layers, loss.kind, sources);
  checked_int(steps, 1, "steps");
  checked_int(batch_rows, 1, "batch_rows");
  STD_TORCH_CHECK(batch_rows <= support.rows, "batch_rows exceeds the support set");

  const bool is_double = floating_dtype(starts[0], "starts") == DType::kFloat64;
  const int element_size = is_double ? sizeof(double) : sizeof(float);
  const MlpLayout layout = lay_out<Device>(layers, batch_rows, element_size);
  checked_int(layout.size, 1, "the number of values in one task's workspace");

  Device device(x);
  const int depth = static_cast<int>(layers.size());
  const int64_t points = start_table.size() / (2 * depth);
  const int64_t groups = group_count(device.concurrency(), points, support.tasks);
  const ScalarType dtype = compute_type(starts[0].scalar_type());
  Tensor losses = torch::stable::new_empty(x, {points, support.tasks}, dtype);
  Tensor gradients = torch::stable::new_empty(
      x, {points, per_task ? support.tasks : groups, layout.gradient_size}, dtype);
  Tensor fault = new_flag(x);

  const auto launch = [&](auto type) {
    using T = decltype(type);
    const MlpAdapt<T> kernel{layout,
                             device.upload(layers),
                             depth,
                             device.upload(start_table),
                             support,
                             loss,
                             static_cast<int>(steps),
                             mix(seed, draw),
                             groups,
                             per_task,
                             static_cast<T>(gradient_scale),
                             losses.mutable_data_ptr<T>(),
                             gradients.mutable_data_ptr<T>(),
                             fault.mutable_data_ptr<int32_t>()};
    device.launch(kernel, points * groups, layout.size * element_size);
  };
  is_double ? launch(double{}) : launch(float{});

  if (per_task) return {losses, gradients, fault};
  const int64_t group_dim = 1;
  return {losses,
          groups == 1 ? torch::stable::squeeze(gradients, group_dim)
                      : torch::stable::sum(gradients, {{&group_dim, 1}}),
          fault};
}

}  // namespace metaopt::ops
