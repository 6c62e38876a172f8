// How a consumer warp comes by its work and its 16 query rows.
#pragma once

#include <cstdint>
#include <type_traits>

#include "backends/hopper/gather.cuh"
#include "backends/hopper/storage.cuh"
#include "gpu/arch/wgmma.cuh"

namespace regard::hopper {

/// The producer has the copy engine load them, a tile ahead.
template <TileShape kShape>
class PlainQueries {
 public:
  __device__ PlainQueries(const Params& /*params*/, PlainStorage<kShape>& shared, int /*warp*/)
      : shared_(shared) {}

  __device__ void wait_for_work(std::uint32_t item) { shared_.query_pipe.wait_full(item); }
  __device__ const Work& work(std::uint32_t item) const {
    return shared_.work[item % PlainStorage<kShape>::kWorkSlots];
  }
  __device__ static int first_row(int warp) { return warp * kFragmentRows; }
  __device__ void land() {}
  __device__ void release(std::uint32_t item) { shared_.query_pipe.release(item); }
  __device__ void forget(std::uint32_t /*item*/) {}

  __device__ SharedAddress address(std::uint32_t item) const {
    return shared_address(&shared_.queries[shared_.query_pipe.stage(item)]);
  }

 private:
  PlainStorage<kShape>& shared_;
};

/// Each warp gathers its own, as soon as the last product of the tile before has read theirs. The
/// scheduler has brought them into L2, so they land during that product's softmax.
template <TileShape kShape>
class PackedQueries {
 public:
  /// `warp` counts within the block's rows.
  __device__ PackedQueries(const Params& params, PackedStorage<kShape>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  /// The others were awaited when their queries were fetched.
  __device__ void wait_for_work(std::uint32_t item) {
    if (item == 0) fetch(0);
  }

  __device__ const Work& work(std::uint32_t item) const {
    return shared_.work[item % PackedStorage<kShape>::kWorkSlots][kv_head()];
  }

  /// Among the tile's.
  __device__ int kv_head() const { return kShape.kv_heads == 1 ? 0 : warp_ / kWarpsPerHead; }

  /// Among its work's rows.
  __device__ int first_row(int warp) const {
    return TeamOf<kShape>(params_).rank() * kShape.rows() +
           (warp - kv_head() * kWarpsPerHead) * kFragmentRows;
  }

  /// Called by a whole warpgroup before its first product.
  __device__ void land() {
    copy_async_wait_all();
    fence_async_proxy();
    if constexpr (kShape.stored_rows() == kRowsPerWarpgroup) {
      barrier_sync(kWarpgroupMeets, kWarpgroupSize);
    } else {
      __syncwarp();  // Taking its turn holds the warpgroup together.
    }
  }

  /// No more products will read the queries of `item`.
  __device__ void release(std::uint32_t item) { fetch(item + 1); }

  /// Its results are written.
  __device__ void forget(std::uint32_t item) { shared_.work_pipe.release_to(1, item); }

  __device__ SharedAddress address(std::uint32_t /*item*/) const {
    return queries_address<kShape>(shared_);
  }

 private:
  static constexpr int kWarpsPerHead = kShape.rows() / kFragmentRows;
  static constexpr int kPanelBytes = kShape.stored_rows() * kWideBytes;

  __device__ SharedAddress own_rows() const {
    return shared_address(&shared_.queries) + warp_ * kFragmentRows * kWideBytes;
  }

  /// A warp without a real row leaves its scores alone, so its queries may be anything.
  __device__ void fetch(std::uint32_t item) {
    const Work& work = shared_.wait_for_work(item, kv_head());
    const int first = first_row(warp_);
    if (warp_uniform(work.rows) <= first) return;
    const int lane = lane_index_here();
    const std::byte* own = work.address<kTileOf<kShape>>(params_, params_.q, first + lane);
#pragma unroll 1
    for (int row = 0; row < kFragmentRows; row += kGatheredRows) {
      gather_rows<kShape.wide_panels(), kPanelBytes>(own_rows(), own, row,
                                                     params_.head_size * kElementBytes, lane);
    }
  }

  const Params& params_;
  PackedStorage<kShape>& shared_;
  int warp_;
};

template <TileShape kShape>
using Queries = std::conditional_t<kShape.plain(), PlainQueries<kShape>, PackedQueries<kShape>>;

}  // namespace regard::hopper
