#include "backends/cuda/float_cores.cuh"
#include "backends/cuda/kernel.cuh"

namespace regard::cuda {

MaskedKernel float_kernel() { return make_kernel<FloatCores>(); }

}  // namespace regard::cuda
