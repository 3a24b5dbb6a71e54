// Where one task's copy of an MLP lives in a team's workspace.
#pragma once

#include <algorithm>
#include <vector>

#include "core/activation.h"

namespace metaopt {

// A weight matrix, or a bias as a matrix of one row.
struct Block {
  int rows = 0, cols = 0;  // as stored in the workspace; no rows if there is no bias
  bool adapts = false;
  double rate = 0;
  bool is_flipped = false;  // whether the caller's tensor is the transpose of what is stored
  int pitch = 0;
  int offset = 0;      // within each copy of the weights
  bool stays = false;  // whether it gets a meta-gradient although it does not adapt
  int row_modes = 0, row_pitch = 0, col_modes = 0;  // its matrices in core/mlp_modes.h
};

struct Layer {
  int inputs, outputs;
  Activation activation;
  double negative_slope;
  bool is_input_major;  // whether the caller's weight is [inputs, outputs], unlike nn.Linear's
  bool has_bias;
  Block weight = {}, bias = {};
  bool runs_along_inputs = false;  // whether the stored weight is [outputs, inputs]
  int pitch = 0;
  int values = 0;  // the offset of the activations
  int slopes = 0;  // of their derivatives, which the backward pass turns into deltas
  // Only for Hessian products: the activations' changes, and their second derivatives, which the
  // backward pass turns into the deltas' changes.
  int tangents = 0, bends = 0;
};

// Offsets and sizes count elements of the compute type.
struct MlpLayout {
  int first_adapting;  // the backward pass stops at this layer; those before it are the body
  int first_reached;   // the meta-gradient goes down to this layer, or to the inputs if it is -1
  int copy_size;       // of one padded copy of the weights
  // Copies: the meta-weights, the summed gradients, the vector being pulled back, and the task's
  // weights, of which there is one copy for each step if the steps are to be differentiated.
  int start, total, direction, stepped;
  // Copies for steps that go weight by weight: a factor for each weight with its summed gradients,
  // a gradient, a Hessian product, and the vector being pulled back before the rates apply.
  int factors, factor_total, gradient, product, vector;
  int target;              // a copy for the weights to match, or for a linear system's solution
  int modes, mode_totals;  // the matrices of core/mlp_modes.h, and their summed gradients
  // Gradients by the inputs of the first adapting layer, and by those of the first layer.
  int feature_pitch, feature_gradient, input_gradient;
  int input_pitch, inputs, targets, upstream, upstream_tangents, one;
  int picks, labels;  // ints, each in one element's room
  int64_t size;

  METAOPT_INLINE bool reaches_body() const { return first_reached < first_adapting; }
};

// What some goals need beyond plain SGD steps and their derivative.
struct Extras {
  bool has_factors = false;
  bool has_target = false;
  bool multiplies_by_hessian = false;  // even if no step is differentiated
  bool reaches_inputs = false;
  bool has_modes = false;
};

// Fills in the layers' shapes and offsets, for passes of up to `batch_rows` rows. They are usable
// only if `size` is below 2^31.
template <class Device>
MlpLayout lay_out(std::vector<Layer>& layers, int batch_rows, int differentiated_steps,
                  int element_size, Extras extras = {}) {
  const auto pitch = [&](int cols) { return Device::pitch(cols, element_size); };
  MlpLayout layout{};
  const auto reserve = [&](int64_t rows, int64_t row_size) {
    const int64_t offset = layout.size;
    layout.size += rows * row_size;
    return static_cast<int>(offset);
  };
  const auto place = [&](Block& block, int rows, int cols) {
    block.rows = rows;
    block.cols = cols;
    block.pitch = pitch(cols);
    block.offset = reserve(rows, block.pitch);
  };

  const int depth = static_cast<int>(layers.size());
  const bool has_hessian = differentiated_steps || extras.multiplies_by_hessian;
  const int tangent_rows = has_hessian ? batch_rows : 0;
  layout.first_adapting = depth;
  layout.first_reached = extras.reaches_inputs ? -1 : depth;
  for (int i = 0; i < depth; ++i) {
    Layer& layer = layers[i];
    // Rows of a few outputs would leave most of every SIMD register empty.
    layer.runs_along_inputs = layer.outputs < 8 && layer.inputs > 4 * layer.outputs;
    layer.weight.is_flipped = layer.runs_along_inputs == layer.is_input_major;
    layer.runs_along_inputs ? place(layer.weight, layer.outputs, layer.inputs)
                            : place(layer.weight, layer.inputs, layer.outputs);
    place(layer.bias, layer.has_bias, layer.outputs);
    if (layer.weight.adapts || layer.bias.adapts) {
      layout.first_adapting = std::min(layout.first_adapting, i);
    }
    if (layer.weight.stays || layer.bias.stays || layout.first_adapting == i) {
      layout.first_reached = std::min(layout.first_reached, i);
    }
  }
  const int64_t copy_size = layout.size;
  layout.copy_size = static_cast<int>(copy_size);
  layout.total = reserve(1, copy_size);
  layout.direction = reserve(has_hessian, copy_size);
  layout.stepped = reserve(std::max(1, differentiated_steps), copy_size);
  layout.factors = reserve(extras.has_factors, copy_size);
  layout.gradient = reserve(extras.has_factors, copy_size);
  for (int* copy : {&layout.factor_total, &layout.product, &layout.vector}) {
    *copy = reserve(extras.has_factors && has_hessian, copy_size);
  }
  layout.target = reserve(extras.has_target, copy_size);
  const int64_t modes = layout.size;
  for (Layer& layer : layers) {
    for (Block* block : {&layer.weight, &layer.bias}) {
      if (!extras.has_modes || !block->adapts) continue;
      block->row_pitch = pitch(block->rows);
      block->row_modes = static_cast<int>(reserve(block->rows, block->row_pitch) - modes);
      block->col_modes = static_cast<int>(reserve(block->cols, block->pitch) - modes);
    }
  }
  layout.modes = static_cast<int>(modes);
  layout.mode_totals = reserve(has_hessian, layout.size - modes);

  int widest = 0;
  for (Layer& layer : layers) {
    layer.pitch = pitch(layer.outputs);
    layer.values = reserve(batch_rows, layer.pitch);
    layer.slopes = reserve(batch_rows, layer.pitch);
    layer.tangents = reserve(tangent_rows, layer.pitch);
    layer.bends = reserve(tangent_rows, layer.pitch);
    widest = std::max(widest, layer.pitch);
  }
  layout.input_pitch = pitch(layers.front().inputs);
  layout.inputs = reserve(batch_rows, layout.input_pitch);
  if (layout.reaches_body() && layout.first_adapting < depth) {
    layout.feature_pitch = pitch(layers[layout.first_adapting].inputs);
    layout.input_gradient = layout.feature_gradient = reserve(batch_rows, layout.feature_pitch);
    if (extras.reaches_inputs && layout.first_adapting > 0) {
      layout.input_gradient = reserve(batch_rows, layout.input_pitch);
    }
  }
  layout.targets = reserve(batch_rows, layers.back().pitch);
  layout.upstream = reserve(batch_rows, widest);
  layout.upstream_tangents = reserve(tangent_rows, widest);
  layout.picks = reserve(1, batch_rows);
  layout.labels = reserve(1, batch_rows);
  layout.one = reserve(1, 1);
  return layout;
}

}  // namespace metaopt
