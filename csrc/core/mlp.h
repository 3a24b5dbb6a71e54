// One task's copy of an MLP in a team's workspace: its forward pass and its SGD step.
#pragma once

#include "core/dtype.h"
#include "core/mlp_layout.h"

namespace metaopt {

template <class Team, class T>
struct Mlp {
  using V = typename Team::template Pack<T>;

  const Team& team;
  const MlpLayout& layout;
  const Layer* layers;
  int depth;
  T* workspace;

  METAOPT_DEVICE Matrix<T> matrix(int offset, int pitch) const {
    return {workspace + offset, pitch};
  }
  METAOPT_DEVICE Matrix<T> inputs(int layer) const {
    return layer == 0 ? matrix(layout.inputs, layout.input_pitch) : outputs(layer - 1);
  }
  METAOPT_DEVICE Matrix<T> outputs(int layer) const {
    return matrix(layers[layer].values, layers[layer].pitch);
  }
  // Where the loss's gradient with respect to a layer's outputs goes.
  METAOPT_DEVICE Matrix<T> upstream(int layer) const {
    const Layer& self = layers[layer];
    const bool is_delta = self.activation == Activation::kIdentity;
    return matrix(is_delta ? self.slopes : layout.upstream, self.pitch);
  }

  // Clears the workspace and reads the meta-weights: a weight and a bias for each layer.
  METAOPT_DEVICE void load(const Source* tensors) const {
    team.for_each(static_cast<int>(layout.size), [&](int i) { workspace[i] = 0; });
    team.once([&] { workspace[layout.one] = 1; });
    for_each_block([&](const Block& block, int index) {
      const Matrix<T> stored = in_copy(layout.start, block);
      tensors[index].visit([&](const auto* values) {
        for_each_element(block, [&](int row, int col, int flat) {
          stored(row, col) = static_cast<T>(values[flat]);
        });
      });
    });
  }

  // Writes the summed gradients, times `scale`, to one slot of the caller's tensors, which are
  // listed as for load(). Then it starts a new sum.
  METAOPT_DEVICE void flush(T* const* tensors, int64_t slot, T scale) const {
    for_each_block([&](const Block& block, int index) {
      if (!block.adapts) return;
      const Matrix<T> total = in_copy(layout.total, block);
      T* gradient = tensors[index] + slot * block.rows * block.cols;
      for_each_element(
          block, [&](int row, int col, int flat) { gradient[flat] = scale * total(row, col); });
    });
    team.map_packs(layout.copy_size, [](V& total) { total = V{}; }, workspace + layout.total);
  }

  // A task's first step reads the meta-weights where they are, which saves copying them.
  METAOPT_DEVICE void forward(bool is_first) const {
    for (int i = 0; i < depth; ++i) {
      const Layer& layer = layers[i];
      Matrix<T> bias;
      if (layer.bias.rows) bias = {weights(layer.bias, is_first).data, 0};
      team.matmul(Product<T>{layout.batch_rows, layer.outputs, layer.inputs, inputs(i),
                             input_major_weight(layer, is_first), outputs(i), bias});
      activate(team, layer.activation, static_cast<T>(layer.negative_slope),
               layout.batch_rows * layer.pitch, workspace + layer.values, workspace + layer.slopes);
    }
  }

  // Propagates upstream(depth - 1) back and adds each gradient to the total. Unless `is_last`, it
  // also steps the weights, so no gradient is ever stored on its own.
  METAOPT_DEVICE void descend(bool is_first, bool is_last) const {
    const int rows = layout.batch_rows;
    const auto step = [&](const Block& block, Matrix<T> left, Matrix<T> right) {
      if (!block.adapts) return;
      const Matrix<T> stepped = is_last ? Matrix<T>{} : in_copy(layout.current, block);
      team.matmul(Product<T>{block.rows, block.cols, rows, left.transposed(), right, stepped,
                             weights(block, is_first), static_cast<T>(-block.rate),
                             in_copy(layout.total, block)});
    };
    for (int i = depth - 1; i >= layout.first_adapting; --i) {
      const Layer& layer = layers[i];
      const Matrix<T> delta = matrix(layer.slopes, layer.pitch);
      if (layer.activation != Activation::kIdentity) {
        team.map_packs(
            rows * layer.pitch, [](V& slope, V gradient) { slope *= gradient; }, delta.data,
            static_cast<const T*>(upstream(i).data));
      }
      if (i > layout.first_adapting) {
        team.matmul(Product<T>{rows, layer.inputs, layer.outputs, delta,
                               input_major_weight(layer, is_first).transposed(), upstream(i - 1)});
      }
      layer.runs_along_inputs ? step(layer.weight, delta, inputs(i))
                              : step(layer.weight, inputs(i), delta);
      step(layer.bias, Matrix<T>{workspace + layout.one, 0, 0}, delta);
    }
  }

 private:
  METAOPT_DEVICE Matrix<T> in_copy(int copy, const Block& block) const {
    return matrix(copy + block.offset, block.pitch);
  }
  METAOPT_DEVICE Matrix<T> weights(const Block& block, bool is_first) const {
    return in_copy(is_first || !block.adapts ? layout.start : layout.current, block);
  }
  METAOPT_DEVICE Matrix<T> input_major_weight(const Layer& layer, bool is_first) const {
    const Matrix<T> stored = weights(layer.weight, is_first);
    return layer.runs_along_inputs ? stored.transposed() : stored;
  }

  template <class F>
  METAOPT_DEVICE void for_each_block(const F& f) const {
    for (int i = 0; i < 2 * depth; ++i) {
      const Block& block = i % 2 ? layers[i / 2].bias : layers[i / 2].weight;
      if (block.rows) f(block, i);
    }
  }

  // f(row, col, flat), where `flat` is the element's index in the caller's tensor. A transposition
  // goes in bands of columns, so that both sides stay in cache.
  template <class F>
  METAOPT_DEVICE void for_each_element(const Block& block, const F& f) const {
    const int rows = block.rows, cols = block.cols;
    if (!block.is_flipped) {
      return team.for_each(rows, cols, [&](int row, int col) { f(row, col, row * cols + col); });
    }
    constexpr int kBand = 16;
    for (int first = 0; first < rows; first += kBand) {
      team.for_each(cols, smaller(kBand, rows - first),
                    [&](int col, int row) { f(first + row, col, col * rows + first + row); });
    }
  }
};

}  // namespace metaopt
