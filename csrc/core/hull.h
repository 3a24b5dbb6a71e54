// MGDA's and CAGrad's weights: Wolfe's active-set method on the convex hull of the gradients, from
// their Gram matrix. metaopt/ops/hull.py derives it.
#pragma once

#include "core/math.h"

namespace metaopt {

// The tasks that have weight, with a factor M of the inverse of their block of `lifted`. Tasks
// enter and leave it through matrix products, which a whole team shares; substitution in a
// triangular factor would go row by row.
template <class Team>
struct Support {
  const Team& team;
  int tasks;
  Matrix<double> lifted, factor;  // M has a row for each member and a column for each task
  double *is_member, *by_row, *by_task;
  int size = 0;

  // `solution` = M^T M `right`.
  METAOPT_DEVICE void solve(const double* right, double* solution) const {
    multiply(factor, size, right, by_row);
    combine_rows(1, solution);
  }

  METAOPT_DEVICE void add(int task, double resolution) {
    double* row = &factor(size, 0);
    multiply(factor, size, &lifted(task, 0), by_row);
    const double square = lifted(task, task);
    // Rounding can leave a task no distance, or an imaginary one, from the members' affine hull.
    const double distance =
        math::sqrt(math::at_least(square - team.dot(size, by_row, by_row), resolution * square));
    combine_rows(-1 / distance, row);
    team.once([&] { row[task] = 1 / distance, is_member[task] = 1; });
    ++size;
  }

  // A Householder reflection gathers the task's column in one row, which then goes.
  METAOPT_DEVICE void remove(int task) {
    int pivot = 0;
    for (int i = 1; i < size; ++i) {
      if (math::abs(factor(i, task)) > math::abs(factor(pivot, task))) pivot = i;
    }
    const double largest = factor(pivot, task);
    team.for_each(size, [&](int i) { by_row[i] = factor(i, task) / largest; });
    const double norm = math::sqrt(team.dot(size, by_row, by_row));
    team.once([&] { by_row[pivot] += norm, is_member[task] = 0; });
    combine_rows(-1 / (norm * (1 + norm)), by_task);
    team.matmul(Product<double>{size, tasks, 1, {by_row, 1}, {by_task}, factor, factor});
    --size;
    team.for_each(tasks, [&](int j) { factor(pivot, j) = factor(size, j); });
    team.for_each(size, [&](int i) { factor(i, task) = 0; });
  }

  METAOPT_DEVICE void multiply(Matrix<double> matrix, int rows, const double* vector,
                               double* result) const {
    team.for_each_row(rows, [&](int i, const auto& lanes) {
      const double product = lanes.dot(tasks, &matrix(i, 0), vector);
      lanes.once([&] { result[i] = product; });
    });
  }

 private:
  // `result` = `scale` M^T `by_row`.
  METAOPT_DEVICE void combine_rows(double scale, double* result) const {
    if (size == 0) return team.for_each(tasks, [&](int j) { result[j] = 0; });
    team.matmul(Product<double>{1, tasks, size, {by_row}, factor, {result}, {}, scale});
  }
};

inline constexpr int kHullVectors = 11;  // in the workspace, beside two square matrices

// One problem, in one team's workspace. Gradients are scaled so that the longest has norm 1.
template <class Team>
class HullSearch {
 public:
  METAOPT_DEVICE HullSearch(const Team& team, int tasks, int pitch, double resolution, double* free)
      : team_(team), tasks_(tasks), resolution_(resolution) {
    const auto take = [&](int rows) { return (free += rows * pitch) - rows * pitch; };
    lifted_ = {take(tasks), pitch}, factor_ = {take(tasks), pitch};
    is_member_ = take(1), by_row_ = take(1), by_task_ = take(1);
    ones_ = take(1), norms_ = take(1), agreement_ = take(1);
    point_ = take(1), nearest_ = take(1), projected_ = take(1), move_ = take(1), scores_ = take(1);
  }

