// Element types that are known only at run time.
#pragma once

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <type_traits>

#include "core/team.h"

namespace metaopt {

using torch::headeronly::BFloat16;
using torch::headeronly::Half;

enum class DType : int32_t { kFloat32, kFloat64, kBFloat16, kFloat16, kInt64 };

// The type in which a stored type computes, and in which its optimizer state is kept.
template <class Stored>
using Compute =
    std::conditional_t<std::is_same_v<std::remove_const_t<Stored>, double>, double, float>;

// Calls f with a value of the floating-point type that `dtype` names.
template <class F>
METAOPT_DEVICE void visit_floating(DType dtype, const F& f) {
  switch (dtype) {
    case DType::kFloat64:
      return f(double{});
    case DType::kBFloat16:
      return f(BFloat16{});
    case DType::kFloat16:
      return f(Half{});
    default:
      return f(float{});
  }
}

// Read-only elements of any DType.
struct Source {
  const void* data;
  DType dtype;

  template <class F>
  METAOPT_DEVICE void visit(const F& f) const {
    if (dtype == DType::kInt64) return f(static_cast<const int64_t*>(data));
    visit_floating(dtype, [&](auto type) { f(static_cast<const decltype(type)*>(data)); });
  }
};

// Writes one of transform()'s values back, unless its operand is read-only.
template <class Stored, class Value>
METAOPT_INLINE void store_if_mutable(Stored* destination, Value value) {
  if constexpr (!std::is_const_v<Stored>) *destination = static_cast<Stored>(value);
}

}  // namespace metaopt
