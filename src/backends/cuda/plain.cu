#include "backends/cuda/kernel.cuh"
#include "backends/cuda/plain_cores.cuh"

namespace regard::cuda {

struct PlainTile {
  using Cores = PlainCores;
};

Kernel plain_kernel() { return make_kernel<PlainTile>(); }

}  // namespace regard::cuda
