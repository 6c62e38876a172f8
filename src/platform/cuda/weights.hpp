// A stand-in for what a model does between two attention calls.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

namespace regard::gpu {

/// Loads its kernels on the current device, so that a graph's capture need not.
void load_rest_of_layer();

/// Reads all of `weights`, which empties the caches, and then runs a short kernel, as one precedes
/// attention in a model. `bytes` is a multiple of 16.
void launch_rest_of_layer(void* weights, std::size_t bytes, int cores, cudaStream_t stream);

}  // namespace regard::gpu
