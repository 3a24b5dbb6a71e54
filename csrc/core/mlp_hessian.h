// An MLP's Hessian-vector product: the forward-mode derivative of its backward pass.
#pragma once

#include "core/loss.h"
#include "core/mlp.h"

namespace metaopt {

// How the weights in layout.direction change each layer's outputs. Each bend is left multiplied by
// the change of its activation's input.
template <class Team, class T>
METAOPT_DEVICE void push_tangents(const Mlp<Team, T>& mlp, int rows, int copy) {
  using V = typename Team::template Pack<T>;
  const int direction = mlp.layout.direction;
  for (int i = mlp.layout.first_adapting; i < mlp.depth; ++i) {
    const Layer& layer = mlp.layers[i];
    const Matrix<T> tangent = mlp.matrix(layer.tangents, layer.pitch);
    Matrix<T> base = layer.bias.adapts ? mlp.bias(layer, direction) : Matrix<T>{};
    const auto add = [&](Matrix<T> inputs, int weights) {
      mlp.team.matmul(Product<T>{rows, layer.outputs, layer.inputs, inputs,
                                 mlp.weight(layer, weights), tangent, base});
      base = tangent;
    };
    if (layer.weight.adapts) add(mlp.inputs(i), direction);
    if (i > mlp.layout.first_adapting) {
      add(mlp.matrix(mlp.layers[i - 1].tangents, mlp.layers[i - 1].pitch), copy);
    } else if (!layer.weight.adapts) {
      mlp.team.matmul(Product<T>{rows, layer.outputs, 1, mlp.ones(), base, tangent});
    }
    if (layer.activation == Activation::kIdentity) continue;
    const auto chain = [](V& change, V slope, V& bend) {
      bend *= change;
      change *= slope;
    };
    mlp.team.map_packs(rows * layer.pitch, chain, tangent.data,
                       static_cast<const T*>(mlp.workspace + layer.slopes),
                       mlp.workspace + layer.bends);
  }
}

// Treats the Hessian at `copy` times layout.direction as the gradient of `descent`. The loss's own
// gradient is added to the copy `gradient`, if one is given.
template <class Team, class T>
METAOPT_OUTLINED METAOPT_DEVICE void descend_hessian_product(
    const Mlp<Team, T>& mlp, const Loss& loss, const Prediction<T>& batch, int copy,
    Descent descent, bool has_features = false, int gradient = kNoCopy) {
  using V = typename Team::template Pack<T>;
  const int rows = batch.rows, first = mlp.layout.first_adapting, last = mlp.depth - 1;
  const auto tangents = [&](int i) {
    return mlp.matrix(mlp.layers[i].tangents, mlp.layers[i].pitch);
  };
  const auto upstream_change = [&](int i) {
    const Layer& layer = mlp.layers[i];
    const bool is_delta = layer.activation == Activation::kIdentity;
    return mlp.matrix(is_delta ? layer.bends : mlp.layout.upstream_tangents, layer.pitch);
  };

  mlp.template forward<true>(rows, copy, has_features);
  differentiate(mlp.team, loss, batch, false);
  push_tangents(mlp, rows, copy);
  multiply_by_hessian(mlp.team, loss, batch, tangents(last), upstream_change(last));

  for (int i = last; i >= first; --i) {
    const Layer& layer = mlp.layers[i];
    const Matrix<T> delta = mlp.matrix(layer.slopes, layer.pitch);
    const Matrix<T> change = mlp.matrix(layer.bends, layer.pitch);
    if (layer.activation != Activation::kIdentity) {
      const auto chain = [](V& slope, V& bend, V above, V above_change) {
        bend = bend * above + slope * above_change;
        slope *= above;
      };
      mlp.team.map_packs(rows * layer.pitch, chain, delta.data, change.data,
                         static_cast<const T*>(mlp.upstream(i).data),
                         static_cast<const T*>(upstream_change(i).data));
    }
    const Matrix<T> below = i > first ? upstream_change(i - 1) : mlp.feature_gradient(descent);
    if (below.data) {
      mlp.propagate(rows, layer, change, copy, below, i > first ? Matrix<T>{} : below);
      if (layer.weight.adapts) {
        mlp.propagate(rows, layer, delta, mlp.layout.direction, below, below);
      }
    }
    if (i > first) {
      mlp.propagate(rows, layer, delta, copy, mlp.upstream(i - 1));
      mlp.descend_weight(rows, layer, tangents(i - 1), delta, descent);
    }
    if (gradient != kNoCopy) {
      mlp.descend_weight(rows, layer, mlp.inputs(i), delta, {kNoCopy, kNoCopy, gradient});
      mlp.descend_bias(rows, layer, delta, {kNoCopy, kNoCopy, gradient});
    }
    mlp.descend_weight(rows, layer, mlp.inputs(i), change, descent);
    mlp.descend_bias(rows, layer, change, descent);
  }
}

}  // namespace metaopt
