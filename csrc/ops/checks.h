// What every operator verifies before a kernel sees a pointer.
#pragma once

#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <vector>

#include "core/dtype.h"
#include "ops/allocate.h"

namespace metaopt::ops {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Tensors = std::vector<Tensor>;

inline DType floating_dtype(const Tensor& tensor, const char* name) {
  switch (tensor.scalar_type()) {
    case ScalarType::Float:
      return DType::kFloat32;
    case ScalarType::Double:
      return DType::kFloat64;
    case ScalarType::BFloat16:
      return DType::kBFloat16;
    case ScalarType::Half:
      return DType::kFloat16;
    default:
      STD_TORCH_CHECK(false, name, " must be float32, float64, bfloat16 or float16");
  }
}

inline ScalarType compute_type(ScalarType stored) {
  return stored == ScalarType::Double ? ScalarType::Double : ScalarType::Float;
}

// The CPU's index is -1, and the dispatcher sends tensors of any third kind elsewhere.
inline void check_device(const Tensor& tensor, const Tensor& reference, const char* name) {
  STD_TORCH_CHECK(tensor.get_device_index() == reference.get_device_index(), name,
                  " is on another device than the other operands");
}

inline void check_dtype(const Tensor& tensor, ScalarType dtype, const char* name) {
  STD_TORCH_CHECK(tensor.scalar_type() == dtype, name, " must have dtype ", dtype, ", not ",
                  tensor.scalar_type());
}

// Narrows an argument that kernels hold in 32 bits.
inline int checked_int(int64_t value, int64_t least, const char* name) {
  constexpr int64_t kMost = int64_t{1} << 30;
  STD_TORCH_CHECK(value >= least && value <= kMost, name, " must be between ", least, " and ",
                  kMost, ", not ", value);
  return static_cast<int>(value);
}

template <class Enum>
Enum read_code(int64_t code, const char* name) {
  STD_TORCH_CHECK(code >= 0 && code < static_cast<int64_t>(Enum::kCount), "unknown ", name, " ",
                  code);
  return static_cast<Enum>(code);
}

// T is const unless the tensor is to be written.
template <class T>
T* data_of(const Tensor& tensor) {
  if constexpr (std::is_const_v<T>) {
    return static_cast<T*>(tensor.const_data_ptr());
  } else {
    return static_cast<T*>(tensor.mutable_data_ptr());
  }
}

// The address of a tensor of one element.
template <class T>
T* scalar_pointer(const Tensor& tensor, const Tensor& reference, const char* name) {
  check_device(tensor, reference, name);
  check_dtype(tensor, torch::headeronly::CppTypeToScalarType<std::remove_const_t<T>>::value, name);
  STD_TORCH_CHECK(tensor.numel() == 1, name, " must have one element");
  return data_of<T>(tensor);
}

}  // namespace metaopt::ops
