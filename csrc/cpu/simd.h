// SIMD packs as wide as the instruction set being compiled for, and their elementary functions.
// Include this before any kernel, whose calls into `math` must see these overloads.
#pragma once

#include <cstring>
#include <utility>

#include "core/math.h"
#include "cpu/instruction_set.h"

#if defined(__AVX512F__)
#include <immintrin.h>
#define METAOPT_TARGET avx512
#elif defined(__AVX2__)
#define METAOPT_TARGET avx2
#else
#define METAOPT_TARGET baseline
#endif

// The inner namespace keeps apart the symbols that are compiled for different instruction sets.
namespace metaopt::cpu {
inline namespace METAOPT_TARGET {

#if defined(__AVX512F__)
constexpr int kPackBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kPackBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kPackBytes = 16, kRegisters = 32;
#else
constexpr int kPackBytes = 16, kRegisters = 16;
#endif

template <class T>
struct PackOf {
  typedef T type __attribute__((vector_size(kPackBytes)));
};
template <class T>
using Pack = typename PackOf<T>::type;

template <class T>
constexpr int kLanes = kPackBytes / sizeof(T);

// The integer type as wide as T.
template <class T>
using Bits = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;

template <class T>
METAOPT_INLINE Pack<T> load(const T* source) {
  Pack<T> pack;
  std::memcpy(&pack, source, sizeof pack);
  return pack;
}

template <class T>
METAOPT_INLINE void store(T* destination, Pack<T> pack) {
  std::memcpy(destination, &pack, sizeof pack);
}

// The first `count` lanes, touching no memory beyond them. The other lanes load as zero.
#if defined(__AVX512F__)
template <class T>
METAOPT_INLINE Pack<T> load_part(const T* source, int count) {
  return (Pack<T>)_mm512_maskz_loadu_ps((1u << count * sizeof(T) / 4) - 1, source);
}

template <class T>
METAOPT_INLINE void store_part(T* destination, int count, Pack<T> pack) {
  _mm512_mask_storeu_ps(destination, (1u << count * sizeof(T) / 4) - 1, (__m512)pack);
}
#else
template <class T>
[[gnu::noinline]] Pack<T> load_part(const T* source, int count) {
  Pack<T> pack{};
  std::memcpy(&pack, source, count * sizeof(T));
  return pack;
}

template <class T>
[[gnu::noinline]] void store_part(T* destination, int count, Pack<T> pack) {
  std::memcpy(destination, &pack, count * sizeof(T));
}
#endif

// Calls f(integral_constant<0>), ..., f(integral_constant<N - 1>), so that arrays indexed by the
// argument stay in registers.
template <class F, int... I>
METAOPT_INLINE void unroll(const F& f, std::integer_sequence<int, I...>) {
  (f(std::integral_constant<int, I>{}), ...);
}
template <int N, class F>
METAOPT_INLINE void unroll(const F& f) {
  unroll(f, std::make_integer_sequence<int, N>{});
}

// The lanes of `a` and `b` in turn, from their lower halves or, with kUpper, their upper halves.
template <bool kUpper, class V, int... I>
METAOPT_INLINE V interleave(V a, V b, std::integer_sequence<int, I...>) {
  constexpr int n = sizeof...(I);
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (I / 2 + I % 2 * n + kUpper * n / 2)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){(I / 2 + I % 2 * n + kUpper * n / 2)...});
#endif
}

// Transposes a square of packs: log2(lanes) perfect shuffles of its elements.
template <class T, int kRemaining = kLanes<T>>
METAOPT_INLINE void transpose(Pack<T> (&square)[kLanes<T>]) {
  constexpr int n = kLanes<T>;
  constexpr auto lanes = std::make_integer_sequence<int, n>{};
  Pack<T> shuffled[n];
  unroll<n / 2>([&](auto i) {
    shuffled[2 * i] = interleave<false>(square[i], square[i + n / 2], lanes);
    shuffled[2 * i + 1] = interleave<true>(square[i], square[i + n / 2], lanes);
  });
  unroll<n>([&](auto i) { square[i] = shuffled[i]; });
  if constexpr (kRemaining > 2) transpose<T, kRemaining / 2>(square);
}

