// The reduced CCA objective, |B - R|^2 / 2 - corr(B^T B) / mu, and its gradient.
//
// metaopt/ops/cca_objective.py is the same on torch's linear algebra, and explains the formulas.
#pragma once

#include "core/cca_workspace.h"

namespace metaopt {

template <class Team>
struct CcaObjective {
  using M = Matrix<double>;
  using P = Product<double>;

  const Team& team;
  const CcaSettings& settings;
  const CcaPitches pitches;
  CcaWorkspace w;
  int cols = 0;  // of the transposed B: the rank of the covariance
  int rank = 0;
  double mu = 0;

  METAOPT_DEVICE int size() const { return settings.width() * pitches.wide; }
  METAOPT_DEVICE double inner(M a, M b) const { return team.dot(size(), a.data, b.data); }

  // out = a + scale b
  METAOPT_DEVICE void add(M out, M a, double scale, M b) const {
    team.map_packs(
        size(), [=](auto& to, auto left, auto right) { to = left + scale * right; }, out.data,
        static_cast<const double*>(a.data), static_cast<const double*>(b.data));
  }

  // Scratch space for blocks of at most `pitch` columns each.
  METAOPT_DEVICE Augmented scratch(int which, int pitch) const {
    return {{w.scratch[which].data, 2 * pitch}, pitch};
  }

  template <class F>
  METAOPT_DEVICE void fill(M out, int rows, int columns, const F f) const {
    team.for_each(rows, columns, [=](int i, int j) { out.data[i * out.row_stride + j] = f(i, j); });
  }

  METAOPT_DEVICE void copy(M out, int rows, int columns, M in) const {
    team.for_each_row(rows, [&](int i, const auto& lanes) {
      const double* source = &in(i, 0);
      lanes.map_packs(columns, [](auto& to, auto from) { to = from; }, &out(i, 0), source);
    });
  }

  // Fills in `point` from its B. `guess` is any basis, and saves sweeps if it is nearly canonical.
  METAOPT_DEVICE METAOPT_OUTLINED void evaluate(CcaPoint& point, M guess) const {
    point.value = point.residual = NAN;
    if (!whiten(point, guess, 0) || !whiten(point, guess, 1)) return;
    diagonalize(point);
    to_canonical(point, point.b, point.variates);

    add(point.gradient, point.b, -1, w.root);
    const double correlation = team.sum(rank, [&](int i) { return point.sigma[i]; });
    point.value = inner(point.gradient, point.gradient) / 2 - correlation / mu;
    times_a(point, point.variates, w.canonical[0]);
    from_canonical(point, rank, w.canonical[0], point.gradient, point.gradient);

    double* ratios = w.vectors[0];
    team.for_each_row(settings.width(), [&](int i, const auto& lanes) {
      const double *b = &point.b(i, 0), *gradient = &point.gradient(i, 0);
      const double square = lanes.dot(cols, gradient, gradient);
      const double ratio = square / (lanes.dot(cols, b, b) + settings.ridge);
      lanes.once([&] { ratios[i] = ratio; });
    });
    const double total = team.sum(settings.width(), [&](int i) { return ratios[i]; });
    point.residual = math::sqrt(total / settings.width());
  }

  METAOPT_DEVICE void to_canonical(const CcaPoint& point, M in, M out) const {
    for (int view = 0; view < 2; ++view) {
      team.matmul(P{settings.pairs(), cols, settings.widths[view], alternate(point.basis, view),
                    in.from(settings.first_row(view), 0), alternate(out, view)});
    }
  }

  // out = base + F in / mu, where F holds the first `pairs` canonical directions.
  METAOPT_DEVICE void from_canonical(const CcaPoint& point, int pairs, M in, M base, M out) const {
    for (int view = 0; view < 2; ++view) {
      const int first = settings.first_row(view);
      team.matmul(P{settings.widths[view], cols, pairs, alternate(point.basis, view).transposed(),
                    alternate(in, view), out.from(first, 0), base.from(first, 0), 1 / mu});
    }
  }

