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
};

template <class Team, class T>
METAOPT_DEVICE T cross_entropy(const Team& team, const Loss& loss, const Prediction<T>& batch,
                               bool needs_value) {
  using V = typename Team::template Pack<T>;
  const Matrix<T> logits = batch.outputs, gradient = batch.gradient;
  const auto peak = [&](int row) {
    T largest = logits(row, 0);
    for (int col = 1; col < batch.cols; ++col) largest = math::at_least(largest, logits(row, col));
    return largest;
  };
  const auto mass = [&](int row) {
    T total = 0;
    for (int col = 0; col < batch.cols; ++col) total += gradient(row, col);
    return total;
  };
  const auto is_counted = [&](int row) { return batch.labels[row] != kIgnoredLabel; };

  // Whole padded rows are written, so that the padding cannot grow from step to step.
  team.for_each(batch.rows, [&](int row) {
    const T shift = peak(row);
    for (int col = 0; col < logits.row_stride; ++col) gradient(row, col) = logits(row, col) - shift;
  });
  team.map_packs(
      batch.rows * gradient.row_stride, [](V& z) { z = math::exp(z > T(0) ? V{} : z); },
      gradient.data);

  T weight = static_cast<T>(loss.scale);
  if (loss.is_mean) weight /= team.sum(batch.rows, [&](int row) { return T(is_counted(row)); });
  const T value = !needs_value ? T(0) : weight * team.sum(batch.rows, [&](int row) {
    if (!is_counted(row)) return T(0);
    return math::log(mass(row)) - (logits(row, batch.labels[row]) - peak(row));
  });

  team.for_each(batch.rows, [&](int row) {
    const T share = is_counted(row) ? weight / mass(row) : T(0);
    for (int col = 0; col < gradient.row_stride; ++col) {
      gradient(row, col) = col < batch.cols ? share * gradient(row, col) : T(0);
    }
    if (is_counted(row)) gradient(row, batch.labels[row]) -= weight;
  });
  return value;
}

// Writes the loss's gradient with respect to the outputs, and returns the loss if `needs_value`.
template <class Team, class T>
METAOPT_DEVICE T differentiate(const Team& team, const Loss& loss, const Prediction<T>& batch,
                               bool needs_value) {
  using V = typename Team::template Pack<T>;
  const T weight = static_cast<T>(loss.scale) / (loss.is_mean ? batch.rows * batch.cols : 1);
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
      return cross_entropy(team, loss, batch, needs_value);
  }
}

}  // namespace metaopt
