// Runs kernels on torch's current CUDA stream, without ever waiting for it. See core/team.h.
#pragma once

#include <cuda_runtime.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/ops.h>

#include <cstring>
#include <vector>

#include "cuda/team.cuh"
#include "ops/allocate.h"

namespace metaopt::cuda {

inline constexpr int kBlockSize = 256;

template <class Kernel>
__global__ void __launch_bounds__(kBlockSize)
    run_block(const __grid_constant__ Kernel kernel, int64_t teams, char* spilled, int64_t stride) {
  extern __shared__ __align__(16) char shared[];
  run_teams(kernel, teams, shared, spilled, stride);
}

// Part of a table, carried in a launch's arguments. Unlike a copy from host memory, that needs no
// buffer to outlive the call and can be captured in a graph.
struct Parcel {
  static constexpr int kWords = 496;

  uint64_t words[kWords];
  int size;
  uint64_t* destination;

  __device__ void operator()(const Team& team, int64_t, void*) const {
    team.for_each(size, [&](int i) { destination[i] = words[i]; });
  }
};

class Device {
 public:
  explicit Device(const torch::stable::Tensor& resident)
      : resident_(resident), index_(resident.get_device_index()), guard_(index_) {
    STD_TORCH_CHECK(resident.is_cuda(), "the operands are on different devices");
    void* stream = nullptr;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(index_, &stream));
    stream_ = static_cast<cudaStream_t>(stream);
  }

  static int pitch(int cols, int) { return Team::pitch(cols); }

  int64_t concurrency() const { return 4 * attribute(cudaDevAttrMultiProcessorCount); }

  template <class T>
  const T* upload(const std::vector<T>& table) {
    static_assert(std::is_trivially_copyable_v<T> && sizeof(T) % sizeof(uint64_t) == 0);
    const int64_t words = table.size() * sizeof(T) / sizeof(uint64_t);
    auto* destination = reinterpret_cast<uint64_t*>(allocate(words * sizeof(uint64_t)));
    const char* source = reinterpret_cast<const char*>(table.data());
    for (int64_t first = 0; first < words; first += Parcel::kWords) {
      Parcel parcel{};
      parcel.size = static_cast<int>(smaller<int64_t>(Parcel::kWords, words - first));
      parcel.destination = destination + first;
      std::memcpy(parcel.words, source + first * sizeof(uint64_t), parcel.size * sizeof(uint64_t));
      launch(parcel, 1, 0);
    }
    return reinterpret_cast<const T*>(destination);
  }

  template <class Kernel>
  void launch(const Kernel& kernel, int64_t teams, int64_t workspace_bytes) {
    if (teams == 0) return;
    int64_t blocks = smaller<int64_t>(teams, INT32_MAX);
    int64_t shared_bytes = workspace_bytes;
    const int64_t stride = round_up<int64_t>(workspace_bytes, 256);
    char* spilled = nullptr;
    if (workspace_bytes > kDefaultSharedBytes) {
      const int most = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - kStaticSharedBytes;
      if (workspace_bytes <= most) {
        check(cudaFuncSetAttribute(run_block<Kernel>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                   most));
      } else {
        blocks = smaller<int64_t>(teams, attribute(cudaDevAttrMultiProcessorCount));
        spilled = allocate(blocks * stride);
        shared_bytes = 0;
      }
    }
    run_block<<<blocks, kBlockSize, shared_bytes, stream_>>>(kernel, teams, spilled, stride);
    check(cudaGetLastError());
  }

 private:
  static constexpr int kStaticSharedBytes = 1024;  // room for Team::sum
  static constexpr int kDefaultSharedBytes = 48 * 1024 - kStaticSharedBytes;

  static void check(cudaError_t status) {
    STD_TORCH_CHECK(status == cudaSuccess, "CUDA error: ", cudaGetErrorString(status));
  }

  int attribute(cudaDeviceAttr which) const {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, index_));
    return value;
  }

  // Freed with this object: torch's allocator reuses memory in stream order.
  char* allocate(int64_t bytes) {
    storage_.push_back(ops::allocate(resident_, {bytes}, torch::headeronly::ScalarType::Byte));
    return static_cast<char*>(storage_.back().mutable_data_ptr());
  }

  const torch::stable::Tensor& resident_;
  int32_t index_;
  torch::stable::accelerator::DeviceGuard guard_;
  cudaStream_t stream_;
  std::vector<torch::stable::Tensor> storage_;
};

}  // namespace metaopt::cuda
