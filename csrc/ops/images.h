// Checks [count, channels, height, width] tensors in channels-last order.
#pragma once

#include "core/images.h"
#include "ops/checks.h"

namespace metaopt::ops {

inline ImageShape image_shape(const Tensor& tensor, const char* name) {
  STD_TORCH_CHECK(tensor.dim() == 4, name, " must be [count, channels, height, width]");
  const auto size = [&](int dim) {
    return checked_int(tensor.size(dim), 1, "each size of an image");
  };
  const ImageShape shape{size(0), size(2), size(3), size(1)};
  checked_int(tensor.numel() / shape.channels, 1, "the number of pixels");
  return shape;
}

inline void check_like(const Tensor& tensor, const Tensor& reference, const char* name) {
  check_device(tensor, reference, name);
  check_dtype(tensor, reference.scalar_type(), name);
}

template <class T>
T* images(const Tensor& tensor, const Tensor& reference, ImageShape shape, const char* name) {
  check_like(tensor, reference, name);
  const int64_t sizes[] = {shape.count, shape.channels, shape.height, shape.width};
  const int64_t strides[] = {shape.at(1, 0, 0), 1, shape.at(0, 1, 0), shape.channels};
  STD_TORCH_CHECK(tensor.sizes().equals(sizes), name, " has the wrong shape");
  for (int dim = 0; dim < 4; ++dim) {
    STD_TORCH_CHECK(sizes[dim] == 1 || tensor.stride(dim) == strides[dim], name,
                    " must be channels-last");
  }
  return data_of<T>(tensor);
}

template <class T>
T* per_channel(const Tensor& tensor, const Tensor& reference, int64_t size, const char* name) {
  check_like(tensor, reference, name);
  STD_TORCH_CHECK(tensor.numel() == size && tensor.is_contiguous(), name, " must have ", size,
                  " contiguous values");
  return data_of<T>(tensor);
}

// Calls f with a value of the tensor's type.
template <class F>
auto with_element_type(const Tensor& tensor, const F& f) {
  if (tensor.scalar_type() == ScalarType::Double) return f(double{});
  STD_TORCH_CHECK(tensor.scalar_type() == ScalarType::Float, "images must be float32 or float64");
  return f(float{});
}

}  // namespace metaopt::ops
