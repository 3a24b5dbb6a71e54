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

// Tensors that a kernel fills one slot at a time. The slots become the first dimension if they are
// to be kept, and are otherwise added up.
class Results {
 public:
  Results(const Tensor& resident, ScalarType dtype, int64_t slots, bool keeps_slots)
      : resident_(resident), dtype_(dtype), slots_(slots), keeps_slots_(keeps_slots) {}

  // Returns where the kernel should write.
  void* add(std::vector<int64_t> shape) {
    if (keeps_slots_) shape.insert(shape.begin(), slots_);
    const Tensor& result = tensors_.emplace_back(allocate(resident_, shape, dtype_));
    if (keeps_slots_ || slots_ == 1) return result.mutable_data_ptr();
    const int64_t size = result.numel();
    void* slots = scratch_.emplace_back(allocate(resident_, {slots_, size}, dtype_)).data_ptr();
    sums_.push_back({{size, floating_dtype(result, "results"), 0}, result.data_ptr(), slots});
    return slots;
  }

  template <class Device>
  const Tensors& finish(Device& device) {
    if (!sums_.empty()) apply_rule(device, SumGroups{slots_}, sums_);
    return tensors_;
  }

 private:
  const Tensor& resident_;
  ScalarType dtype_;
  int64_t slots_;
  bool keeps_slots_;
  Tensors tensors_, scratch_;
  std::vector<SumGroups::Entry> sums_;
};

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
    "int batch_rows, int seed, int draw, bool per_task, float share) "
    "-> (Tensor, Tensor[], Tensor)";

template <class Device>
std::tuple<Tensor, Tensors, Tensor> mlp_adapt(Tensors starts, std::vector<int64_t> codes,
                                              std::vector<double> constants, Tensor x, Tensor y,
                                              std::optional<Tensor> positions, int64_t loss_code,
                                              bool is_mean, double loss_scale, int64_t ignore_index,
                                              int64_t steps, int64_t batch_rows, int64_t seed,
                                              int64_t draw, bool per_task, double share) {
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
  Results results(x, compute_type(starts[0].scalar_type()), per_task ? support.tasks : groups,
                  per_task);
  void* losses = results.add({});
  std::vector<void*> gradients;
  for (int64_t point = 0; point < points; ++point) {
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
                             support,
                             loss,
                             static_cast<int>(steps),
                             mix(seed, draw),
                             groups,
                             per_task,
                             static_cast<T>(share),
                             static_cast<T*>(losses),
                             reinterpret_cast<T* const*>(device.upload(gradients)),
                             fault.mutable_data_ptr<int32_t>()};
    device.launch(kernel, points * groups, layout.size * element_size);
  };
  is_double ? launch(double{}) : launch(float{});
  const Tensors& finished = results.finish(device);
  return {finished.front(), Tensors(finished.begin() + 1, finished.end()), fault};
}

}  // namespace metaopt::ops