  // In canonical coordinates A is [[sigma, -1], [-1, sigma]] on each top pair, and zero elsewhere.
  METAOPT_DEVICE void times_a(const CcaPoint& point, M in, M out) const {
    team.for_each_row(2 * rank, [&](int i, const auto& lanes) {
      const double sigma = point.sigma[i / 2], *own = &in(i, 0), *other = &in(i ^ 1, 0);
      lanes.map_packs(
          cols, [=](auto& to, auto a, auto b) { to = sigma * a - b; }, &out(i, 0), own, other);
    });
  }

 private:
  // Makes one view's basis, and its variates, orthonormal under the ridged covariance.
  METAOPT_DEVICE bool whiten(const CcaPoint& point, M guess, int view) const {
    const int n = settings.widths[view];
    const M start = alternate(guess, view), basis = alternate(point.basis, view);
    const M b = point.b.from(settings.first_row(view), 0), z = alternate(point.variates, view);
    const Augmented in = scratch(0, pitches.narrow), out = scratch(1, pitches.narrow);
    team.matmul(P{n, cols, n, start, b, z});
    team.matmul(P{n, n, cols, z, z.transposed(), in.block});
    team.matmul(P{n, n, n, start, start.transposed(), in.block, in.block, settings.ridge});
    copy(in.carried(), n, n, start);
    if (cholesky(team, n, n, n, 0, in, out, w.vectors[0]) < n) return false;
    copy(basis, n, n, out.carried());
    team.matmul(P{n, cols, n, basis, b, z});
    return true;
  }

  // The singular value decomposition of the whitened cross-covariance, applied to both bases.
  METAOPT_DEVICE void diagonalize(const CcaPoint& point) const {
    const int wider = settings.wider_view(), m = settings.pairs(), n = settings.widths[!wider];
    const M narrow_basis = alternate(point.basis, !wider),
            wide_basis = alternate(point.basis, wider);
    const Augmented rows = scratch(0, pitches.narrow), sorted = scratch(1, pitches.narrow);
    double *squares = w.vectors[0], *sigma = point.sigma;
    team.matmul(P{n, m, cols, alternate(point.variates, !wider),
                  alternate(point.variates, wider).transposed(), rows.block});
    copy(rows.carried(), n, n, narrow_basis);
    const double tolerance = math::at_least(1e-3 * settings.tolerance, 2e-15);
    orthogonalize(team, n, m, n, tolerance, rows, squares, w.vectors[1]);

    const int live = team.sum(n, [&](int i) { return int{squares[i] > kNullRow}; });
    team.for_each(m, [&](int i) { sigma[i] = 0; });
    team.for_each_row(n, [&](int i, const auto& lanes) {
      const double square = squares[i], norm = square > kNullRow ? math::sqrt(square) : 0;
      int place = 0;
      for (int j = 0; j < n; ++j)
        place += (squares[j] > square) | ((squares[j] == square) & (j < i));
      const double scale = norm > 0 ? 1 / norm : 0, *row = &rows.block(i, 0);
      lanes.map_packs(
          m, [=](auto& to, auto from) { to = scale * from; }, &sorted.block(place, 0), row);
      lanes.map_packs(
          n, [](auto& to, auto from) { to = from; }, &narrow_basis(place, 0),
          row + rows.carried_offset);
      lanes.once([&] { sigma[place] = norm; });
    });
    if (live < m) {
      // The factor of the projector onto what is left has orthonormal rows.
      fill(rows.block, m, m, [](int i, int j) { return i == j; });
      if (live > 0) {
        team.matmul(
            P{m, m, live, sorted.block.transposed(), sorted.block, rows.block, rows.block, -1});
      }
      cholesky(team, m, 0, m - live, 0, rows, {sorted.block.from(live, 0), 0}, squares);
    }
    copy(rows.block, m, m, wide_basis);
    team.matmul(P{m, m, m, sorted.block, rows.block, wide_basis});
  }
};

}  // namespace metaopt
