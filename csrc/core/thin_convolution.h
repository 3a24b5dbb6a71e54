// A padded 3 x 3 convolution of images with few channels, and its filters' gradient.
//
// Three rows of an image, interleaved pixel by pixel, hold every patch of the middle row as a run
// of consecutive values. So a row of outputs is one matrix product, and no patch is ever copied.
#pragma once

#include "core/images.h"

namespace metaopt {

template <class T>
struct ThinConvolution {
  const T* x;
  int64_t image_stride, channel_stride, row_stride, col_stride;
  int inputs;
  ImageShape y;
  int pitch;  // of the workspace's matrices, which have a column for each output
  // Whether a row of outputs needs no padding, and so can be used where it is.
  bool is_direct;
  int64_t teams;

  // The forward pass, if `outputs` is given.
  Filters<const T> filters;
  const T* bias;  // or null
  T* outputs;

  // Otherwise the gradient. Each team sums its rows' share into a slot of its own.
  const T* upstream;
  T* filter_gradients;  // [teams, outputs, inputs, 3, 3]
  T* bias_gradients;    // [teams, outputs]

  int64_t workspace_size() const {
    return int64_t{pitch} * (depth() + 1 + y.width) + int64_t{3} * inputs * (y.width + 2) + 1;
  }

  template <class Team>
  void operator()(const Team& team, int64_t index, void* workspace) const {
    // The bias, or its gradient, is the last row of `weights`.
    const Matrix<T> weights{static_cast<T*>(workspace), pitch},
        staged = weights.from(depth() + 1, 0);
    T *one = &staged(y.width, 0), *band = one + 1;
    team.for_each(static_cast<int>(workspace_size()), [&](int i) { weights.data[i] = 0; });
    team.once([&] { *one = 1; });
    if (outputs) {
      for_each_weight(team, [&](int row, int output, int input, int tap) {
        weights(row, output) = filters(output, input, tap);
      });
      if (bias)
        team.for_each(y.channels, [&](int output) { weights(depth(), output) = bias[output]; });
    }

    const Matrix<T> patches{band, 3 * inputs}, last = weights.from(depth(), 0);
    const Share share(index, teams, y.count * y.height);
    for (int line = share.begin; line < share.end; ++line) {
      interleave(team, line / y.height, line % y.height, band);
      T* data = (outputs ? outputs : const_cast<T*>(upstream)) + y.at(0, line, 0);
      const Matrix<T> row{data, y.channels}, used = is_direct ? row : staged;
      if (outputs) {
        team.matmul(
            Product<T>{y.width, y.channels, depth(), patches, weights, used, {last.data, 0}});
        if (!is_direct) copy(team, staged, row);
      } else {
        if (!is_direct) copy(team, row, staged);
        team.matmul(
            Product<T>{depth(), y.channels, y.width, patches.transposed(), used, weights, weights});
        team.matmul(Product<T>{1, y.channels, y.width, {one, 0, 0}, used, last, last});
      }
    }
    if (outputs) return;
    for_each_weight(team, [&](int row, int output, int input, int tap) {
      filter_gradients[((index * y.channels + output) * inputs + input) * kTaps + tap] =
          weights(row, output);
    });
    team.for_each(y.channels, [&](int output) {
      bias_gradients[index * y.channels + output] = last(0, output);
    });
  }

 private:
  METAOPT_INLINE int depth() const { return kTaps * inputs; }

  // A patch runs over columns, then rows, then channels.
  template <class Team, class F>
  void for_each_weight(const Team& team, const F& f) const {
    team.for_each(depth(), y.channels, [&](int row, int output) {
      const int pixel = row / inputs;
      f(row, output, row % inputs, pixel % 3 * 3 + pixel / 3);
    });
  }

  // The band's first and last pixels stay zero.
  template <class Team>
  void interleave(const Team& team, int image, int row, T* band) const {
    const int step = 3 * inputs;
    for (int place = 0; place < step; ++place) {
      const int source_row = row - 1 + place / inputs;
      T* to = band + step + place;
      if (source_row < 0 || source_row == y.height) {
        team.for_each(y.width, [&](int col) { to[col * step] = 0; });
        continue;
      }
      const T* from =
          x + image * image_stride + place % inputs * channel_stride + source_row * row_stride;
      team.for_each(y.width, [&](int col) { to[col * step] = from[col * col_stride]; });
    }
  }

  template <class Team>
  void copy(const Team& team, Matrix<T> from, Matrix<T> to) const {
    team.template for_each_pack<T>(y.width, y.channels, [&](int row, auto columns) {
      columns.store(&to(row, 0), columns.load(&from(row, 0)));
    });
  }
};

}  // namespace metaopt
