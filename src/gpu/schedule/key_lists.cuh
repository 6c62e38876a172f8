// `indices`, made into lists that an attention kernel can follow without checking them.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "gpu/attention/mask.cuh"
#include "gpu/attention/sequences.cuh"
#include "gpu/host/workspace.hpp"
#include "gpu/schedule/rows.hpp"

namespace regard::gpu {

/// For each query token, the keys that it sees: sorted, without repeats, and then -1s.
struct KeyLists {
  int* keys;  // Null without `indices`.
  int* counts;
  int length;

  static KeyLists in(Workspace& workspace, const Request& request) {
    if (!request.batch.indices) return {};
    const std::int64_t tokens = query_tokens(request);
    const std::int64_t length = request.batch.indices.shape[2];
    return {workspace.take<int>(tokens * length + 1), workspace.take<int>(tokens),
            static_cast<int>(length)};
  }

  /// Under garbage offsets two sequences can share a token, and one find the other's list there.
  __device__ static int within(int key, Span keys) { return key < keys.length ? key : -1; }

  __device__ int* of(std::int64_t flat_token) const { return keys + flat_token * length; }
};

/// Loads the kernel on the current device. True if it may be launched with `overlap`.
bool load_key_lists();

void launch_key_lists(const KeyLists& lists, const BatchSpans& batch, const Visibility& visibility,
                      const TensorView& indices, cudaStream_t stream, bool overlap);

}  // namespace regard::gpu
