#include "backends/cuda/kernel.cuh"

template regard::cuda::MaskedKernel regard::cuda::listed_kernel<__half>(std::size_t);
