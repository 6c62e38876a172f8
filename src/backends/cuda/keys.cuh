// Where a tile's keys and values lie: dense, ragged, paged or gathered.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/params.cuh"

namespace regard::cuda {

/// A key's place along the first two axes of k and v.
struct KeyPlace {
  std::uint32_t block;  // Untouched until `row`, so that its load can stay in flight.
  int token;            // Negative: there is no such key.

  /// `base` is the work's pointer into `array`. Null for a key that must not be read: one past the
  /// end, or in a block that does not exist.
  __device__ const std::byte* row(const Params& params, const Array& array,
                                  const std::byte* base) const {
    const std::byte* address =
        base + block * array.strides[0] + static_cast<std::uint32_t>(token) * array.strides[1];
    return token >= 0 && block < params.pages.blocks ? address : nullptr;
  }
};

template <bool kGeneral>
__device__ KeyPlace locate_key(const Params& params, const Work& work, int column) {
  int key = column < work.columns.end ? column : -1;
  if (kGeneral && work.key_list != nullptr && key >= 0) key = work.key_list[column];
  if (!params.pages.table || key < 0) return {0, key};
  const auto& [table, block_size, blocks] = params.pages;
  const int entry = block_size.divide(key);
  // Every real block's number lies in the low half of an int64 entry.
  return {__ldg(reinterpret_cast<const std::uint32_t*>(work.table_row + entry * table.strides[1])),
          key - entry * block_size.value};
}

/// Null for a row past the sequence's end.
__device__ inline const std::byte* query_row(const Params& params, const Work& work, int index) {
  const Row row = work.row(params, index);
  return row.real ? params.q.at(work.sequence, work.queries.start + row.query, row.head) : nullptr;
}

/// Each lane finds one row's address; this hands them round.
template <class T>
__device__ T* from_lane(T* address, int lane) {
  return reinterpret_cast<T*>(
      __shfl_sync(kWholeWarp, reinterpret_cast<std::uint64_t>(address), lane));
}

}  // namespace regard::cuda
