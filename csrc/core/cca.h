// From a covariance to the CCA layer's map, and back: one team for each problem.
//
// metaopt/ops/cca_solver.py is the same on torch's linear algebra, and explains the constants.
#pragma once

#include "core/cca_newton.h"

namespace metaopt {

// What a solve keeps for its backward pass. The matrices are square, whatever part they fill.
struct CcaState {
  enum Scalar { kCols, kRank, kMu, kScaleX, kScaleY, kScalars };
  enum Part { kMap, kRoot, kInverse, kB, kBasis, kParts };

  double* data;
  int width;

  METAOPT_INLINE static int size(int width) { return kScalars + kParts * width * width; }
  METAOPT_INLINE Matrix<double> operator[](Part part) const {
    return {data + kScalars + part * width * width, width};
  }
};

template <class Team>
METAOPT_DEVICE CcaObjective<Team> blank_objective(const Team& team, const CcaSettings& settings,
                                                  CcaPitches pitches, void* workspace) {
  double* memory = static_cast<double*>(workspace);
  const CcaWorkspace w(memory, settings, pitches);
  team.for_each(1, static_cast<int>(w.size), [=](int, int i) { memory[i] = 0; });
  return {team, settings, pitches, w};
}

template <class Team>
METAOPT_DEVICE bool all_finite(const Team& team, int n, const double* values) {
  return team.sum(n, [=](int i) { return int{!(math::abs(values[i]) < HUGE_VAL)}; }) == 0;
}

struct CcaSolve {
  using M = Matrix<double>;
  using P = Product<double>;
  static constexpr double kConstantColumn = 1e-16, kDependentColumn = 1e-11, kNudge = 1e-6;

  CcaSettings settings;
  const double *covariances, *rows;
  double *shifts, *states, *reports;
  CcaPitches pitches = {};

  template <class Team>
  METAOPT_DEVICE void operator()(const Team& team, int64_t problem, void* workspace) const {
    const int width = settings.width();
    const Matrix<const double> covariance{covariances + problem * width * width, width};
    const CcaState state{states + problem * CcaState::size(width), width};
    const M shift{shifts + problem * width * width, width};
    double* report = reports + 2 * problem;
    const auto fail = [&](int steps, double residual) {
      team.for_each(width * width, [&](int i) { shift.data[i] = NAN; });
      team.for_each(CcaState::size(width), [&](int i) { state.data[i] = NAN; });
      team.once([&] { report[0] = steps, report[1] = residual; });
    };
    if (!(rows[problem] >= 2) || !all_finite(team, width * width, covariance.data)) {
      return fail(0, NAN);
    }

    double spreads[2], scales[2];
    for (int view = 0; view < 2; ++view) {
      const int first = settings.first_row(view), n = settings.widths[view];
      const double total = team.sum(n, [&](int i) { return covariance(first + i, first + i); });
      spreads[view] = total > 0 ? math::sqrt(total / n) : 1;
      scales[view] = settings.normalize ? spreads[view] : 1;
    }
    CcaObjective<Team> f = blank_objective(team, settings, pitches, workspace);
    f.mu = settings.lam * (1 - 1 / rows[problem]);
    f.cols = factor(f, covariance, spreads, scales);
    f.rank = smaller(settings.rank, f.cols);

    CcaPoint point = f.w.points[0], trial = f.w.points[1];
    int steps = 0;
    point.residual = 0;
    if (f.cols > 0) {
      start(f, point, spreads[0] / scales[0] * scales[1] / spreads[1]);
      steps = minimize(f, point, trial);
    }
    if (!(point.residual <= kAcceptableResidual)) return fail(steps, point.residual);

    const M transposed_map = find_map(f, point, f.cols < width && f.cols < rows[problem] - 1);
    team.for_each(width, width, [&](int i, int j) {
      const double ratio = scales[settings.view_of(j)] / scales[settings.view_of(i)];
      shift(i, j) = (transposed_map(j, i) - (i == j)) * ratio;
    });
    team.for_each(width, width, [&](int i, int j) {
      const int view = settings.view_of(i), row = i - settings.first_row(view);
      state[CcaState::kMap](i, j) = transposed_map(j, i);
      state[CcaState::kRoot](i, j) = f.w.root(i, j);
      state[CcaState::kInverse](i, j) = f.w.inverse(i, j);
      state[CcaState::kB](i, j) = point.b(i, j);
      state[CcaState::kBasis](i, j) =
          j < settings.widths[view] ? point.basis(2 * row + view, j) : 0;
    });
    team.once([&] {
      state.data[CcaState::kCols] = f.cols, state.data[CcaState::kRank] = f.rank;
      state.data[CcaState::kMu] = f.mu;
      state.data[CcaState::kScaleX] = scales[0], state.data[CcaState::kScaleY] = scales[1];
      report[0] = steps, report[1] = point.residual;
    });
  }

