// Winograd's F(4, 3) in one dimension (Lavin and Gray, 2016): four outputs of a filter of three
// taps are out(in(d) * filter(g)), with six multiplications in place of twelve.
#pragma once

#include "core/team.h"

namespace metaopt::winograd {

inline constexpr int kOutputs = 4, kPoints = 6, kPlanes = kPoints * kPoints;

// The polynomials are evaluated at 0, a, -a, b, -b and infinity. These points lose fewer digits
// than the usual 1 and 2.
template <class T>
struct Transforms {
  static constexpr T a = 0.625, b = 1.5, aa = a * a, bb = b * b;
  // The reciprocals of the Lagrange denominators.
  static constexpr T at_0 = 1 / (double{aa} * bb), at_a = 1 / (2.0 * aa * (aa - bb)),
                     at_b = 1 / (2.0 * bb * (bb - aa));

  template <class V>
  METAOPT_INLINE static void in(const V (&d)[kPoints], V (&r)[kPoints]) {
    const V even_a = d[4] - bb * d[2], odd_a = d[3] - bb * d[1];
    const V even_b = d[4] - aa * d[2], odd_b = d[3] - aa * d[1];
    r[0] = even_a - aa * (d[2] - bb * d[0]);
    r[1] = even_a + a * odd_a;
    r[2] = even_a - a * odd_a;
    r[3] = even_b + b * odd_b;
    r[4] = even_b - b * odd_b;
    r[5] = d[5] - bb * d[3] - aa * odd_a;
  }

  template <class V>
  METAOPT_INLINE static void filter(const V (&g)[3], V (&r)[kPoints]) {
    const V even_a = at_a * (g[0] + aa * g[2]), even_b = at_b * (g[0] + bb * g[2]);
    r[0] = at_0 * g[0];
    r[1] = even_a + (at_a * a) * g[1];
    r[2] = even_a - (at_a * a) * g[1];
    r[3] = even_b + (at_b * b) * g[1];
    r[4] = even_b - (at_b * b) * g[1];
    r[5] = g[2];
  }

  template <class V>
  METAOPT_INLINE static void out(const V (&m)[kPoints], V (&y)[kOutputs]) {
    const V even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
    y[0] = m[0] + even_a + even_b;
    y[1] = a * odd_a + b * odd_b;
    y[2] = aa * even_a + bb * even_b;
    y[3] = m[5] + (aa * a) * odd_a + (bb * b) * odd_b;
  }

  template <class V>
  METAOPT_INLINE static void filter_adjoint(const V (&r)[kPoints], V (&g)[3]) {
    const V even_a = at_a * (r[1] + r[2]), even_b = at_b * (r[3] + r[4]);
    g[0] = at_0 * r[0] + even_a + even_b;
    g[1] = (at_a * a) * (r[1] - r[2]) + (at_b * b) * (r[3] - r[4]);
    g[2] = r[5] + aa * even_a + bb * even_b;
  }

  template <class V>
  METAOPT_INLINE static void out_adjoint(const V (&y)[kOutputs], V (&m)[kPoints]) {
    const V even_a = y[0] + aa * y[2], odd_a = y[1] + aa * y[3];
    const V even_b = y[0] + bb * y[2], odd_b = y[1] + bb * y[3];
    m[0] = y[0];
    m[1] = even_a + a * odd_a;
    m[2] = even_a - a * odd_a;
    m[3] = even_b + b * odd_b;
    m[4] = even_b - b * odd_b;
    m[5] = y[3];
  }
};

// Applies `transform` along both dimensions of the square read(i, j), and gives write(i, j, value).
template <int kFrom, int kTo, class V, class Transform, class Read, class Write>
METAOPT_INLINE void transform_square(const Transform& transform, const Read& read,
                                     const Write& write) {
  V half[kTo][kFrom];
#pragma GCC unroll 6
  for (int j = 0; j < kFrom; ++j) {
    V column[kFrom], result[kTo];
#pragma GCC unroll 6
    for (int i = 0; i < kFrom; ++i) column[i] = read(i, j);
    transform(column, result);
#pragma GCC unroll 6
    for (int i = 0; i < kTo; ++i) half[i][j] = result[i];
  }
#pragma GCC unroll 6
  for (int i = 0; i < kTo; ++i) {
    V result[kTo];
    transform(half[i], result);
#pragma GCC unroll 6
    for (int j = 0; j < kTo; ++j) write(i, j, result[j]);
  }
}

}  // namespace metaopt::winograd
