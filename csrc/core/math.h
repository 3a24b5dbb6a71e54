// Elementary functions of scalars. cpu/simd.h overloads the same names for SIMD packs.
#pragma once

#include <math.h>

#include "core/team.h"

namespace metaopt::math {

METAOPT_INLINE float abs(float x) { return ::fabsf(x); }
METAOPT_INLINE double abs(double x) { return ::fabs(x); }
METAOPT_INLINE float sqrt(float x) { return ::sqrtf(x); }
METAOPT_INLINE double sqrt(double x) { return ::sqrt(x); }
METAOPT_INLINE float exp(float x) { return ::expf(x); }
METAOPT_INLINE double exp(double x) { return ::exp(x); }
METAOPT_INLINE float log(float x) { return ::logf(x); }
METAOPT_INLINE double log(double x) { return ::log(x); }
METAOPT_INLINE float log1p(float x) { return ::log1pf(x); }
METAOPT_INLINE double log1p(double x) { return ::log1p(x); }
METAOPT_INLINE float tanh(float x) { return ::tanhf(x); }
METAOPT_INLINE double tanh(double x) { return ::tanh(x); }
METAOPT_INLINE float erf(float x) { return ::erff(x); }
METAOPT_INLINE double erf(double x) { return ::erf(x); }

// x if it is at least `floor` or NaN, otherwise `floor`. For scalars and packs.
template <class V, class T>
METAOPT_INLINE V at_least(V x, T floor) {
  return x < floor ? V{} + floor : x;
}

}  // namespace metaopt::math
