#include "cuda/kernel.cuh"

namespace bn::cuda {
template Kernel select_kernel<BFloat16>(const Problem&, const Plan&);
}
