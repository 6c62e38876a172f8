#include "backends/cuda/kernel.cuh"

template regard::gpu::Kernel regard::cuda::listed_kernel<__half>(std::size_t);
