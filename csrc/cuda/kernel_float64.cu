#include "cuda/kernel.cuh"

namespace bn::cuda {
template Kernel select_kernel<double>(const Problem&, const Plan&);
}
