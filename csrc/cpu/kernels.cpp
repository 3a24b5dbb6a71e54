// Compiled once for each instruction set, which METAOPT_INSTRUCTION_SET names.
#include "cpu/team.h"
// The kernels come second, so that they see the SIMD overloads.
#include "core/kernels.h"

namespace metaopt::cpu {

template <InstructionSet kSet, class Kernel>
[[gnu::flatten]] void run_teams(const Kernel& kernel, int64_t begin, int64_t end, void* workspace) {
  const Kernel local = kernel;  // the compiler then knows that no store changes it
  for (int64_t index = begin; index < end; ++index) local(Team{}, index, workspace);
}

#define METAOPT_INSTANTIATE(Kernel)                                                        \
  template void run_teams<InstructionSet::METAOPT_INSTRUCTION_SET>(const Kernel&, int64_t, \
                                                                   int64_t, void*);
METAOPT_FOR_EACH_KERNEL(METAOPT_INSTANTIATE)

}  // namespace metaopt::cpu
