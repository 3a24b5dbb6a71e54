// Runs kernels on torch's intra-op threads. See core/team.h.
#pragma once

#include <torch/csrc/stable/ops.h>

#include <vector>

#include "core/team.h"
#include "cpu/instruction_set.h"

namespace metaopt::cpu {

class Device {
 public:
  explicit Device(const torch::stable::Tensor& resident) : resident_(resident) {}

  // Whole cache lines, which suits every instruction set. A stride that is a multiple of 1 KiB
  // would put a matrix's rows in the same few cache sets.
  static int pitch(int cols, int element_size) {
    const int line = kCacheLine / element_size, padded = round_up(cols, line);
    return padded % (16 * line) == 0 ? padded + line : padded;
  }

  int64_t concurrency() const { return torch::stable::get_num_threads(); }

  template <class T>
  const T* upload(const std::vector<T>& table) const {
    return table.data();
  }

  template <class Kernel>
  void launch(const Kernel& kernel, int64_t teams, int64_t workspace_bytes) const {
    const int64_t workers = smaller(teams, concurrency());
    if (workers == 0) return;
    // Whole pages keep one core's prefetcher out of the lines that another is writing.
    const int64_t stride = round_up<int64_t>(workspace_bytes, 4096);
    std::optional<torch::stable::Tensor> storage;
    char* workspaces = nullptr;
    if (stride) {
      storage = torch::stable::new_empty(resident_, {workers * stride},
                                         torch::headeronly::ScalarType::Byte);
      workspaces = static_cast<char*>(storage->mutable_data_ptr());
    }
    const auto run = runner<Kernel>();
    torch::stable::parallel_for(0, workers, 1, [&](int64_t first, int64_t last) {
      run(kernel, first * teams / workers, last * teams / workers, workspaces + first * stride);
    });
  }

 private:
  static constexpr int kCacheLine = 64;

  template <class Kernel>
  static auto runner() {
#if defined(METAOPT_X86)
    const InstructionSet active = active_instruction_set();
    if (active == InstructionSet::kAvx512) return &run_teams<InstructionSet::kAvx512, Kernel>;
    if (active == InstructionSet::kAvx2) return &run_teams<InstructionSet::kAvx2, Kernel>;
#endif
    return &run_teams<InstructionSet::kBaseline, Kernel>;
  }

  const torch::stable::Tensor& resident_;
};

}  // namespace metaopt::cpu
