// Checks and lists the matrices of core/mlp_modes.h, which the caller gives in its tensors' order.
#pragma once

#include "ops/mlp_arguments.h"

namespace metaopt::ops {

// Appends one point's entries to `table`: entry(size) for each mode of each tensor that adapts.
template <class Entry, class F>
void list_modes(std::vector<Entry>& table, const std::vector<Layer>& layers, const F& entry) {
  for (const Layer& layer : layers) {
    Entry modes[4] = {};
    if (layer.weight.adapts) {
      const std::vector<int64_t> shape = weight_shape(layer);
      for (int mode : {0, 1}) modes[mode ^ layer.weight.is_flipped] = entry(shape[mode]);
    }
    if (layer.bias.adapts) modes[3] = entry(layer.outputs);
    table.insert(table.end(), modes, modes + 4);
  }
}

// The layers must have been laid out.
inline std::vector<Source> read_modes(const Tensors& factors, const std::vector<Layer>& layers,
                                      int64_t points, Sources& sources) {
  std::vector<Source> table;
  size_t next = 0;
  for (int64_t point = 0; point < points; ++point) {
    list_modes(table, layers, [&](int64_t size) {
      STD_TORCH_CHECK(
          next < factors.size() && factors[next].sizes().equals({size, size}),
          "factors must hold a square matrix for each mode that adapts, for each point");
      return sources.add(factors[next++], "factors");
    });
  }
  STD_TORCH_CHECK(next == factors.size(), "there are too many factors");
  return table;
}

}  // namespace metaopt::ops
