#include "cpu/run_teams.h"
// The kernels come second.
#include "core/image_kernels.h"

namespace metaopt::cpu {
METAOPT_FOR_EACH_IMAGE_KERNEL(METAOPT_INSTANTIATE)
}
