// Trust-region Newton steps for the reduced CCA objective.
//
// metaopt/ops/cca_newton.py is the same on torch's linear algebra, and explains the constants.
#pragma once

#include "core/cca_curvature.h"

namespace metaopt {

inline constexpr int kMostNewtonSteps = 1000, kMostHessianProducts = 1000;
inline constexpr double kPolishedResidual = 1e-7, kAcceptableResidual = 1e-5;
inline constexpr double kMostSensitivity = 1e3, kFirstMove = 0.2;

// The dampings to try in turn: 0, 1e-2, 1, 1e2, 1e4.
inline constexpr int kDampings = 5;
METAOPT_INLINE double damping_at(int attempt) {
  double damping = attempt ? 1e-4 : 0;
  for (int i = 0; i < attempt; ++i) damping *= 100;
  return damping;
}

struct CcaStep {
  double decrease = 0, length = 0;
  bool converged = false;
};

// The size of H^-1 rhs as the preconditioner has it, in its own norm.
template <class Team>
METAOPT_DEVICE double predicted_length(const CcaCurvature<Team>& model, Matrix<double> rhs) {
  model.precondition(rhs, model.f.w.direction);
  return math::sqrt(model.f.inner(rhs, model.f.w.direction));
}

// A first step that moved the top variates by their own size could leave the start's basin.
template <class Team>
METAOPT_DEVICE double first_radius(const CcaCurvature<Team>& model, const CcaPoint& point) {
  const CcaObjective<Team>& f = model.f;
  const double length = predicted_length(model, point.gradient);
  f.to_canonical(point, f.w.direction, f.w.canonical[0]);
  const double* moved = f.w.canonical[0].data;
  const double square = f.team.dot(2 * f.rank * f.pitches.wide, moved, moved) / (2 * f.rank);
  return length * smaller(1.0, kFirstMove / math::sqrt(square));
}

// Solves (H + damping) x = rhs into the workspace's x, stopping at `radius` (Steihaug, 1983).
template <class Team>
METAOPT_DEVICE METAOPT_OUTLINED CcaStep conjugate_gradients(const CcaCurvature<Team>& model,
                                                            Matrix<double> rhs, double radius,
                                                            double tolerance, double damping = 0) {
  const CcaObjective<Team>& f = model.f;
  const CcaWorkspace& w = f.w;
  f.team.map_packs(
      f.size(),
      [](auto& x, auto& residual, auto given) { x = decltype(given){}, residual = given; },
      w.x.data, w.residual.data, static_cast<const double*>(rhs.data));
  model.precondition(w.residual, w.direction);
  double rz = f.inner(w.residual, w.direction), xx = 0, xd = 0, dd = rz, decrease = 0;
  const double target = tolerance * tolerance * rz;
  for (int i = 0; i < kMostHessianProducts; ++i) {
    if (!(rz > target)) return {decrease, math::sqrt(xx), true};
    model.hessian(w.direction, w.product);
    if (damping > 0) f.add(w.product, w.product, damping, w.direction);
    const double curvature = f.inner(w.direction, w.product);
    const double room = math::at_least(radius * radius - xx, 0.0);
    const double to_boundary = (math::sqrt(xd * xd + dd * room) - xd) / dd;
    const bool is_inside = curvature * to_boundary > rz;
    const double alpha = is_inside ? rz / curvature : to_boundary;
    f.add(w.x, w.x, alpha, w.direction);
    decrease += alpha * (rz - alpha * curvature / 2);
    if (!is_inside) return {decrease, radius, false};

    xx += alpha * (2 * xd + alpha * dd);
    f.add(w.residual, w.residual, -alpha, w.product);
    model.precondition(w.residual, w.product);
    const double previous = rz;
    rz = f.inner(w.residual, w.product);
    const double beta = rz / previous;
    xd = beta * (xd + alpha * dd);
    dd = rz + beta * beta * dd;
    f.add(w.direction, w.product, beta, w.direction);
  }
  return {decrease, math::sqrt(xx), false};
}

// Descends from the evaluated `point` to a stationary one. Returns the number of steps.
template <class Team>
METAOPT_DEVICE int minimize(const CcaObjective<Team>& f, CcaPoint& point, CcaPoint& trial) {
  const double first = point.residual, tolerance = f.settings.tolerance;
  const double noise = 1e-13 * f.rank / f.mu;
  double radius = 0;
  int steps = 0;
  while (point.residual > tolerance && steps < kMostNewtonSteps) {
    if (steps >= kMostNewtonSteps / 2 && point.residual <= kAcceptableResidual) break;
    const CcaCurvature<Team> model(f, point);
    if (steps++ == 0) radius = first_radius(model, point);
    const double forcing = math::at_least(smaller(0.2, math::sqrt(point.residual / first)),
                                          0.3 * tolerance / point.residual);
    const CcaStep step = conjugate_gradients(model, point.gradient, radius, forcing);
    f.add(trial.b, point.b, -1, f.w.x);
    f.evaluate(trial, point.basis);
    if (point.residual <= kPolishedResidual && !(trial.residual < 0.9 * point.residual)) break;
    if (point.value - trial.value + noise < 0.25 * (step.decrease + noise)) {
      // Rotations make curved valleys. A straight step climbs the wall; this one comes down.
      conjugate_gradients(CcaCurvature<Team>(f, trial), trial.gradient, step.length / 2, 0.2);
      f.add(trial.b, trial.b, -1, f.w.x);
      f.evaluate(trial, trial.basis);
    }
    const double agreement = (point.value - trial.value + noise) / (step.decrease + noise);
    if (agreement > 0.7) {
      radius = math::at_least(radius, 2 * step.length);
    } else if (!(agreement > 0.25)) {
      radius = step.length / 3;
    }
    if (agreement > 0.01) {
      const CcaPoint left = point;
      point = trial;
      trial = left;
    }
  }
  return steps;
}

// H^-1 rhs into the workspace's x, damped only where the solution has no derivative.
template <class Team>
METAOPT_DEVICE void solve_hessian(const CcaCurvature<Team>& model, Matrix<double> rhs,
                                  double tolerance) {
  const double radius = kMostSensitivity * predicted_length(model, rhs);
  for (int attempt = 0; attempt < kDampings; ++attempt) {
    if (conjugate_gradients(model, rhs, radius, tolerance, damping_at(attempt)).converged) return;
  }
  model.f.add(model.f.w.x, rhs, -1, rhs);
}

}  // namespace metaopt
