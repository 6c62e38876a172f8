// Finding a key through a block table.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/attention/array.cuh"
#include "gpu/attention/sequences.cuh"
#include "regard/request.hpp"

namespace regard::gpu {

/// A key's place along the first two axes of k and v.
struct KeyPlace {
  std::uint32_t block;  // Untouched until it is needed, so that its load can stay in flight.
  int token;            // Negative: there is no such key.

  /// `base` is where token 0 of block 0 has the head that is wanted.
  __device__ const std::byte* in(const Array& array, const std::byte* base) const {
    return base + block * array.strides[0] + static_cast<std::uint32_t>(token) * array.strides[1];
  }
};

/// Keys that are not paged count as one block.
struct Pages {
  Array table;
  Divisor block_size;
  std::uint32_t blocks;

  static Pages of(const Batch& batch, const TensorView& k) {
    if (!batch.block_table) return {{}, Divisor::of(1), 1};
    return {Array::of(batch.block_table), Divisor::of(static_cast<int>(k.shape[1])),
            static_cast<std::uint32_t>(k.shape[0])};
  }

  /// Where a sequence's keys or values would begin if they were in block 0.
  __device__ const std::byte* base(const Array& array, int sequence, int start, int kv_head) const {
    return array.at(table ? 0 : sequence, start, kv_head);
  }

  /// `table_row` is the sequence's. A negative key stands for none.
  template <Read kRead = Read::through_l1>
  __device__ KeyPlace locate(const std::byte* table_row, int key) const {
    if (!table || key < 0) return {0, key};
    const int entry = block_size.divide(key);
    // Every real block's number lies in the low half of an int64 entry.
    const auto* block =
        reinterpret_cast<const std::uint32_t*>(table_row + entry * table.strides[1]);
    return {kRead == Read::past_l1 ? __ldcg(block) : __ldg(block), key - entry * block_size.value};
  }

  /// False for a key that must not be read: one past the end, or in a block that does not exist.
  __device__ bool holds(KeyPlace place) const { return place.token >= 0 && place.block < blocks; }

  /// Null for such a key.
  __device__ const std::byte* row(KeyPlace place, const Array& array, const std::byte* base) const {
    const std::byte* address = place.in(array, base);
    return holds(place) ? address : nullptr;
  }
};

}  // namespace regard::gpu
