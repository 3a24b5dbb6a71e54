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

// z sigmoid(u), given u and its first two derivatives in z.
template <class T, class V>
METAOPT_INLINE void gate(V& z, V& slope, V& bend, V u, V du, V ddu) {
  const V open = sigmoid<T>(u), spread = open * (T(1) - open);
  slope = open + z * spread * du;
  bend = spread * (T(2) * du + z * ((T(1) - T(2) * open) * du * du + ddu));
  z *= open;
}

// Calls map(f), where f(z, slope, bend) replaces z by its activation and gives the first and second
// derivatives. NaN propagates.
template <class V, class T, class Map>
METAOPT_DEVICE void with_activation(Activation activation, T negative_slope, const Map& map) {
  switch (activation) {
    case Activation::kRelu:
      return map([](V& z, V& slope, V& bend) {
        bend = V{};
        slope = z <= T(0) ? V{} : V{} + T(1);
        z = z <= T(0) ? V{} : z;
      });
    case Activation::kLeakyRelu:
      return map([=](V& z, V& slope, V& bend) {
        bend = V{};
        slope = z > T(0) ? V{} + T(1) : V{} + negative_slope;
        z *= slope;
      });
    case Activation::kTanh:
      return map([](V& z, V& slope, V& bend) {
        z = math::tanh(z);
        slope = T(1) - z * z;
        bend = T(-2) * z * slope;
      });
    case Activation::kSigmoid:
      return map([](V& z, V& slope, V& bend) {
        z = sigmoid<T>(z);
        slope = z * (T(1) - z);
        bend = slope * (T(1) - T(2) * z);
      });
    case Activation::kSilu:
      return map([](V& z, V& slope, V& bend) { gate<T>(z, slope, bend, z, V{} + T(1), V{}); });
    case Activation::kGelu:
      return map([](V& z, V& slope, V& bend) {
        constexpr T kSqrtHalf = 0.70710678118654752440, kNormalPeak = 0.39894228040143267794;
        const V mass = T(0.5) + T(0.5) * math::erf(z * kSqrtHalf);
        const V density = kNormalPeak * math::exp(T(-0.5) * z * z);
        slope = mass + z * density;
        bend = density * (T(2) - z * z);
        z *= mass;
      });
    case Activation::kGeluTanh:
      return map([](V& z, V& slope, V& bend) {
        constexpr T kLinear = 2 * 0.79788456080286535588, kCubic = kLinear * 0.044715;
        gate<T>(z, slope, bend, z * (kLinear + kCubic * z * z), kLinear + 3 * kCubic * z * z,
                6 * kCubic * z);
      });
    default:
      return;
  }
}

}  // namespace metaopt
