// A padded 3 x 3 convolution and its filters' gradient, on 4 x 4 tiles of outputs.
//
// A block of tiles becomes 36 *planes*, each a [tiles, channels] matrix, and each plane takes one
// matrix product. Blocks are small enough to stay in the second-level cache.
#pragma once

#include "core/images.h"
#include "core/winograd_transforms.h"

namespace metaopt::winograd {

// Matrices of one shape, one after the other.
struct Planes {
  int pitch;
  int64_t stride;

  // One more row keeps a tile's 36 values out of the same cache sets.
  template <class Device>
  static Planes of(int rows, int cols, int element_size) {
    const int pitch = Device::pitch(cols, element_size);
    return {pitch, int64_t{rows} * pitch + Device::pitch(1, element_size)};
  }
  METAOPT_INLINE int64_t size(int planes = kPlanes) const { return planes * stride; }
  template <class T>
  METAOPT_INLINE Matrix<T> matrix(T* data, int plane) const {
    return {data + plane * stride, pitch};
  }
};

// Team (tile share, output share) takes a run of the tiles and a run of the output channels. So the
// teams share no planes, and those of a wide layer's filters still fit in a cache.
struct Tiling {
  ImageShape x, y;
  int block;  // the most tiles in the planes
  int tile_shares;
  int share_outputs;  // the most channels in an output share
  Planes inputs, outputs, filters;

  template <class Device>
  static Tiling of(ImageShape x, int outputs, int block, int tile_shares, int share_outputs,
                   int element_size) {
    return {x,
            {x.count, x.height, x.width, outputs},
            block,
            tile_shares,
            share_outputs,
            Planes::of<Device>(block, x.channels, element_size),
            Planes::of<Device>(block, share_outputs, element_size),
            Planes::of<Device>(x.channels, share_outputs, element_size)};
  }
  METAOPT_INLINE int64_t teams() const {
    return int64_t{tile_shares} * ceil_div(y.channels, share_outputs);
  }
  METAOPT_INLINE int64_t workspace_size() const {
    return inputs.size() + outputs.size() + filters.size() + kTaps * filters.pitch;
  }
  METAOPT_INLINE int across() const { return ceil_div(x.width, kOutputs); }
  METAOPT_INLINE int down() const { return ceil_div(x.height, kOutputs); }
  METAOPT_INLINE int tiles() const { return x.count * down() * across(); }
};

// One team's part of a tiling.
template <class T>
struct Part {
  int tile_share, first_output, outputs;
  Share tiles;
  T *input_planes, *output_planes, *filter_planes;
  Matrix<T> taps;  // one input's filters, as [kTaps, outputs]

  METAOPT_INLINE Part(const Tiling& tiling, int64_t index, void* workspace)
      : tile_share(static_cast<int>(index % tiling.tile_shares)),
        first_output(static_cast<int>(index / tiling.tile_shares) * tiling.share_outputs),
        outputs(smaller(tiling.share_outputs, tiling.y.channels - first_output)),
        tiles(tile_share, tiling.tile_shares, tiling.tiles()),
        input_planes(static_cast<T*>(workspace)),
        output_planes(input_planes + tiling.inputs.size()),
        filter_planes(output_planes + tiling.outputs.size()),
        taps{filter_planes + tiling.filters.size(), tiling.filters.pitch} {}

  // f(first tile, tiles) for blocks of nearly equal size.
  template <class F>
  METAOPT_INLINE void for_each_block(int most, const F& f) const {
    const int count = tiles.end - tiles.begin, blocks = ceil_div(count, most);
    for (int i = 0; i < blocks; ++i) {
      const Share block(i, blocks, count);
      f(tiles.begin + block.begin, block.end - block.begin);
    }
  }
};

// A square of pixels, part of which may lie outside its image.
struct Window {
  int64_t origin, row_stride;
  int col_stride, top, left, height, width;

