#include "cpu/run_teams.h"
// The kernels come second.
#include "core/kernels.h"

namespace metaopt::cpu {
METAOPT_FOR_EACH_KERNEL(METAOPT_INSTANTIATE)
}
