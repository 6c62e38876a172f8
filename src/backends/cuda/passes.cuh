// The small kernels that run before and after the main one.
#pragma once

#include <cuda_runtime_api.h>

#include "backends/cuda/params.cuh"

namespace regard::cuda {

/// Fills `lists`, which is `params.key_lists`, from `indices`: sorted, without repeats, and without
/// keys that do not exist or that the band hides.
void launch_key_lists(const Params& params, const TensorView& indices, int* lists,
                      cudaStream_t stream);

/// Joins the partial results of the sequences whose keys were split.
void launch_combine(const Params& params, cudaStream_t stream);

}  // namespace regard::cuda