  // CAGrad's weights for a ball of relative radius `c` or, if that is negative, MGDA's.
  METAOPT_DEVICE void run(const double* gram, double c, double* weights) {
    const auto write = [&](const auto& f) {
      team_.for_each(tasks_, [&](int i) { weights[i] = f(i); });
    };
    const auto square = [&](int i) { return gram[i * tasks_ + i]; };
    const double share = 1.0 / tasks_;
    const int flaws = team_.sum(tasks_, [&](int i) {
      int count = square(i) < 0;
      for (int j = 0; j < tasks_; ++j) count += !(math::abs(gram[j * tasks_ + i]) < HUGE_VAL);
      return count;
    });
    if (flaws) return write([](int) { return NAN; });

    int shortest = 0, zeros = 0;  // the shortest that is not zero
    double longest = 0;
    for (int i = 0; i < tasks_; ++i) longest = math::at_least(square(i), longest);
    const auto is_zero = [&](int i) { return !(square(i) / longest > kZero); };
    for (int i = 0; i < tasks_; ++i) {
      zeros += is_zero(i);
      if (!is_zero(i) && (is_zero(shortest) || square(i) < square(shortest))) shortest = i;
    }
    if (zeros == tasks_ || (zeros && c < 0)) {
      return write([&](int i) { return is_zero(i) ? 1.0 / zeros : 0.0; });
    }

    load(gram, longest, square(shortest) / longest);
    if (c >= 0) {
      const double mean_square = share * total(agreement_);
      if (c == 0 || !(mean_square > resolution_ * mean_norm_ * mean_norm_)) {
        return write([&](int) { return share; });
      }
      radius_square_ = c * c * mean_square;
    }
    if (!search(shortest, resolution_)) return write([](int) { return NAN; });
    if (c < 0) return write([&](int i) { return point_[i]; });

    const double blur = 2 * math::sqrt(resolution_);
    if (math::sqrt(distance_square_) <= blur * team_.dot(tasks_, point_, norms_)) {
      // The hull holds the origin, so the point's direction is rounding error. Search the cone.
      load(gram, longest, 0);
      pull_ = 1;
      if (!search(-1, blur)) return write([](int) { return NAN; });
      const double moved_square = -team_.dot(tasks_, point_, agreement_);
      pull_ = math::sqrt(math::at_least(moved_square / radius_square_, 1.0));
    }
    write([&](int i) { return share + point_[i] / pull_; });
  }

 private:
  static constexpr double kZero = 1e-200;  // a squared norm whose reciprocal is safe to multiply

  METAOPT_DEVICE bool is_conic() const { return lift_ == 0; }

  METAOPT_DEVICE double total(const double* vector) const {
    return team_.dot(tasks_, ones_, vector);
  }

  METAOPT_DEVICE void load(const double* gram, double longest, double lift) {
    lift_ = lift;
    team_.for_each(tasks_, tasks_,
                   [&](int i, int j) { lifted_(i, j) = gram[i * tasks_ + j] / longest; });
    team_.for_each(tasks_, [&](int i) {
      ones_[i] = 1, projected_[i] = 0;
      norms_[i] = lifted_(i, i) > kZero ? math::sqrt(lifted_(i, i)) : 0;
    });
    team_.matmul(
        Product<double>{1, tasks_, tasks_, {ones_}, lifted_, {agreement_}, {}, 1.0 / tasks_});
    team_.for_each(tasks_, tasks_, [&](int i, int j) { lifted_(i, j) += lift_; });
    mean_norm_ = total(norms_) / tasks_;
  }

  // Starts from the task `first` or, if that is -1, from the origin. Returns whether it succeeded.
  METAOPT_DEVICE bool search(int first, double tolerance) {
    team_.for_each(tasks_, [&](int i) { point_[i] = i == first, is_member_[i] = 0; });
    Support<Team> support{team_, tasks_, lifted_, factor_, is_member_, by_row_, by_task_};
    if (first >= 0) support.add(first, resolution_);
    // A search takes about `tasks_` rounds. The tolerance grows slowly against that, which ends any
    // cycle that rounding makes.
    for (; tolerance < 1; tolerance *= 1 + 0.25 / tasks_) {
      if (const int leaving = advance(aim(support)); leaving >= 0) {
        support.remove(leaving);
      } else if (const int entering = most_neglected(support, tolerance); entering >= 0) {
        support.add(entering, resolution_);
      } else {
        return true;
      }
    }
    return false;
  }

