// Where a tile's keys and values lie: dense, ragged, paged or gathered.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cuda/params.cuh"

namespace regard::cuda {

/// A key's place along the first two axes of k and v.
struct KeyPlace {
  std::int64_t outer;  // Unchecked until `row`, so that its load can stay in flight.
  int token;           // Negative: there is no such key.

  /// Null for a key that must not be read: past the end, or in a block that does not exist.
  __device__ const std::byte* row(const Params& params, const Array& array, int kv_head) const {
    const bool real = token >= 0 && static_cast<std::uint64_t>(outer) <
                                        static_cast<std::uint64_t>(params.pages.blocks);
    return real ? array.at(outer, token, kv_head) : nullptr;
  }
};

template <bool kGeneral>
__device__ KeyPlace locate_key(const Params& params, const Work& work, int column) {
  if (column >= work.columns.end) return {0, -1};
  const int key = kGeneral && work.key_list != nullptr ? work.key_list[column] : column;
  if (key < 0) return {0, -1};
  const Array& table = params.pages.table;
  if (!table) return {work.sequence, work.keys.start + key};
  const int entry = static_cast<int>(static_cast<unsigned>(key) / params.pages.block_size);
  return {table.index(table.at(work.sequence, entry)), key - entry * params.pages.block_size};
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
