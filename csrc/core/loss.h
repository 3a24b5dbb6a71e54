// Losses with their gradients, as torch.nn.functional defines them.
#pragma once

#include "core/activation.h"

namespace metaopt {

// Mirrored by metaopt.ops.mlp.LossKind.
enum class LossKind : int32_t {
  kSquaredError,
  kCrossEntropy,
  kBinaryWithLogits,
  kBinary,  // on probabilities
  kCount
};

struct Loss {
  LossKind kind;
  bool is_mean;
  double scale;
  int64_t ignore_index;
};

inline constexpr int kIgnoredLabel = -1;

// One mini-batch's outputs and targets, in the workspace. The matrices have one pitch.
template <class T>
struct Prediction {
  int rows, cols;
  Matrix<T> outputs;
  Matrix<T> targets;  // for element-wise losses
  const int* labels;  // for cross-entropy: a class or kIgnoredLabel
  Matrix<T> gradient;

  METAOPT_INLINE bool is_counted(int row) const { return labels[row] != kIgnoredLabel; }
};

// What each term of the loss is multiplied by.
template <class Team, class T>
METAOPT_DEVICE T term_weight(const Team& team, const Loss& loss, const Prediction<T>& batch) {
  const T scale = static_cast<T>(loss.scale);
  if (!loss.is_mean) return scale;
  if (loss.kind != LossKind::kCrossEntropy) return scale / (batch.rows * batch.cols);
  return scale / team.sum(batch.rows, [&](int row) { return T(batch.is_counted(row)); });
}

template <class T>
METAOPT_DEVICE T row_peak(Matrix<T> values, int row, int cols) {
  T largest = values(row, 0);
  for (int col = 1; col < cols; ++col) largest = math::at_least(largest, values(row, col));
  return largest;
}

template <class T>
METAOPT_DEVICE T row_sum(Matrix<T> values, int row, int cols) {
  T total = 0;
  for (int col = 0; col < cols; ++col) total += values(row, col);
  return total;
}

// Writes the softmax of the outputs, up to a factor in each row, to a matrix of their pitch.
template <class Team, class T>
METAOPT_DEVICE void exponentiate(const Team& team, const Prediction<T>& batch, Matrix<T> result) {
  using V = typename Team::template Pack<T>;
  const Matrix<T> logits = batch.outputs;
  // Whole padded rows are written, so that the padding cannot grow from step to step.
  team.for_each(batch.rows, [&](int row) {
    const T shift = row_peak(logits, row, batch.cols);
    for (int col = 0; col < logits.row_stride; ++col) result(row, col) = logits(row, col) - shift;
  });
  team.map_packs(
      batch.rows * result.row_stride, [](V& z) { z = math::exp(z > T(0) ? V{} : z); }, result.data);
}

// Writes the gradient of the mean KL divergence from the distributions that exponentiate() has left
// in the targets. Under a loss without labels, every row counts.
template <class Team, class T>
METAOPT_DEVICE void differentiate_divergence(const Team& team, const Loss& loss,
                                             const Prediction<T>& batch) {
  const auto counts = [&](int row) {
    return loss.kind != LossKind::kCrossEntropy || batch.is_counted(row);
  };
  const T rows = team.sum(batch.rows, [&](int row) { return T(counts(row)); });
  const Matrix<T> gradient = batch.gradient;
  exponentiate(team, batch, gradient);
  team.for_each(batch.rows, [&](int row) {
    const T own = 1 / (rows * row_sum(gradient, row, batch.cols));
    const T wanted = 1 / (rows * row_sum(batch.targets, row, batch.cols));
    const int cols = counts(row) ? batch.cols : 0;
    for (int col = 0; col < gradient.row_stride; ++col) {
      gradient(row, col) =
          col < cols ? own * gradient(row, col) - wanted * batch.targets(row, col) : T(0);
    }
  });
}

template <class Team, class T>
METAOPT_DEVICE T cross_entropy(const Team& team, T weight, const Prediction<T>& batch,
                               bool needs_value) {
  const Matrix<T> logits = batch.outputs, gradient = batch.gradient;
  const auto peak = [&](int row) { return row_peak(logits, row, batch.cols); };
  const auto mass = [&](int row) { return row_sum(gradient, row, batch.cols); };
  exponentiate(team, batch, gradient);

  const T value = !needs_value ? T(0) : weight * team.sum(batch.rows, [&](int row) {
    if (!batch.is_counted(row)) return T(0);
    return math::log(mass(row)) - (logits(row, batch.labels[row]) - peak(row));
  });

  team.for_each(batch.rows, [&](int row) {
    const T share = batch.is_counted(row) ? weight / mass(row) : T(0);
    for (int col = 0; col < gradient.row_stride; ++col) {
      gradient(row, col) = col < batch.cols ? share * gradient(row, col) : T(0);
    }
    if (batch.is_counted(row)) gradient(row, batch.labels[row]) -= weight;
  });
  return value;
}

// Writes the loss's gradient with respect to the outputs, and returns the loss if `needs_value`.
template <class Team, class T>
METAOPT_OUTLINED METAOPT_DEVICE T differentiate(const Team& team, const Loss& loss,
                                                const Prediction<T>& batch, bool needs_value) {
  using V = typename Team::template Pack<T>;
  const T weight = term_weight(team, loss, batch);
  const auto elementwise = [&](const auto& value, const auto& derivative) {
    const T *outputs = batch.outputs.data, *targets = batch.targets.data;
    team.map_packs(
        batch.rows * batch.outputs.row_stride,
        [=](V output, V target, V& gradient) { gradient = weight * derivative(output, target); },
        outputs, targets, batch.gradient.data);
    return !needs_value ? T(0) : weight * team.sum(batch.rows, [&](int row) {
      T total = 0;
      for (int col = 0; col < batch.cols; ++col) {
        total += value(batch.outputs(row, col), batch.targets(row, col));
      }
      return total;
    });
  };
  switch (loss.kind) {
    case LossKind::kSquaredError:
      return elementwise([](T z, T y) { return (z - y) * (z - y); },
                         [](V z, V y) { return T(2) * (z - y); });
    case LossKind::kBinaryWithLogits:
      return elementwise(
          [](T z, T y) {
            return math::at_least(z, T(0)) - z * y + math::log1p(math::exp(-math::abs(z)));
          },
          [](V z, V y) { return sigmoid<T>(z) - y; });
    case LossKind::kBinary:
      // The two floors are torch's.
      return elementwise(
          [](T p, T y) {
            return (y - 1) * math::at_least(math::log1p(-p), T(-100)) -
                   y * math::at_least(math::log(p), T(-100));
          },
          [](V p, V y) { return (p - y) / math::at_least(p * (T(1) - p), T(1e-12f)); });
    default:
      return cross_entropy(team, weight, batch, needs_value);
  }
}

// Writes the loss's Hessian times `tangent`, a change of the outputs. It follows differentiate().
template <class Team, class T>
METAOPT_DEVICE void multiply_by_hessian(const Team& team, const Loss& loss,
                                        const Prediction<T>& batch, Matrix<T> tangent,
                                        Matrix<T> product) {
  using V = typename Team::template Pack<T>;
  const T weight = term_weight(team, loss, batch);
  const auto elementwise = [&](const auto& curvature) {
    const T *outputs = batch.outputs.data, *targets = batch.targets.data, *changes = tangent.data;
    team.map_packs(
        batch.rows * tangent.row_stride,
        [=](V z, V y, V change, V& result) { result = weight * curvature(z, y) * change; }, outputs,
        targets, changes, product.data);
  };
  switch (loss.kind) {
    case LossKind::kSquaredError:
      return elementwise([](V, V) { return T(2); });
    case LossKind::kBinaryWithLogits:
      return elementwise([](V z, V) { return sigmoid<T>(z) * sigmoid<T>(-z); });
    case LossKind::kBinary:
      return elementwise([](V p, V y) {
        const V spread = (p + T(1e-12)) * (T(1) - p + T(1e-12));  // as torch has it
        return (p * (p - T(2) * y) + y) / (spread * spread);
      });
    default:
      return team.for_each(batch.rows, [&](int row) {
        const auto weighted_probability = [&](int col) {
          return batch.gradient(row, col) + (col == batch.labels[row] ? weight : T(0));
        };
        T mean = 0;
        for (int col = 0; col < batch.cols; ++col) {
          mean += weighted_probability(col) * tangent(row, col);
        }
        if (weight != 0) mean /= weight;
        for (int col = 0; col < product.row_stride; ++col) {
          product(row, col) =
              col < batch.cols ? weighted_probability(col) * (tangent(row, col) - mean) : T(0);
        }
      });
  }
}

}  // namespace metaopt
