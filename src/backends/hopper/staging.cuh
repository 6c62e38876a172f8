// Copying a long prompt's keys and values once, into rows that the copy engine can load. Otherwise
// each of its query tiles would widen them from fp8, or gather them from small blocks, again.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/hopper/params.cuh"
#include "gpu/schedule/runs.hpp"

namespace regard::hopper {

/// A sequence's staged keys begin on a multiple of this, as key tiles may.
inline constexpr int kStagedAlignment = 128;

struct StagingJob : Problem {
  Staging staging;
  Divisor chunks;  // Of eight channels, in a staged row.
  int key_chunks;  // Those that come before the values.
};

/// A thread copies one chunk of one key, for every KV head. Keys outside `seen` become zeros.
template <class Element>
__device__ void stage_chunk(const StagingJob& job, int sequence, Span keys, KeyRange seen, int key,
                            int chunk, uint4* to) {
  const bool value = chunk >= job.key_chunks;
  const Array& array = value ? job.v : job.k;
  const int channel = 8 * (chunk - (value ? job.key_chunks : 0));
  const KeyPlace place =
      job.pages.locate(job.pages.table.at(sequence), key < seen.begin ? -1 : key);
  const std::byte* from =
      job.pages.row(place, array, job.pages.base(array, sequence, keys.start, 0));
  const bool real = from != nullptr && channel < (value ? job.value_size : job.head_size);
  const auto copy = [&]<class Chunk>(auto convert) {
    constexpr int kAtOnce = 4;  // The compiler would not move a load past a store.
#pragma unroll 1
    for (int first = 0; first < job.kv_heads; first += kAtOnce) {
      Chunk loaded[kAtOnce] = {};
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) {
        const auto* chunks = reinterpret_cast<const Chunk*>(from + (first + n) * array.strides[2]);
        if (real && first + n < job.kv_heads) loaded[n] = __ldcs(chunks + channel / 8);
      }
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) {
        if (first + n < job.kv_heads) to[(first + n) * job.chunks.value] = convert(loaded[n]);
      }
    }
  };
  if (!is_fp8(array.dtype)) return copy.template operator()<uint4>([](uint4 same) { return same; });
  const auto format = array.dtype == DType::float8_e4m3 ? __NV_E4M3 : __NV_E5M2;
  copy.template operator()<uint2>([format](uint2 bytes) { return widen<Element>(bytes, format); });
}

/// Every warp walks the whole batch, and gives its wide sequences room in their order. The threads
/// take turns over all of that room, so that short sequences are copied side by side.
template <class Element>
__global__ void staging_kernel(const __grid_constant__ StagingJob job) {
  admit_later_grids();
  wait_for_earlier_grids();
  const Staging& staging = job.staging;
  const int thread = static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x);
  int index = thread;
  int used = 0;
  for (int first = 0; first < job.batch.size; first += kWarpSize) {
    const int own = min(first + lane_index(), job.batch.size - 1);
    const int own_queries = job.batch.queries.span(own).length;
    const Span own_keys = job.batch.keys.span(own);
    const bool wide = own == first + lane_index() && own_queries * job.group >= kFewestStagedRows;
    int origin = Staging::kNowhere;
    for (unsigned left = __ballot_sync(kWholeWarp, wide); left != 0; left &= left - 1) {
      const int lane = __ffs(static_cast<int>(left)) - 1;
      const Span keys{from_lane(own_keys.start, lane), from_lane(own_keys.length, lane)};
      const KeyRange seen = job.visibility.seen_by_any(
          first + lane, keys.length - from_lane(own_queries, lane), keys.length - 1, keys.length);
      const int begin = seen.begin / kStagedAlignment * kStagedAlignment;
      const int count = max(seen.end - begin, 0);
      if (count > staging.tokens - used) continue;
      if (lane == lane_index()) origin = used - begin;
      for (; index < (used + count) * job.chunks.value; index += gridDim.x * blockDim.x) {
        const int token = job.chunks.divide(index);
        const int chunk = index - token * job.chunks.value;
        stage_chunk<Element>(job, first + lane, keys, seen, begin + token - used, chunk,
                             reinterpret_cast<uint4*>(staging.row(token, 0)) + chunk);
      }
      used += count;
    }
    if (thread < kWarpSize && own == first + lane_index()) staging.origins[own] = origin;
  }
}

}  // namespace regard::hopper
