// Batches of images in channels-last order, and the filters of a 3 x 3 convolution.
#pragma once

#include "core/team.h"

namespace metaopt {

// Contiguous, as [count, height, width, channels].
struct ImageShape {
  int count, height, width, channels;

  // Where a pixel's channels start.
  METAOPT_INLINE int64_t at(int image, int y, int x) const {
    return ((int64_t{image} * height + y) * width + x) * channels;
  }
};

inline constexpr int kTaps = 9;

// A strided [outputs, inputs, 3, 3]. Negative strides flip it.
template <class T>
struct Filters {
  T* data;
  int64_t output_stride, input_stride, row_stride, col_stride;

  METAOPT_INLINE T& operator()(int output, int input, int tap) const {
    return data[output * output_stride + input * input_stride + tap / 3 * row_stride +
                tap % 3 * col_stride];
  }
  // The filters that carry a gradient from the outputs back to the inputs.
  METAOPT_INLINE Filters adjoint() const {
    return {&(*this)(0, 0, kTaps - 1), input_stride, output_stride, -row_stride, -col_stride};
  }
};

// One of `parts` consecutive, nearly equal runs out of `total` items.
struct Share {
  int begin, end;

  METAOPT_INLINE Share(int64_t part, int64_t parts, int total)
      : begin(static_cast<int>(part * total / parts)),
        end(static_cast<int>((part + 1) * total / parts)) {}
};

}  // namespace metaopt
