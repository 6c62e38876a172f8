#include "backends/hopper/kernel.cuh"

template regard::gpu::Kernel regard::hopper::listed_kernel<__nv_bfloat16>(std::size_t);