template <class T, int kBytes = kPackBytes, class V>
METAOPT_INLINE T sum_lanes(V pack) {
  if constexpr (kBytes == 2 * sizeof(T)) {
    return pack[0] + pack[1];
  } else {
    typedef T Halved __attribute__((vector_size(kBytes / 2)));
    Halved halves[2];
    std::memcpy(halves, &pack, kBytes);
    return sum_lanes<T, kBytes / 2>(halves[0] + halves[1]);
  }
}

template <class T, int N>
constexpr T kInverseFactorial = kInverseFactorial<T, N - 1> / N;
template <class T>
constexpr T kInverseFactorial<T, 0> = 1;

// e^x = power (1 + excess), with power a power of two. Beyond the normal range, x is clamped.
template <class T>
METAOPT_INLINE void split_exp(Pack<T> x, Pack<T>& power, Pack<T>& excess) {
  constexpr bool kSingle = sizeof(T) == 4;
  constexpr int kMantissa = kSingle ? 23 : 52, kBias = kSingle ? 127 : 1023;
  constexpr int kDegree = kSingle ? 7 : 13;
  constexpr T kLimit = kSingle ? 87 : 708;
  // ln 2 in two parts, the first short enough for its multiples to be exact.
  constexpr T kLn2High = 0.693145751953125, kLn2Low = 1.42860682030941723212e-6;
  // Adding this rounds to an integer, and leaves that integer's exponent field in the low bits.
  constexpr T kRounder = T(1.5) * (int64_t{1} << kMantissa) + kBias;

  x = math::at_least(x, -kLimit);
  x = x > kLimit ? Pack<T>{} + kLimit : x;
  const Pack<T> shifted = x * T(1.44269504088896340736) + kRounder;
  const Pack<T> exponent = shifted - kRounder;
  const Pack<T> r = x - exponent * kLn2High - exponent * kLn2Low;
  Pack<T> series = Pack<T>{} + kInverseFactorial<T, kDegree>;
  unroll<kDegree - 1>([&](auto i) { series = series * r + kInverseFactorial<T, kDegree - 1 - i>; });
  excess = series * r;
  power = (Pack<T>)((Pack<std::make_unsigned_t<Bits<T>>>)shifted << kMantissa);
}

template <class T>
METAOPT_INLINE Pack<T> exp(Pack<T> x) {
  Pack<T> power, excess;
  split_exp<T>(x, power, excess);
  // Flushing to zero keeps later products out of the subnormal range, which is slow.
  return x < T(sizeof(T) == 4 ? -80 : -700) ? Pack<T>{} : power + power * excess;
}

// Through e^(2x) - 1, which keeps its relative accuracy near zero.
template <class T>
METAOPT_INLINE Pack<T> tanh(Pack<T> x) {
  Pack<T> power, excess;
  split_exp<T>(x + x, power, excess);
  const Pack<T> expm1 = (power - T(1)) + power * excess;
  return expm1 / (expm1 + T(2));
}

}  // namespace METAOPT_TARGET
}  // namespace metaopt::cpu

namespace metaopt::math {

METAOPT_INLINE cpu::Pack<float> exp(cpu::Pack<float> x) { return cpu::exp<float>(x); }
METAOPT_INLINE cpu::Pack<double> exp(cpu::Pack<double> x) { return cpu::exp<double>(x); }
METAOPT_INLINE cpu::Pack<float> tanh(cpu::Pack<float> x) { return cpu::tanh<float>(x); }
METAOPT_INLINE cpu::Pack<double> tanh(cpu::Pack<double> x) { return cpu::tanh<double>(x); }

// Abramowitz and Stegun 7.1.26: the absolute error is below 1.5e-7.
METAOPT_INLINE cpu::Pack<float> erf(cpu::Pack<float> x) {
  const auto t = 1.f / (1.f + 0.3275911f * (x < 0.f ? -x : x));
  const auto series =
      t * (0.254829592f +
           t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  const auto magnitude = 1.f - series * exp(-x * x);
  return x < 0.f ? -magnitude : magnitude;
}

METAOPT_INLINE cpu::Pack<double> erf(cpu::Pack<double> x) {
  for (int lane = 0; lane < cpu::kLanes<double>; ++lane) x[lane] = ::erf(x[lane]);
  return x;
}

}  // namespace metaopt::math
