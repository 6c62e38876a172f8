#include "backends/hopper/kernel.cuh"

template regard::gpu::Kernel regard::hopper::listed_kernel<__half>(std::size_t);
