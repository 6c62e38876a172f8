// Where a tile's keys and values lie: dense, ragged, paged or gathered.
#pragma once

#include <cstddef>

#include "backends/cuda/params.cuh"

namespace regard::cuda {

template <bool kGeneral>
__device__ KeyPlace locate_key(const Params& params, const Work& work, int column) {
  int key = column < work.columns.end ? column : -1;
  if (kGeneral && work.key_list != nullptr && key >= 0)
    key = gpu::KeyLists::within(work.key_list[column], work.keys);
  return params.pages.locate(work.table_row, key);
}

/// Null for a row past the sequence's end.
__device__ inline const std::byte* query_row(const Params& params, const Work& work, int index) {
  const Row row = work.row(params, index);
  return row.real ? params.q.at(work.sequence, work.queries.start + row.query, row.head) : nullptr;
}

}  // namespace regard::cuda
