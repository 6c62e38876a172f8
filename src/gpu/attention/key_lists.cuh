// `indices`, made into lists that an attention kernel can follow without checking them.
#pragma once

#include <cstdint>

#include "gpu/attention/sequences.cuh"

namespace regard::gpu {

/// For each query token, the keys that it sees: sorted, without repeats, and then -1s.
struct KeyLists {
  int* keys;  // Null without `indices`.
  int* counts;
  int length;

  /// Under garbage offsets two sequences can share a token, and one find the other's list there.
  __device__ static int within(int key, Span keys) { return key < keys.length ? key : -1; }

  __device__ int* of(std::int64_t flat_token) const { return keys + flat_token * length; }
};

}  // namespace regard::gpu
