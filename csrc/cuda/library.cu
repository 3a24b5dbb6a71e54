#include "cuda/device.cuh"
#include "ops/register.h"

STABLE_TORCH_LIBRARY_IMPL(metaopt, CUDA, library) {
  metaopt::ops::implement_operators<metaopt::cuda::Device>(library);
}
