// The arguments of a CCA solve, and where its matrices live in a team's workspace.
//
// Every matrix of the problem is kept transposed, with one row for each column of the two views.
// A view is then a range of rows. In canonical coordinates the views' rows alternate instead, by
// falling correlation, so that the top pairs come first; the narrower view is padded with zeros.
#pragma once

#include "core/factor.h"

namespace metaopt {

struct CcaSettings {
  int widths[2];
  int rank;
  double lam, ridge;
  bool normalize;
  double tolerance;

  METAOPT_INLINE int width() const { return widths[0] + widths[1]; }
  METAOPT_INLINE int wider_view() const { return widths[1] > widths[0]; }
  METAOPT_INLINE int pairs() const { return widths[wider_view()]; }
  METAOPT_INLINE int first_row(int view) const { return view * widths[0]; }
  METAOPT_INLINE int view_of(int row) const { return row >= widths[0]; }
};

// The objective around one value of B.
struct CcaPoint {
  Matrix<double> b, gradient;
  Matrix<double> basis;     // the canonical directions
  Matrix<double> variates;  // B in their coordinates
  double* sigma;
  double value, residual;
};

// The row strides for matrices as wide as the wider view, and as twice that.
struct CcaPitches {
  int narrow, wide;
};

struct CcaWorkspace {
  // As wide as B. Their padding stays zero, so sums and updates may run over it.
  Matrix<double> root, inverse, x, residual, direction, product, canonical[2], absorbed;
  CcaPoint points[2];
  // The second-order model's other matrices.
  Matrix<double> variates_transposed, stiff, woodbury;
  Matrix<double> scratch[2];  // room for two blocks side by side
  double* vectors[3];
  int64_t size = 0;

  METAOPT_INLINE CcaWorkspace(double* start, const CcaSettings& settings, CcaPitches pitches) {
    const int width = settings.width(), padded = 2 * settings.pairs(), wide = pitches.wide;
    const auto take = [&](int rows, int pitch) {
      const Matrix<double> matrix{start ? start + size : nullptr, pitch};
      size += rows * pitch;
      return matrix;
    };
    root = take(width, wide), inverse = take(width, wide), absorbed = take(width, wide);
    x = take(width, wide), residual = take(width, wide);
    direction = take(width, wide), product = take(width, wide);
    for (int i = 0; i < 2; ++i) {
      points[i].b = take(width, wide), points[i].gradient = take(width, wide);
      points[i].basis = take(padded, pitches.narrow), points[i].variates = take(padded, wide);
      points[i].sigma = take(1, wide).data;
      canonical[i] = take(padded, wide), scratch[i] = take(padded, 2 * wide);
    }
    variates_transposed = take(width, wide);
    stiff = take(settings.rank, wide), woodbury = take(settings.rank, wide);
    for (double*& vector : vectors) vector = take(1, wide).data;
  }
};

// One view's rows of a matrix in canonical coordinates.
METAOPT_INLINE Matrix<double> alternate(Matrix<double> matrix, int view) {
  return {&matrix(view, 0), 2 * matrix.row_stride};
}

}  // namespace metaopt
