// The operators of a norm, activation and pooling block. metaopt/ops/norm_block.py documents them.
#pragma once

#include "core/norm_block_passes.h"
#include "ops/images.h"

namespace metaopt::ops {

template <class T>
NormBlock<T> read_block(const Tensor& z, const Tensor& weight, const Tensor& bias, int64_t window,
                        double slope, bool uses_batch) {
  const ImageShape shape = image_shape(z, "z");
  STD_TORCH_CHECK((window == 1 || window == 2) && window <= std::min(shape.height, shape.width),
                  "the window must be 1 or 2, and fit the images");
  STD_TORCH_CHECK(slope >= 0, "the activation must not decrease");
  checked_int(int64_t{shape.channels} << 8, 1, "256 times the channels");
  const int64_t values = z.numel() / shape.channels;
  STD_TORCH_CHECK(!uses_batch || values > 1, "a batch's statistics need two values in a channel");
  return {shape,
          static_cast<int>(window),
          static_cast<T>(slope),
          uses_batch ? T(1) / values : T(0),
          images<const T>(z, z, shape, "z"),
          per_channel<const T>(weight, z, shape.channels, "weight"),
          per_channel<const T>(bias, z, shape.channels, "bias"),
          nullptr,
          nullptr,
          nullptr};
}

// `picked` goes with pooling. Only the forward pass writes to these tensors.
template <class T>
void attach(NormBlock<T>& block, const Tensor& z, const std::optional<Tensor>& picked,
            const Tensor& statistics) {
  STD_TORCH_CHECK(picked.has_value() == (block.window == 2), "picked must go with a window of 2");
  const int channels = block.shape.channels;
  block.picked =
      picked ? images<T>(*picked, z, block.pooled_shape(), "picked") : const_cast<T*>(block.z);
  block.mean = per_channel<T>(statistics, z, 2 * channels, "statistics");
  block.rstd = block.mean + channels;
}

template <class Device, class T, template <class> class Pass>
void run_pass(const Tensor& z, const Pass<T>& pass) {
  Device device(z);
  std::optional<Tensor> partial;
  run_block_pass(device, pass, [&](int64_t size) {
    return partial.emplace(allocate(z, {size}, z.scalar_type())).template mutable_data_ptr<T>();
  });
}

inline constexpr char kNormBlock[] =
    "norm_block_(Tensor(a!) y, Tensor(b!)? picked, Tensor z, Tensor weight, Tensor bias, "
    "Tensor(c!)? running_mean, Tensor(d!)? running_var, float momentum, float eps, int window, "
    "float slope, bool uses_batch) -> Tensor";

// Returns the statistics.
template <class Device>
Tensor norm_block_(Tensor y, std::optional<Tensor> picked, Tensor z, Tensor weight, Tensor bias,
                   std::optional<Tensor> running_mean, std::optional<Tensor> running_var,
                   double momentum, double eps, int64_t window, double slope, bool uses_batch) {
  STD_TORCH_CHECK(
      running_mean.has_value() == running_var.has_value() && (running_mean || uses_batch),
      "the running statistics are missing");
  return with_element_type(z, [&](auto type) {
    using T = decltype(type);
    NormBlock<T> block = read_block<T>(z, weight, bias, window, slope, uses_batch);
    const int channels = block.shape.channels;
    const auto running = [&](const std::optional<Tensor>& tensor) {
      return tensor ? per_channel<T>(*tensor, z, channels, "a running statistic") : nullptr;
    };
    Tensor statistics = allocate(z, {2, channels}, z.scalar_type());
    attach(block, z, picked, statistics);
    run_pass<Device>(z, BlockForward<T>{block, running(running_mean), running(running_var),
                                        static_cast<T>(momentum), static_cast<T>(eps),
                                        images<T>(y, z, block.pooled_shape(), "y")});
    return statistics;
  });
}

inline constexpr char kNormBlockBackward[] =
    "norm_block_backward_(Tensor(a!) dz, Tensor upstream, Tensor z, Tensor weight, Tensor bias, "
    "Tensor? picked, Tensor statistics, int window, float slope, bool uses_batch) "
    "-> (Tensor, Tensor)";

// Returns dweight and dbias.
template <class Device>
std::tuple<Tensor, Tensor> norm_block_backward_(Tensor dz, Tensor upstream, Tensor z, Tensor weight,
                                                Tensor bias, std::optional<Tensor> picked,
                                                Tensor statistics, int64_t window, double slope,
                                                bool uses_batch) {
  return with_element_type(z, [&](auto type) {
    using T = decltype(type);
    NormBlock<T> block = read_block<T>(z, weight, bias, window, slope, uses_batch);
    attach(block, z, picked, statistics);
    Tensor dweight = allocate(z, {block.shape.channels}, z.scalar_type());
    Tensor dbias = allocate(z, {block.shape.channels}, z.scalar_type());
    run_pass<Device>(
        z, BlockBackward<T>{block, images<const T>(upstream, z, block.pooled_shape(), "upstream"),
                            images<T>(dz, z, block.shape, "dz"), data_of<T>(dweight),
                            data_of<T>(dbias)});
    return std::tuple{dweight, dbias};
  });
}

inline constexpr char kNormBlockDoubleBackward[] =
    "norm_block_double_backward_(Tensor(a!) by_upstream, Tensor(b!) by_z, Tensor by_dz, "
    "Tensor by_dweight, Tensor by_dbias, Tensor dweight, Tensor dbias, Tensor upstream, Tensor z, "
    "Tensor weight, Tensor bias, Tensor? picked, Tensor statistics, int window, float slope, "
    "bool uses_batch) -> Tensor";

// Returns the derivative by the weight. That by the bias is zero.
template <class Device>
Tensor norm_block_double_backward_(Tensor by_upstream, Tensor by_z, Tensor by_dz, Tensor by_dweight,
                                   Tensor by_dbias, Tensor dweight, Tensor dbias, Tensor upstream,
                                   Tensor z, Tensor weight, Tensor bias,
                                   std::optional<Tensor> picked, Tensor statistics, int64_t window,
                                   double slope, bool uses_batch) {
  return with_element_type(z, [&](auto type) {
    using T = decltype(type);
    NormBlock<T> block = read_block<T>(z, weight, bias, window, slope, uses_batch);
    attach(block, z, picked, statistics);
    const auto vector = [&](const Tensor& tensor, const char* name) {
      return per_channel<const T>(tensor, z, block.shape.channels, name);
    };
    Tensor by_weight = allocate(z, {block.shape.channels}, z.scalar_type());
    run_pass<Device>(z, BlockDoubleBackward<T>{
                            block, images<const T>(upstream, z, block.pooled_shape(), "upstream"),
                            vector(dweight, "dweight"), vector(dbias, "dbias"),
                            images<const T>(by_dz, z, block.shape, "by_dz"),
                            vector(by_dweight, "by_dweight"), vector(by_dbias, "by_dbias"),
                            images<T>(by_upstream, z, block.pooled_shape(), "by_upstream"),
                            images<T>(by_z, z, block.shape, "by_z"), data_of<T>(by_weight)});
    return by_weight;
  });
}

}  // namespace metaopt::ops
