#include "cuda/kernel.cuh"

namespace bn::cuda {
template Kernel select_kernel<Float16>(const Problem&, const Plan&);
}