 private:
  // Fills in R and a right inverse of it, and returns their rank.
  template <class Team>
  METAOPT_DEVICE int factor(const CcaObjective<Team>& f, Matrix<const double> covariance,
                            const double* spreads, const double* scales) const {
    const int width = settings.width();
    double *standardize = f.w.vectors[1], *deviation = f.w.vectors[2];
    f.team.for_each(width, [&](int i) {
      const int view = settings.view_of(i);
      const bool is_live = covariance(i, i) > kConstantColumn * spreads[view] * spreads[view];
      standardize[i] = is_live ? 1 / math::sqrt(covariance(i, i)) : 0;
      deviation[i] = is_live ? math::sqrt(covariance(i, i)) / scales[view] : 0;
    });
    const Augmented in = f.scratch(0, pitches.wide), out = f.scratch(1, pitches.wide);
    f.fill(in.block, width, width,
           [=](int i, int j) { return covariance(i, j) * standardize[i] * standardize[j]; });
    f.team.for_each(width,
                    [&](int i) { in.carried()(i, i) = deviation[i] > 0 ? 1 / deviation[i] : 0; });
    const int cols =
        cholesky(f.team, width, width, width, kDependentColumn, in, out, f.w.vectors[0]);
    f.fill(f.w.root, width, cols, [=](int i, int j) { return out.block(j, i) * deviation[i]; });
    f.fill(f.w.inverse, width, cols, [=](int i, int j) { return out.carried()(j, i); });
    return cols;
  }

  // Evaluates a point next to R. `imbalance` is the first view's spread over the second's.
  template <class Team>
  METAOPT_DEVICE void start(const CcaObjective<Team>& f, CcaPoint& point, double imbalance) const {
    const int width = settings.width(), split = settings.widths[0];
    const M nudge = f.scratch(0, pitches.wide).block;
    f.fill(nudge, width, width, [=](int j, int i) {
      const uint32_t seed = (i * 7919u + j * 104729u + 1) % 65521, code = seed * seed % 65521;
      const double units = (i < split) == (j < split) ? 1 : j < split ? imbalance : 1 / imbalance;
      return kNudge * (code * (1.0 / 65521) - 0.5) * units;
    });
    f.team.matmul(P{width, f.cols, width, nudge, f.w.root, point.b, f.w.root});
    for (int view = 0; view < 2; ++view) {
      f.team.for_each(settings.widths[view], [&](int i) { point.basis(2 * i + view, i) = 1; });
    }
    f.evaluate(point, point.basis);
  }

  // The transpose of an M with R M = B. Where that leaves M open, stationarity settles it.
  template <class Team>
  METAOPT_DEVICE M find_map(const CcaObjective<Team>& f, const CcaPoint& point,
                            bool is_open) const {
    const int width = settings.width();
    const M map = f.w.variates_transposed;
    f.fill(map, width, width, [](int i, int j) { return i == j; });
    if (f.cols == 0) return map;
    if (is_open) invert_stationarity(f, point, map);
    f.team.matmul(P{width, f.cols, width, map, f.w.root, f.w.x, point.b, -1});
    f.team.matmul(P{width, width, f.cols, f.w.x, f.w.inverse.transposed(), map, map});
    return map;
  }

