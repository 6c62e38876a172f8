// The kernels beside attention. Each takes checked arguments, on the current device.
#pragma once

#include <cuda_runtime_api.h>

#include "regard/merge.hpp"
#include "regard/new_tokens.hpp"
#include "regard/rotary.hpp"
#include "regard/write_kv.hpp"

namespace regard::gpu {

void launch_write_kv(const CacheWrite& write, cudaStream_t stream);
void launch_append(const Batch& batch, const Tensors& tensors, const NewTokens& tokens,
                   cudaStream_t stream);
void launch_merge(const Merge& merge, cudaStream_t stream);
void launch_rotary(const Rotation& rotation, cudaStream_t stream);

}  // namespace regard::gpu
