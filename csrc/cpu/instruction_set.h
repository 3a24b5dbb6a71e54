// The instruction sets that kernels are compiled for, and the choice among them.
#pragma once

#include <atomic>
#include <cstdint>

namespace metaopt::cpu {

// Mirrored by metaopt.ops.library.InstructionSet.
enum class InstructionSet : int32_t { kBaseline, kAvx2, kAvx512 };

inline InstructionSet best_instruction_set() {
#if defined(METAOPT_X86)
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) {
    return InstructionSet::kBaseline;
  }
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                          __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  return has_avx512 ? InstructionSet::kAvx512 : InstructionSet::kAvx2;
#else
  return InstructionSet::kBaseline;
#endif
}

inline std::atomic<InstructionSet>& active_instruction_set() {
  static std::atomic<InstructionSet> active{best_instruction_set()};
  return active;
}

// Runs teams [begin, end) one after another. kernels.cpp instantiates it for each instruction set.
template <InstructionSet kSet, class Kernel>
void run_teams(const Kernel& kernel, int64_t begin, int64_t end, void* workspace);

}  // namespace metaopt::cpu