  METAOPT_INLINE Window(const Tiling& tiling, const ImageShape& shape, int tile, int margin)
      : row_stride(int64_t{shape.width} * shape.channels),
        col_stride(shape.channels),
        top(tile / tiling.across() % tiling.down() * kOutputs - margin),
        left(tile % tiling.across() * kOutputs - margin),
        height(shape.height),
        width(shape.width) {
    origin = shape.at(tile / (tiling.across() * tiling.down()), top, left);
  }
  METAOPT_INLINE bool has(int i, int j) const {
    return unsigned(top + i) < unsigned(height) && unsigned(left + j) < unsigned(width);
  }
  METAOPT_INLINE int64_t at(int i, int j) const { return origin + i * row_stride + j * col_stride; }
};

template <class Team, class T>
METAOPT_OUTLINED void transform_inputs(const Team& team, const Tiling tiling, const T* x, int first,
                                       int tiles, T* planes) {
  using V = typename Team::template Pack<T>;
  const Planes layout = tiling.inputs;
  team.for_each(tiles, [&](int tile) {
    const Window window(tiling, tiling.x, first + tile, 1);
    team.template for_each_pack<T>(1, tiling.x.channels, [&](int, auto columns) {
      T* destination = planes + tile * layout.pitch;
      transform_square<kPoints, kPoints, V>(
          Transforms<T>::template in<V>,
          [&](int i, int j) { return window.has(i, j) ? columns.load(x + window.at(i, j)) : V{}; },
          [&](int, int, V value) {
            columns.padded().store(destination, value);
            destination += layout.stride;
          });
    });
  });
}

template <class T>
struct Convolve {
  Tiling tiling;
  const T* x;
  Filters<const T> filters;
  const T* bias;  // or null
  T* y;

  template <class Team>
  void operator()(const Team& team, int64_t index, void* workspace) const {
    const Part<T> part(tiling, index, workspace);
    transform_filters(team, *this, part);
    part.for_each_block(tiling.block, [&](int first, int tiles) {
      transform_inputs(team, tiling, x, first, tiles, part.input_planes);
      for (int plane = 0; plane < kPlanes; ++plane) {
        team.matmul(Product<T>{tiles, part.outputs, tiling.x.channels,
                               tiling.inputs.matrix(part.input_planes, plane),
                               tiling.filters.matrix(part.filter_planes, plane),
                               tiling.outputs.matrix(part.output_planes, plane)});
      }
      write_outputs(team, *this, part, first, tiles);
    });
  }

 private:
  // These take copies, which the compiler knows that no store changes.
  template <class Team>
  METAOPT_OUTLINED static void transform_filters(const Team& team, const Convolve self,
                                                 const Part<T> part) {
    using V = typename Team::template Pack<T>;
    const Planes layout = self.tiling.filters;
    team.for_each(kTaps * layout.pitch, [&](int i) { part.taps.data[i] = 0; });
    for (int input = 0; input < self.tiling.x.channels; ++input) {
      for (int tap = 0; tap < kTaps; ++tap) {
        const T* source = &self.filters(part.first_output, input, tap);
        T* destination = &part.taps(tap, 0);
        team.for_each(part.outputs,
                      [&](int i) { destination[i] = source[i * self.filters.output_stride]; });
      }
      team.template for_each_pack<T>(1, part.outputs, [&](int, auto columns) {
        T* destination = part.filter_planes + input * layout.pitch;
        transform_square<3, kPoints, V>(
            Transforms<T>::template filter<V>,
            [&](int i, int j) { return columns.padded().load(&part.taps(3 * i + j, 0)); },
            [&](int, int, V value) {
              columns.padded().store(destination, value);
              destination += layout.stride;
            });
      });
    }
  }