  // Points `move_` at the members' best combination, whatever its signs. Returns how many such
  // moves lead there.
  METAOPT_DEVICE double aim(const Support<Team>& support) {
    if (radius_square_ > 0) support.solve(agreement_, projected_);
    if (is_conic()) {
      team_.for_each(tasks_, [&](int i) { move_[i] = -projected_[i] - point_[i]; });
      return 1;
    }
    support.solve(ones_, nearest_);
    const double sum = total(nearest_), excess = total(projected_);
    distance_square_ = math::at_least(1 / sum - lift_, 0.0);
    team_.for_each(tasks_, [&](int i) {
      nearest_[i] /= sum;
      projected_[i] = support.size > 1 ? projected_[i] - excess * nearest_[i] : 0;
    });
    if (radius_square_ > 0) {
      const double slack = radius_square_ - team_.dot(tasks_, projected_, agreement_);
      if (!(slack > 0)) {
        team_.for_each(tasks_, [&](int i) { move_[i] = -projected_[i]; });
        return HUGE_VAL;
      }
      pull_ = math::sqrt(distance_square_ + resolution_ * lift_) / math::sqrt(slack);
    }
    team_.for_each(tasks_,
                   [&](int i) { move_[i] = nearest_[i] - pull_ * projected_[i] - point_[i]; });
    return 1;
  }

  // Takes up to `moves` moves. Returns the member whose weight reaches zero on the way, or -1.
  METAOPT_DEVICE int advance(double moves) {
    team_.for_each(tasks_, [&](int i) {
      scores_[i] = is_member_[i] != 0 && move_[i] < 0 ? point_[i] / -move_[i] : HUGE_VAL;
    });
    const int leaving = lowest_score(moves);
    const double step = leaving < 0 ? 1 : scores_[leaving];
    team_.for_each(tasks_, [&](int i) {
      point_[i] = i == leaving ? 0 : math::at_least(point_[i] + step * move_[i], 0.0);
    });
    return leaving;
  }

  // The task that gains less from the direction than the members do, by the most in units of the
  // rounding error; or -1.
  METAOPT_DEVICE int most_neglected(const Support<Team>& support, double tolerance) const {
    double* gains = move_;
    support.multiply(lifted_, tasks_, point_, gains);
    team_.for_each(tasks_, [&](int i) { gains[i] += pull_ * agreement_[i]; });
    const double level = is_conic() ? 0 : team_.dot(tasks_, point_, gains);
    const double extent = is_conic() ? 0 : team_.dot(tasks_, point_, norms_);
    const double length = extent + pull_ * mean_norm_;
    team_.for_each(tasks_, [&](int i) {
      const bool may_enter = is_member_[i] == 0 && norms_[i] > 0;
      scores_[i] = may_enter ? (gains[i] - level) / (length * (norms_[i] + extent)) : 0;
    });
    return lowest_score(-tolerance);
  }

  // The first place of the lowest score, or -1 if none is below `bound`.
  METAOPT_DEVICE int lowest_score(double bound) const {
    int place = -1;
    for (int i = 0; i < tasks_; ++i) {
      if (scores_[i] < bound) bound = scores_[i], place = i;
    }
    return place;
  }

  const Team& team_;
  const int tasks_;
  const double resolution_;
  Matrix<double> lifted_, factor_;
  double *is_member_, *by_row_, *by_task_;
  double *ones_, *norms_, *agreement_, *point_, *nearest_, *projected_, *move_, *scores_;
  double lift_ = 0, mean_norm_ = 0, radius_square_ = 0, distance_square_ = 0, pull_ = 0;
};

// Each team solves one problem.
struct HullWeights {
  int tasks, pitch;
  double c;           // negative for MGDA
  double resolution;  // the Gram matrix's relative error
  const double* grams;
  double* weights;

  template <class Team>
  METAOPT_DEVICE void operator()(const Team& team, int64_t index, void* workspace) const {
    HullSearch<Team>(team, tasks, pitch, resolution, static_cast<double*>(workspace))
        .run(grams + index * tasks * tasks, c, weights + index * tasks);
  }

  template <class Device>
  void launch(Device& device, int64_t problems) {
    pitch = Device::pitch(tasks, sizeof(double));
    const int64_t rows = 2 * tasks + kHullVectors;
    device.launch(*this, problems, rows * pitch * sizeof(double));
  }
};

}  // namespace metaopt
