// Factorizations of small matrices in a team's workspace.
#pragma once

#include "core/math.h"

namespace metaopt {

// Rows that hold a square or wide block, and after it a second block that is carried along: it
// undergoes the same row operations.
struct Augmented {
  Matrix<double> block;
  int carried_offset;

  METAOPT_INLINE Matrix<double> carried() const { return block.from(0, carried_offset); }
};

// Cholesky with pivoting. From [A | C], where A is n x n and C is n x carried_cols, it writes
// [R | G C], where R^T R = A and G A = R, so that G A G^T = I. It stops after `most` rows, or when
// no pivot exceeds `floor`, and returns the number of rows. `in` is used up; `pivots` holds n.
template <class Team>
METAOPT_DEVICE METAOPT_OUTLINED int cholesky(const Team& team, int n, int carried_cols, int most,
                                             double floor, const Augmented in, const Augmented out,
                                             double* pivots) {
  const int width = carried_cols ? in.carried_offset + carried_cols : n;
  const double used = -HUGE_VAL;
  team.for_each(n, [&](int i) { pivots[i] = in.block(i, i); });
  for (int row = 0; row < most; ++row) {
    int p = 0;
    double largest = pivots[0];
    for (int i = 1; i < n; ++i) {
      p = pivots[i] > largest ? i : p;
      largest = pivots[i] > largest ? pivots[i] : largest;
    }
    const Matrix<double> pivot_row = in.block.from(p, 0);
    if (row > 0) {
      team.matmul(Product<double>{1, width, row, out.block.from(0, p).transposed(), out.block,
                                  pivot_row, pivot_row, -1});
    }
    const double *source = pivot_row.data, pivot = source[p];
    if (!(largest > floor && pivot > floor)) {
      team.once([] {});  // every member must have read the pivot before `in` is reused
      return row;
    }
    const double scale = 1 / math::sqrt(pivot);
    double* result = &out.block(row, 0);
    team.map_packs(width, [=](auto& to, auto from) { to = scale * from; }, result, source);
    team.for_each(1, n, [&](int, int i) {
      result[i] = pivots[i] == used ? 0 : result[i];
      pivots[i] = i == p ? used : pivots[i] - result[i] * result[i];
    });
  }
  return most;
}

// A row with less than this squared norm counts as zero. Rows have norms of 1 at most.
inline constexpr double kNullRow = 1e-26;

// Rotates n rows until their first blocks are orthogonal to within a cosine of `tolerance`
// (one-sided Jacobi), and leaves their squared norms in `squares`. `turns` holds n.
template <class Team>
METAOPT_DEVICE METAOPT_OUTLINED void orthogonalize(const Team& team, int n, int cols,
                                                   int carried_cols, double tolerance,
                                                   const Augmented rows, double* squares,
                                                   double* turns) {
  constexpr int kMostSweeps = 60;
  const int width = rows.carried_offset + carried_cols, rounds = (n - 1) | 1, pairs = (n + 1) / 2;
  for (int sweep = 0; sweep < kMostSweeps; ++sweep) {
    team.for_each_row(n, [&](int i, const auto& lanes) {
      const double square = lanes.dot(cols, &rows.block(i, 0), &rows.block(i, 0));
      lanes.once([&] { squares[i] = square, turns[i] = 0; });
    });
    // A round-robin tournament: the pairs of one round share no row.
    for (int round = 0; round < rounds; ++round) {
      team.for_each_row(pairs, [&](int pair, const auto& lanes) {
        const int i = round + pair < rounds ? round + pair : round + pair - rounds;
        const int j = pair == 0 ? rounds : round - pair + (round < pair ? rounds : 0);
        if (j >= n) return;
        double *first = &rows.block(i, 0), *second = &rows.block(j, 0);
        const double a = squares[i], b = squares[j], overlap = lanes.dot(cols, first, second);
        if (!(overlap * overlap > tolerance * tolerance * a * b && smaller(a, b) > kNullRow))
          return;

        const double half_gap = (b - a) / 2;
        const double radius = math::sqrt(half_gap * half_gap + overlap * overlap);
        const double tangent = overlap / (half_gap + ::copysign(radius, half_gap));
        const double cosine = 1 / math::sqrt(1 + tangent * tangent), sine = cosine * tangent;
        const auto rotate = [=](auto& x, auto& y) {
          const auto turned = cosine * x - sine * y;
          y = sine * x + cosine * y;
          x = turned;
        };
        lanes.map_packs(width, rotate, first, second);
        lanes.once([&] {
          squares[i] = a - tangent * overlap;
          squares[j] = b + tangent * overlap;
          turns[pair] = 1;
        });
      });
    }
    if (team.sum(pairs, [&](int pair) { return turns[pair]; }) == 0) return;
  }
}

}  // namespace metaopt