  // Replaces the identity in `map` with (I + A / mu)^-1, damped until it is positive and bounded.
  template <class Team>
  METAOPT_DEVICE void invert_stationarity(CcaObjective<Team> f, const CcaPoint& point,
                                          M map) const {
    const int width = settings.width();
    const M system = f.w.product;
    const Augmented in = f.scratch(0, pitches.wide), out = f.scratch(1, pitches.wide);
    f.cols = width;
    f.to_canonical(point, map, f.w.canonical[0]);
    f.times_a(point, f.w.canonical[0], f.w.canonical[1]);
    f.from_canonical(point, f.rank, f.w.canonical[1], map, system);
    for (int attempt = 0; attempt < kDampings; ++attempt) {
      const double damping = damping_at(attempt);
      f.fill(in.block, width, width,
             [=](int i, int j) { return system(i, j) + damping * (i == j); });
      f.fill(in.carried(), width, width, [](int i, int j) { return i == j; });
      if (cholesky(f.team, width, width, width, 0, in, out, f.w.vectors[0]) < width) continue;
      f.team.matmul(P{width, width, width, out.carried().transposed(), out.carried(), map});
      if (!f.team.sum(width, [&](int i) { return int{!(map(i, i) < kMostSensitivity)}; })) return;
    }
    f.fill(map, width, width, [](int, int) { return 0; });
  }
};

// K such that the input's gradient is G M^T + Z K, from the moment Z^T G / (n - 1).
struct CcaPullBack {
  using M = Matrix<double>;
  using P = Product<double>;

  CcaSettings settings;
  const double *states, *moments;
  double* results;
  CcaPitches pitches = {};

  template <class Team>
  METAOPT_DEVICE void operator()(const Team& team, int64_t problem, void* workspace) const {
    const int width = settings.width();
    const CcaState state{const_cast<double*>(states) + problem * CcaState::size(width), width};
    const Matrix<const double> moment{moments + problem * width * width, width};
    const M result{results + problem * width * width, width};
    const double cols = state.data[CcaState::kCols], rank = state.data[CcaState::kRank];
    const bool is_solved = rank >= 1 && rank <= settings.rank && rank <= cols && cols <= width;
    if (!is_solved || !all_finite(team, width * width, moment.data)) {
      const double value = cols == 0 ? 0 : NAN;
      return team.for_each(width * width, [&](int i) { result.data[i] = value; });
    }

    CcaObjective<Team> f = blank_objective(team, settings, pitches, workspace);
    f.cols = static_cast<int>(cols), f.rank = static_cast<int>(rank),
    f.mu = state.data[CcaState::kMu];
    CcaPoint point = f.w.points[0];
    double* scale = f.w.vectors[2];
    team.for_each(width,
                  [&](int i) { scale[i] = state.data[CcaState::kScaleX + settings.view_of(i)]; });
    team.for_each(width, f.cols, [&](int i, int j) {
      f.w.root(i, j) = state[CcaState::kRoot](i, j);
      f.w.inverse(i, j) = state[CcaState::kInverse](i, j);
      point.b(i, j) = state[CcaState::kB](i, j);
    });
    for (int view = 0; view < 2; ++view) {
      const M saved = state[CcaState::kBasis].from(settings.first_row(view), 0);
      const int n = settings.widths[view];
      f.fill(alternate(point.basis, view), n, n, [=](int i, int j) { return saved(i, j); });
    }
    f.evaluate(point, point.basis);

    const M upstream = f.w.points[1].b, downstream = f.w.x, k = f.scratch(0, pitches.wide).block;
    f.fill(k, width, width, [=](int i, int j) { return moment(i, j) * scale[j] / scale[i]; });
    team.matmul(P{width, f.cols, width, k.transposed(), f.w.inverse, upstream});
    solve_hessian(CcaCurvature<Team>(f, point), upstream, 100 * settings.tolerance);
    team.matmul(
        P{width, f.cols, width, state[CcaState::kMap], upstream, f.w.product, downstream, -1});
    team.matmul(P{width, width, f.cols, f.w.inverse, f.w.product.transposed(), k});
    for (int view = 0; settings.normalize && view < 2; ++view) {
      const int first = settings.first_row(view), n = settings.widths[view],
                size = n * pitches.wide;
      const double stretch = team.dot(size, &point.b(first, 0), &upstream(first, 0)) -
                             team.dot(size, &f.w.root(first, 0), &downstream(first, 0));
      team.for_each(n, [&](int i) { k(first + i, first + i) += stretch / n; });
    }
    f.fill(result, width, width, [=](int i, int j) { return k(i, j) / (scale[i] * scale[j]); });
  }
};

// Runs CcaSolve or CcaPullBack.
template <class Device, class Kernel>
void launch_cca(Device& device, int64_t problems, Kernel kernel) {
  const int pairs = kernel.settings.pairs();
  kernel.pitches = {Device::pitch(pairs, sizeof(double)), Device::pitch(2 * pairs, sizeof(double))};
  const CcaWorkspace layout(nullptr, kernel.settings, kernel.pitches);
  device.launch(kernel, problems, layout.size * sizeof(double));
}

}  // namespace metaopt
