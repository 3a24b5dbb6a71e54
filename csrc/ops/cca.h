// The CCA layer's operators. Any leading dimensions hold separate problems.
#pragma once

#include <optional>
#include <tuple>

#include "core/cca.h"
#include "core/cca_rows.h"
#include "ops/checks.h"

namespace metaopt::ops {
namespace cca {

using Shape = std::vector<int64_t>;

// Mirrored by metaopt.ops.cca_rows.KERNEL_WIDTH, which may choose less.
inline constexpr int64_t kWidestView = 128;

inline int checked_width(int64_t width) {
  STD_TORCH_CHECK(width >= 1 && width <= kWidestView, "the CCA kernels take views of 1 to ",
                  kWidestView, " columns, not ", width);
  return static_cast<int>(width);
}

// The problems of one call. It checks operands against them, and keeps contiguous copies alive.
class Problems {
 public:
  // The last two dimensions of `first` belong to one problem.
  explicit Problems(const Tensor& first) : first_(first) {
    STD_TORCH_CHECK(first.dim() >= 2, "expected a matrix or a batch of them");
    for (int64_t dim = 0; dim < first.dim() - 2; ++dim) {
      leading_.push_back(first.size(dim));
      count_ *= leading_.back();
    }
  }

  int64_t count() const { return count_; }

  template <class T>
  const T* read(const Tensor& tensor, const Shape& inner, const char* name) {
    check_device(tensor, first_, name);
    check_dtype(tensor, torch::headeronly::CppTypeToScalarType<T>::value, name);
    const auto sizes = tensor.sizes();
    STD_TORCH_CHECK(Shape(sizes.begin(), sizes.end()) == shape(inner), name,
                    " does not have the shape that the other operands imply");
    kept_.push_back(tensor.is_contiguous() ? tensor : torch::stable::contiguous(tensor));
    return static_cast<const T*>(kept_.back().const_data_ptr());
  }

  Tensor make(const Shape& inner, ScalarType dtype = ScalarType::Double) const {
    return torch::stable::new_empty(first_, shape(inner), dtype);
  }

 private:
  Shape shape(const Shape& inner) const {
    Shape whole = leading_;
    whole.insert(whole.end(), inner.begin(), inner.end());
    return whole;
  }

