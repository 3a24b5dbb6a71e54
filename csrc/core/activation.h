// Activations with their derivatives.
#pragma once

#include "core/math.h"

namespace metaopt {

// Mirrored by metaopt.ops.mlp.Activation.
enum class Activation : int32_t {
  kIdentity,
  kRelu,
  kLeakyRelu,
  kTanh,
  kSigmoid,
  kSilu,
  kGelu,
  kGeluTanh,
  kCount
};

template <class T, class V>
METAOPT_INLINE V sigmoid(V z) {
  return T(1) / (T(1) + math::exp(-z));
}

// Replaces `values` by their activations and writes the derivatives to `slopes`. NaN propagates.
template <class Team, class T>
METAOPT_DEVICE void activate(const Team& team, Activation activation, T negative_slope, int size,
                             T* values, T* slopes) {
  using V = typename Team::template Pack<T>;
  const auto map = [&](const auto& f) { team.map_packs(size, f, values, slopes); };
  switch (activation) {
    case Activation::kRelu:
      return map([](V& z, V& slope) {
        slope = z <= T(0) ? V{} : V{} + T(1);
        z = z <= T(0) ? V{} : z;
      });
    case Activation::kLeakyRelu:
      return map([=](V& z, V& slope) {
        slope = z > T(0) ? V{} + T(1) : V{} + negative_slope;
        z *= slope;
      });
    case Activation::kTanh:
      return map([](V& z, V& slope) {
        z = math::tanh(z);
        slope = T(1) - z * z;
      });
    case Activation::kSigmoid:
      return map([](V& z, V& slope) {
        z = sigmoid<T>(z);
        slope = z * (T(1) - z);
      });
    case Activation::kSilu:
      return map([](V& z, V& slope) {
        const V gate = sigmoid<T>(z);
        slope = gate * (T(1) + z * (T(1) - gate));
        z *= gate;
      });
    case Activation::kGelu:
      return map([](V& z, V& slope) {
        constexpr T kSqrtHalf = 0.70710678118654752440, kNormalPeak = 0.39894228040143267794;
        const V gate = T(0.5) + T(0.5) * math::erf(z * kSqrtHalf);
        slope = gate + z * kNormalPeak * math::exp(T(-0.5) * z * z);
        z *= gate;
      });
    case Activation::kGeluTanh:
      return map([](V& z, V& slope) {
        constexpr T kScale = 2 * 0.79788456080286535588, kCubic = 0.044715;
        const V gate = sigmoid<T>(kScale * z * (T(1) + kCubic * z * z));
        slope = gate + z * gate * (T(1) - gate) * kScale * (T(1) + 3 * kCubic * z * z);
        z *= gate;
      });
    default:
      return;
  }
}

}  // namespace metaopt
