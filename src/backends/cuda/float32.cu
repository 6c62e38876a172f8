#include "backends/cuda/kernel.cuh"

template regard::cuda::MaskedKernel regard::cuda::listed_kernel<float>(std::size_t);