  template <class Team>
  METAOPT_OUTLINED static void write_outputs(const Team& team, const Convolve self,
                                             const Part<T> part, int first, int tiles) {
    using V = typename Team::template Pack<T>;
    const Planes layout = self.tiling.outputs;
    team.for_each(tiles, [&](int tile) {
      const Window window(self.tiling, self.tiling.y, first + tile, 0);
      const T* products = part.output_planes + tile * layout.pitch;
      team.template for_each_pack<T>(1, part.outputs, [&](int, auto columns) {
        const V shift = self.bias ? columns.load(self.bias + part.first_output) : V{};
        transform_square<kPoints, kOutputs, V>(
            Transforms<T>::template out<V>,
            [&](int i, int j) {
              return columns.padded().load(products + (kPoints * i + j) * layout.stride);
            },
            [&](int i, int j, V value) {
              if (window.has(i, j))
                columns.store(self.y + part.first_output + window.at(i, j), value + shift);
            });
      });
    });
  }
};

// Each share of the tiles is summed into a slot of its own.
template <class T>
struct FilterGradient {
  Tiling tiling;
  const T *x, *upstream;
  T* filters;  // [tile shares, outputs, inputs, 3, 3]
  T* bias;     // [tile shares, outputs]

  template <class Team>
  void operator()(const Team& team, int64_t index, void* workspace) const {
    const Part<T> part(tiling, index, workspace);
    const int64_t slot = int64_t{part.tile_share} * tiling.y.channels + part.first_output;
    // The taps are not yet in use, so their first row sums the bias's gradient.
    team.for_each(part.outputs, [&](int output) { part.taps(0, output) = 0; });
    part.for_each_block(tiling.block, [&](int first, int tiles) {
      transform_inputs(team, tiling, x, first, tiles, part.input_planes);
      transform_upstream(team, *this, part, first, tiles);
      for (int plane = 0; plane < kPlanes; ++plane) {
        const Matrix<T> sum = tiling.filters.matrix(part.filter_planes, plane);
        team.matmul(Product<T>{tiling.x.channels, part.outputs, tiles,
                               tiling.inputs.matrix(part.input_planes, plane).transposed(),
                               tiling.outputs.matrix(part.output_planes, plane), sum,
                               first == part.tiles.begin ? Matrix<T>{} : sum});
      }
    });
    team.for_each(part.outputs, [&](int output) { bias[slot + output] = part.taps(0, output); });
    write_filters(team, tiling, part, filters + slot * tiling.x.channels * kTaps);
  }

 private:
  template <class Team>
  METAOPT_OUTLINED static void transform_upstream(const Team& team, const FilterGradient self,
                                                  const Part<T> part, int first, int tiles) {
    using V = typename Team::template Pack<T>;
    const Planes layout = self.tiling.outputs;
    for (int tile = 0; tile < tiles; ++tile) {
      const Window window(self.tiling, self.tiling.y, first + tile, 0);
      team.template for_each_pack<T>(1, part.outputs, [&](int, auto columns) {
        V total{};
        T* destination = part.output_planes + tile * layout.pitch;
        transform_square<kOutputs, kPoints, V>(
            Transforms<T>::template out_adjoint<V>,
            [&](int i, int j) {
              if (!window.has(i, j)) return V{};
              const V value = columns.load(self.upstream + part.first_output + window.at(i, j));
              total += value;
              return value;
            },
            [&](int, int, V value) {
              columns.padded().store(destination, value);
              destination += layout.stride;
            });
        columns.store(part.taps.data, columns.load(part.taps.data) + total);
      });
    }
  }

  template <class Team>
  METAOPT_OUTLINED static void write_filters(const Team& team, const Tiling tiling,
                                             const Part<T> part, T* slot) {
    using V = typename Team::template Pack<T>;
    const int64_t filter_size = int64_t{tiling.x.channels} * kTaps;
    for (int input = 0; input < tiling.x.channels; ++input) {
      const T* sums = part.filter_planes + input * tiling.filters.pitch;
      team.template for_each_pack<T>(1, part.outputs, [&](int, auto columns) {
        transform_square<kPoints, 3, V>(
            Transforms<T>::template filter_adjoint<V>,
            [&](int i, int j) {
              return columns.padded().load(sums + (kPoints * i + j) * tiling.filters.stride);
            },
            [&](int i, int j, V value) {
              columns.padded().store(&part.taps(3 * i + j, 0), value);
            });
      });
      team.for_each(part.outputs, kTaps, [&](int output, int tap) {
        slot[output * filter_size + input * kTaps + tap] = part.taps(tap, output);
      });
    }
  }
};

}  // namespace metaopt::winograd
