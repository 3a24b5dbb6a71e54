// The reduced CCA objective's Hessian at one point, and its preconditioner.
//
// metaopt/ops/cca_curvature.py is the same on torch's linear algebra, and explains the formulas.
#pragma once

#include "core/cca_objective.h"

namespace metaopt {

// It keeps its matrices in the workspace, so only the newest one may be used.
template <class Team>
class CcaCurvature {
  using M = Matrix<double>;
  using P = Product<double>;
  static constexpr double kMinGap = 1e-14;

 public:
  METAOPT_DEVICE CcaCurvature(const CcaObjective<Team>& objective, const CcaPoint& point)
      : f(objective), point_(point) {
    prepare();
  }

  METAOPT_DEVICE METAOPT_OUTLINED void hessian(M step, M out) const {
    const int top = 2 * f.rank, all = 2 * f.settings.pairs(), rest = all - top, cols = f.cols;
    const M moved = f.w.canonical[0], result = f.w.canonical[1], b = f.w.variates_transposed;
    const M half{f.w.scratch[0].data, f.pitches.wide}, da{f.w.scratch[1].data, f.pitches.wide};
    f.to_canonical(point_, step, moved);
    // Between two pairs outside the top, dC does not matter and dA is zero.
    f.team.matmul(P{top, all, cols, moved, b, half});
    if (rest) f.team.matmul(P{rest, top, cols, moved.from(top, 0), b, half.from(top, 0)});
    respond(half, da);
    f.times_a(point_, moved, result);
    f.team.matmul(P{top, cols, all, da, point_.variates, result, result});
    if (rest) {
      f.team.matmul(
          P{rest, cols, top, da.from(0, top).transposed(), point_.variates, result.from(top, 0)});
    }
    f.from_canonical(point_, f.settings.pairs(), result, step, out);
  }

  METAOPT_DEVICE void precondition(M gradient, M out) const {
    const int width = f.settings.width();
    const M stiff = f.w.canonical[0], kept = f.w.canonical[1];
    f.team.matmul(P{f.rank, f.cols, width, f.w.stiff, gradient, stiff});
    f.team.matmul(P{f.rank, f.cols, f.cols, stiff, f.w.absorbed, kept, stiff, -1});
    f.team.matmul(P{width, f.cols, f.rank, f.w.woodbury.transposed(), kept, out, gradient, -1});
  }

  const CcaObjective<Team>& f;

 private:
  METAOPT_DEVICE METAOPT_OUTLINED void prepare() const {
    const CcaSettings& settings = f.settings;
    const int k = f.rank, pairs = settings.pairs(), width = settings.width(), cols = f.cols;
    const M variates = point_.variates, absorbed = f.w.canonical[0], stiff = f.w.stiff;
    f.fill(f.w.variates_transposed, cols, 2 * pairs, [=](int i, int j) { return variates(j, i); });

    // Every pair's sum, and then the differences of the pairs outside the top.
    f.team.for_each_row(2 * pairs - k, [&](int row, const auto& lanes) {
      const int i = row < pairs ? row : row - pairs + k;
      const double sign = row < pairs ? 1 : -1, *p = &variates(2 * i, 0),
                   *q = &variates(2 * i + 1, 0);
      const double scale = 1 / math::sqrt(math::at_least(2 + 2 * sign * point_.sigma[i], kMinGap));
      lanes.map_packs(
          cols, [=](auto& to, auto a, auto b) { to = scale * (a + sign * b); }, &absorbed(row, 0),
          p, q);
    });
    f.team.matmul(P{cols, cols, 2 * pairs - k, absorbed.transposed(), absorbed, f.w.absorbed});

    for (int view = 0; view < 2; ++view) {
      const M basis = alternate(point_.basis, view);
      const double sign = view ? -1 : 1, *sigma = point_.sigma;
      f.fill(stiff.from(0, settings.first_row(view)), k, settings.widths[view],
             [=](int i, int j) { return sign * math::sqrt(sigma[i]) * basis(i, j); });
    }
    const Augmented in = f.scratch(0, f.pitches.narrow), out = f.scratch(1, f.pitches.narrow);
    f.team.matmul(P{k, k, width, stiff, stiff.transposed(), in.block});
    f.team.for_each(k, [&](int i) { in.block(i, i) += f.mu; });
    f.fill(in.carried(), k, k, [](int i, int j) { return i == j; });
    const int kept = cholesky(f.team, k, k, k, 0, in, out, f.w.vectors[0]);
    if (kept == 0) return;  // only NaN does this, and it ends the solve
    f.team.matmul(P{k, k, kept, out.carried().transposed(), out.carried(), in.block});
    f.team.matmul(P{k, width, k, in.block, stiff, f.w.woodbury});
  }

  // The top rows of dA, from dC = half + half^T.
  METAOPT_DEVICE void respond(M half, M da) const {
    const int k = f.rank, pitch = half.row_stride;
    const double* sigma = point_.sigma;
    f.team.for_each(k, f.settings.pairs(), [=](int i, int j) {
      const double *own = half.data + 2 * i * pitch + 2 * j,
                   *mirror = half.data + 2 * j * pitch + 2 * i;
      const double xx = own[0] + mirror[0], yy = own[pitch + 1] + mirror[pitch + 1];
      const double xy = own[1] + mirror[pitch], yx = own[pitch] + mirror[1];
      const double within = (xx + yy) / 4, across = (xy + yx) / 4, si = sigma[i], sj = sigma[j];
      const double over_sum = 0.5 / math::at_least(si + sj, kMinGap);
      const double outside = 2 * (across - si * within) / math::at_least(si - sj, kMinGap);
      const bool is_top = j < k;
      const double plus_across = is_top ? -2 * within : outside;
      const double plus_within = is_top ? 2 * ((si + sj) * within - across) : -si * outside;
      const double from_i = (yx - xy - si * (xx - yy)) * over_sum;
      const double from_j = is_top ? (xy - yx - sj * (xx - yy)) * over_sum : 0;
      const double minus_across = from_i - from_j, minus_within = -si * from_i - sj * from_j;
      double* out = da.data + 2 * i * pitch + 2 * j;
      out[0] = -plus_within - minus_within;
      out[1] = minus_across - plus_across;
      out[pitch] = -minus_across - plus_across;
      out[pitch + 1] = minus_within - plus_within;
    });
  }

  const CcaPoint& point_;
};

}  // namespace metaopt
