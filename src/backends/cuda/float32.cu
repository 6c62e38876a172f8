#include "backends/cuda/float_cores.cuh"
#include "backends/cuda/kernel.cuh"

namespace regard::cuda {

struct ListedFloats {
  using Cores = FloatCores;
};

Kernel float_kernel() { return make_kernel<ListedFloats>(); }

}  // namespace regard::cuda
