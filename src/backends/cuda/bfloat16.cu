#include "backends/cuda/kernel.cuh"

template regard::cuda::MaskedKernel regard::cuda::listed_kernel<__nv_bfloat16>(std::size_t);