  const Tensor& first_;
  Shape leading_;
  int64_t count_ = 1;
  Tensors kept_;
};

inline int64_t columns(const Tensor& matrix) {
  STD_TORCH_CHECK(matrix.dim() >= 2, "expected a matrix or a batch of them");
  return matrix.size(matrix.dim() - 1);
}

inline CcaSettings read_settings(int64_t width, int64_t split, int64_t rank, double lam,
                                 double ridge, bool normalize, double tolerance) {
  const int first = checked_width(split), second = checked_width(width - split);
  STD_TORCH_CHECK(rank >= 1 && rank <= smaller(first, second), "rank ", rank,
                  " is not between 1 and the narrower view's width");
  STD_TORCH_CHECK(lam > 0 && ridge > 0 && tolerance > 0,
                  "lam, ridge and tolerance must be positive");
  return {{first, second}, static_cast<int>(rank), lam, ridge, normalize, tolerance};
}

inline RowChunks read_rows(Problems& problems, const Tensor& x, const Tensor& y,
                           const std::optional<Tensor>& mask) {
  const int64_t rows = x.size(x.dim() - 2);
  return cut_into_chunks(checked_width(columns(x)), checked_width(columns(y)), rows,
                         mask ? problems.read<bool>(*mask, {rows}, "mask") : nullptr);
}

template <class T>
void read_views(Problems& problems, const RowChunks& batch, const Tensor& x, const Tensor& y,
                const T** views) {
  views[0] = problems.read<T>(x, {batch.rows, batch.widths[0]}, "the first view");
  views[1] = problems.read<T>(y, {batch.rows, batch.widths[1]}, "the second view");
}

template <class F>
void visit_type(const Tensor& x, const F& f) {
  x.scalar_type() == ScalarType::Double ? f(double{}) : f(float{});
}

inline double* values(const Tensor& tensor) { return tensor.mutable_data_ptr<double>(); }

}  // namespace cca

inline constexpr char kCcaSolve[] =
    "cca_solve_kernel(Tensor covariance, Tensor rows, int split, int rank, float lam, float ridge, "
    "bool normalize, float tolerance) -> (Tensor, Tensor, Tensor)";

template <class Device>
std::tuple<Tensor, Tensor, Tensor> cca_solve(Tensor covariance, Tensor rows, int64_t split,
                                             int64_t rank, double lam, double ridge, bool normalize,
                                             double tolerance) {
  cca::Problems problems(covariance);
  const CcaSettings settings =
      cca::read_settings(cca::columns(covariance), split, rank, lam, ridge, normalize, tolerance);
  const int width = settings.width();
  Tensor shift = problems.make({width, width}), state = problems.make({CcaState::size(width)});
  Tensor report = problems.make({2});
  Device device(covariance);
  launch_cca(device, problems.count(),
             CcaSolve{settings, problems.read<double>(covariance, {width, width}, "covariance"),
                      problems.read<double>(rows, {}, "rows"), cca::values(shift),
                      cca::values(state), cca::values(report)});
  return {shift, state, report};
}

inline constexpr char kCcaPullBack[] =
    "cca_pull_back_kernel(Tensor state, Tensor moment, int split, int rank, float lam, "
    "float ridge, bool normalize, float tolerance) -> Tensor";

template <class Device>
Tensor cca_pull_back(Tensor state, Tensor moment, int64_t split, int64_t rank, double lam,
                     double ridge, bool normalize, double tolerance) {
  cca::Problems problems(moment);
  const CcaSettings settings =
      cca::read_settings(cca::columns(moment), split, rank, lam, ridge, normalize, tolerance);
  const int width = settings.width();
  Tensor result = problems.make({width, width});
  Device device(moment);
  launch_cca(
      device, problems.count(),
      CcaPullBack{settings, problems.read<double>(state, {CcaState::size(width)}, "state"),
                  problems.read<double>(moment, {width, width}, "moment"), cca::values(result)});
  return result;
}

inline constexpr char kCcaMoments[] =
    "cca_moments(Tensor x, Tensor y, Tensor? other_x, Tensor? other_y, Tensor? mask) "
    "-> (Tensor, Tensor, Tensor, Tensor)";

template <class Device>
std::tuple<Tensor, Tensor, Tensor, Tensor> cca_moments(Tensor x, Tensor y,
                                                       std::optional<Tensor> other_x,
                                                       std::optional<Tensor> other_y,
                                                       std::optional<Tensor> mask) {
  STD_TORCH_CHECK(!other_x == !other_y, "other_x and other_y come together");
  cca::Problems problems(x);
  const RowChunks batch = cca::read_rows(problems, x, y, mask);
  const int width = batch.width();
  Tensor partials = problems.make({batch.chunks, Partial::size(width)}), rows = problems.make({});
  Tensor mean_a = problems.make({width}), mean_b = problems.make({width});
  Tensor covariance = problems.make({width, width});
  Device device(x);
  cca::visit_type(x, [&](auto type) {
    ChunkMoments<decltype(type)> kernel{batch, cca::values(partials)};
    cca::read_views(problems, batch, x, y, kernel.a);
    if (other_x) cca::read_views(problems, batch, *other_x, *other_y, kernel.b);
    launch_on_rows(device, problems.count(), kernel);
  });
  device.launch(CombineMoments{width, batch.chunks, cca::values(partials), cca::values(rows),
                               cca::values(mean_a), cca::values(mean_b), cca::values(covariance)},
                problems.count(), 0);
  return {rows, mean_a, mean_b, covariance};
}

inline constexpr char kCcaDisplace[] =
    "cca_displace(Tensor x, Tensor y, Tensor mean, Tensor matrix, Tensor? other_x, "
    "Tensor? other_y, Tensor? other_mean, Tensor? other_matrix, Tensor? mask) -> (Tensor, Tensor)";

template <class Device>
std::tuple<Tensor, Tensor> cca_displace(Tensor x, Tensor y, Tensor mean, Tensor matrix,
                                        std::optional<Tensor> other_x,
                                        std::optional<Tensor> other_y,
                                        std::optional<Tensor> other_mean,
                                        std::optional<Tensor> other_matrix,
                                        std::optional<Tensor> mask) {
  STD_TORCH_CHECK(!other_x == !other_y && !other_x == !other_mean && !other_x == !other_matrix,
                  "the second term needs all four of its operands");
  cca::Problems problems(x);
  const RowChunks batch = cca::read_rows(problems, x, y, mask);
  const int width = batch.width();
  Tensor p = problems.make({batch.rows, batch.widths[0]}, x.scalar_type());
  Tensor q = problems.make({batch.rows, batch.widths[1]}, x.scalar_type());
  Device device(x);
  cca::visit_type(x, [&](auto type) {
    using T = decltype(type);
    Displace<T> kernel{
        batch, {static_cast<T*>(p.mutable_data_ptr()), static_cast<T*>(q.mutable_data_ptr())}};
    const auto add = [&](const Tensor& a, const Tensor& b, const Tensor& centre, const Tensor& by) {
      auto& term = kernel.terms[kernel.term_count++];
      cca::read_views(problems, batch, a, b, term.views);
      term.means = problems.read<double>(centre, {width}, "mean");
      term.matrices = problems.read<double>(by, {width, width}, "matrix");
    };
    add(x, y, mean, matrix);
    if (other_x) add(*other_x, *other_y, *other_mean, *other_matrix);
    launch_on_rows(device, problems.count(), kernel);
  });
  return {p, q};
}

}  // namespace metaopt::ops
