// The kernels of convolutional networks. They are a list of their own, so that they compile apart.
#pragma once

#include "core/norm_block_passes.h"
#include "core/thin_convolution.h"
#include "core/winograd.h"

#define METAOPT_IMAGE_KERNELS_OF(X, T) \
  X(BlockForwardKernel<T>)             \
  X(BlockBackwardKernel<T>)            \
  X(BlockDoubleBackwardKernel<T>)      \
  X(ThinConvolution<T>)                \
  X(winograd::Convolve<T>)             \
  X(winograd::FilterGradient<T>)

#define METAOPT_FOR_EACH_IMAGE_KERNEL(X) \
  METAOPT_IMAGE_KERNELS_OF(X, float) METAOPT_IMAGE_KERNELS_OF(X, double)
