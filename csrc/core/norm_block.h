// Batch norm, a leaky ReLU and max pooling in one: what the block's passes share.
//
// Norm and activation are monotonic in each channel, so the pooling can come first. Each pass is
// then a reduction to a few sums for each channel, and one sweep that applies them. Both go by
// *bands*: the rows of one image that make one pooled row.
#pragma once

#include "core/images.h"
#include "core/math.h"

namespace metaopt {

// Where a window's values are, and its pooled value.
template <int kSize>
struct Cell {
  static constexpr int kValues = kSize;
  int64_t dense[kSize], pooled;
};

template <class T>
struct NormBlock {
  ImageShape shape;
  int window;  // 1 or 2
  T slope;     // of the activation below zero
  T coupling;  // 1 / the values in a channel or, with fixed statistics, 0
  const T *z, *weight, *bias;
  T* picked;       // z at each maximum
  T *mean, *rstd;  // the forward pass writes these three

  METAOPT_INLINE int bands() const { return shape.count * ceil_div(shape.height, window); }
  METAOPT_INLINE ImageShape pooled_shape() const {
    return {shape.count, shape.height / window, shape.width / window, shape.channels};
  }

  // cell(Cell) for each window, and edge(offset) for each value that an odd size leaves over.
  template <class OnCell, class OnEdge>
  METAOPT_DEVICE void for_each_cell(int band, const OnCell& cell, const OnEdge& edge) const {
    const int per_image = ceil_div(shape.height, window), image = band / per_image,
              y = band % per_image;
    const int64_t step = shape.channels, down = step * shape.width;
    int64_t at = shape.at(image, y * window, 0), pooled = pooled_shape().at(image, y, 0);
    if (window == 1) {
      for (int x = 0; x < shape.width; ++x, at += step) cell(Cell<1>{{at}, at});
    } else if (2 * y + 1 == shape.height) {
      for (int x = 0; x < shape.width; ++x, at += step) edge(at);
    } else {
      for (int x = 1; x < shape.width; x += 2, at += 2 * step, pooled += step) {
        cell(Cell<4>{{at, at + step, at + down, at + down + step}, pooled});
      }
      if (shape.width % 2) {
        edge(at);
        edge(at + down);
      }
    }
  }
};

// The index of the value whose product with `weight` is largest. As in torch, the first of equals
// wins, and so does a NaN.
template <class T, class V, int kSize>
METAOPT_DEVICE V argmax(const V (&values)[kSize], V weight) {
  const V sign = weight > T(0) ? V{} + T(1) : weight < T(0) ? V{} - T(1) : V{};
  V best{}, index{};
  for (int i = 0; i < kSize; ++i) {
    const V key = values[i] == values[i] ? sign * values[i] : V{} + T(INFINITY);
    index = i > 0 ? key > best ? V{} + T(i) : index : index;
    best = i > 0 ? key > best ? key : best : key;
  }
  return index;
}

template <class T, class V, int kSize>
METAOPT_DEVICE V select(const V (&values)[kSize], V index) {
  V chosen = values[0];
  for (int i = 1; i < kSize; ++i) chosen = index == T(i) ? values[i] : chosen;
  return chosen;
}

// A block's constants for a run of channels.
template <class T, class V>
struct Channels {
  V mean, rstd, weight, bias;
  T slope;

  template <class Columns>
  METAOPT_DEVICE Channels(const NormBlock<T>& block, Columns columns, const T* means,
                          const T* rstds)
      : mean(columns.load(means)),
        rstd(columns.load(rstds)),
        weight(columns.load(block.weight)),
        bias(columns.load(block.bias)),
        slope(block.slope) {}
  template <class Columns>
  METAOPT_DEVICE Channels(const NormBlock<T>& block, Columns columns)
      : Channels(block, columns, block.mean, block.rstd) {}

  METAOPT_DEVICE V standardise(V z) const { return (z - mean) * rstd; }
  // `value` times the activation's slope at a standardised value.
  METAOPT_DEVICE V gate(V standard, V value) const {
    return weight * standard + bias > T(0) ? value : slope * value;
  }
};

inline constexpr int kBlockSums = 3;

// Runs one phase of a pass, which has
//
//   reduce(columns, band, sums)          adds a band's share to the kBlockSums packs
//   conclude(channel, sums, is_writer)   may turn a channel's totals into what the sweep needs; one
//                                        team also writes the results for that channel
//   sweep(columns, band, totals)
template <class T, template <class> class Pass>
struct BlockKernel {
  static constexpr int kBandsAtOnce = 8;

  Pass<T> pass;
  int64_t teams;
  T* partial;  // [teams, kBlockSums, channels]
  bool is_sweep;

  int64_t workspace_size() const {
    return int64_t{kBandsAtOnce} * kBlockSums * pass.block.shape.channels;
  }

  template <class Team>
  METAOPT_DEVICE void operator()(const Team& team, int64_t index, void* workspace) const {
    const Matrix<T> scratch{static_cast<T*>(workspace), pass.block.shape.channels};
    const Share share(index, teams, pass.block.bands());
    is_sweep ? sweep(team, share, scratch, index == 0) : reduce(team, share, scratch, index);
  }

 private:
  template <class Team>
  METAOPT_DEVICE void reduce(const Team& team, Share share, Matrix<T> scratch,
                             int64_t index) const {
    using V = typename Team::template Pack<T>;
    const int channels = scratch.row_stride, size = kBlockSums * channels;
    team.for_each(kBandsAtOnce * size, [&](int i) { scratch.data[i] = 0; });
    for (int first = share.begin; first < share.end; first += kBandsAtOnce) {
      const int bands = smaller(kBandsAtOnce, share.end - first);
      team.template for_each_pack<T>(bands, channels, [&](int band, auto columns) {
        V sums[kBlockSums] = {};
        pass.reduce(columns, first + band, sums);
        for (int i = 0; i < kBlockSums; ++i) {
          T* total = &scratch(band * kBlockSums + i, 0);
          columns.store(total, columns.load(total) + sums[i]);
        }
      });
    }
    team.for_each(size, [&](int i) {
      T total = 0;
      for (int band = 0; band < kBandsAtOnce; ++band) total += scratch.data[band * size + i];
      partial[index * size + i] = total;
    });
  }

  template <class Team>
  METAOPT_DEVICE void sweep(const Team& team, Share share, Matrix<T> totals, bool is_writer) const {
    using V = typename Team::template Pack<T>;
    const int channels = totals.row_stride;
    team.for_each(channels, [&](int channel) {
      T sums[kBlockSums] = {};
      for (int64_t i = 0; i < teams * kBlockSums; i += kBlockSums) {
        for (int j = 0; j < kBlockSums; ++j) sums[j] += partial[(i + j) * channels + channel];
      }
      pass.conclude(channel, sums, is_writer);
      for (int j = 0; j < kBlockSums; ++j) totals(j, channel) = sums[j];
    });
    for (int first = share.begin; first < share.end; first += kBandsAtOnce) {
      const int bands = smaller(kBandsAtOnce, share.end - first);
      team.template for_each_pack<T>(bands, channels, [&](int band, auto columns) {
        pass.template sweep<V>(columns, first + band, totals);
      });
    }
  }
};

}  // namespace metaopt
