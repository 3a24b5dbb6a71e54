// For the files that are compiled once for each instruction set, which METAOPT_INSTRUCTION_SET
// names. Kernels are included after this, so that they see the SIMD overloads.
#pragma once

#include "cpu/team.h"

namespace metaopt::cpu {

template <InstructionSet kSet, class Kernel>
[[gnu::flatten]] void run_teams(const Kernel& kernel, int64_t begin, int64_t end, void* workspace) {
  const Kernel local = kernel;  // the compiler then knows that no store changes it
  for (int64_t index = begin; index < end; ++index) local(Team{}, index, workspace);
}

#define METAOPT_INSTANTIATE(Kernel)                                                        \
  template void run_teams<InstructionSet::METAOPT_INSTRUCTION_SET>(const Kernel&, int64_t, \
                                                                   int64_t, void*);

}  // namespace metaopt::cpu
