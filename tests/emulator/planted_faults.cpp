// Faulty kernels, which show that the sanitizers can see through the emulator.
#include "emulator.h"

struct MissingBarrier {
  void operator()(const metaopt::cuda::Team&, int64_t, void* workspace) const {
    volatile int* shared = static_cast<int*>(workspace);
    shared[threadIdx.x] = 1;
    static_cast<void>(shared[(threadIdx.x + 1) % blockDim.x]);
  }
};

struct OffByOne {
  void operator()(const metaopt::cuda::Team& team, int64_t, void* workspace) const {
    team.for_each(blockDim.x + 1, [&](int i) { static_cast<int*>(workspace)[i] = i; });
  }
};

int main() {
  emulator::Device device;
  device.launch(MissingBarrier{}, 1, blockDim.x * sizeof(int));
  device.launch(OffByOne{}, 1, blockDim.x * sizeof(int));
}
