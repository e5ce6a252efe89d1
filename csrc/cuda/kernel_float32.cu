#include "cuda/kernel.cuh"

namespace bn::cuda {
template Kernel select_kernel<float>(const Problem&, const Plan&);
}
