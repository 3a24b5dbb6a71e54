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
  int offset = 0;  // within each copy of the weights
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
  int first_adapting;  // the backward pass stops at this layer
  int copy_size;       // of one padded copy of the weights
  // Copies: the meta-weights, the summed gradients, the vector being pulled back, and the task's
  // weights, of which there is one copy for each step if the steps are to be differentiated.
  int start, total, direction, stepped;
  int input_pitch, inputs, targets, upstream, upstream_tangents, one;
  int picks, labels;  // ints, each in one element's room
  int64_t size;
};

// Fills in the layers' shapes and offsets, for passes of up to `batch_rows` rows. They are usable
// only if `size` is below 2^31.
template <class Device>
MlpLayout lay_out(std::vector<Layer>& layers, int batch_rows, int differentiated_steps,
                  int element_size) {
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
  const int tangent_rows = differentiated_steps ? batch_rows : 0;
  layout.first_adapting = depth;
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
  }
  const int64_t copy_size = layout.size;
  layout.copy_size = static_cast<int>(copy_size);
  layout.total = reserve(1, copy_size);
  layout.direction = reserve(differentiated_steps > 0, copy_size);
  layout.stepped = reserve(std::max(1, differentiated_steps), copy_size);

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
  layout.targets = reserve(batch_rows, layers.back().pitch);
  layout.upstream = reserve(batch_rows, widest);
  layout.upstream_tangents = reserve(tangent_rows, widest);
  layout.picks = reserve(1, batch_rows);
  layout.labels = reserve(1, batch_rows);
  layout.one = reserve(1, 1);
  return layout;
}

}  // namespace metaopt
