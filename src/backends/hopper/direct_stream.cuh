// A direct tile's keys and values, which the warps that compute also load.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "backends/hopper/gather.cuh"
#include "backends/hopper/storage.cuh"

namespace regard::hopper {

inline constexpr int kStepKeys = 16;

inline constexpr int kDirectPanelBytes = 64 * kWideBytes;

/// A key and then its value make one row of 16-byte chunks, which lies in swizzled panels.
__device__ inline SharedAddress chunk_of(SharedAddress rows, int row, int chunk) {
  return rows + swizzled(row, chunk);
}

/// Moves such an address by a constant number of chunks, whose bits its own chunk lacks.
__device__ inline SharedAddress chunks_on(SharedAddress address, int chunks) {
  return (address ^ chunks % kChunksPerRow * kChunkBytes) +
         chunks / kChunksPerRow * kDirectPanelBytes;
}

template <TileShape kShape>
__device__ void meet_consumers() {
  barrier_sync(kWarpgroupMeets, DirectStorage<kShape>::kConsumerWarps * kWarpSize);
}

/// One item's key tiles. Each warp loads an equal share of a tile's keys: the first half of its
/// lanes find a key each, and the second half their values.
template <TileShape kShape, int kStages = kShape.stages>
class DirectStream {
 public:
  using Shared = DirectStorage<kShape>;

  /// Starts filling the stages. A warp loads nothing if its keys begin at `end` or later.
  __device__ DirectStream(const Params& params, Shared& shared, const Work& work, int warp, int end)
      : params_(params),
        shared_(shared),
        work_(work),
        warp_(warp),
        end_(end),
        key_(work.first_key + warp * kOwnKeys + lane_index() % kOwnKeys) {
    locate();
    base_ = work.base(params, array());
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) send(stage);
  }

  /// The `end` for a loop that reads whole tiles, which then have zeros after their last key.
  __device__ static int whole_tiles(const Work& work) {
    return warp_uniform(work.first_key + work.key_tiles * kShape.keys);
  }

  /// Calls `use(tile, first_key, refill)` for each, where all warps read all loads. It calls
  /// `refill`, which starts loading the stage of the tile before, while it has time to spare.
  template <bool kForWgmma, class Use>
  __device__ void for_each_whole_tile(std::uint32_t item, Use use) {
    int first_key = warp_uniform(work_.first_key);
#pragma unroll 1
    for (int left = warp_uniform(work_.key_tiles), stage = 0, before = -1; left > 0;
         --left, first_key += kShape.keys) {
      ask_for_more(item, left);
      before < 0 ? copy_async_wait<kStages - 1>() : copy_async_wait<kStages - 2>();
      if constexpr (kForWgmma) fence_async_proxy();
      meet_consumers<kShape>();
      use(shared_address(shared_.stages[stage]), first_key, [&] {
        if (before >= 0) send(before);
      });
      before = std::exchange(stage, stage + 1 == kStages ? 0 : stage + 1);
    }
  }

  /// Calls `use(tile, first_key)` for each. If `apart`, a warp reads only its own loads.
  template <class Use>
  __device__ void for_each_tile(std::uint32_t item, bool apart, Use use) {
    int first_key = warp_uniform(work_.first_key);
#pragma unroll 1
    for (int left = warp_uniform(work_.key_tiles), stage = 0; left > 0;
         --left, first_key += kShape.keys) {
      ask_for_more(item, left);
      copy_async_wait<kStages - 1>();
      apart ? __syncwarp() : meet_consumers<kShape>();
      use(shared_address(shared_.stages[stage]), first_key);
      apart ? __syncwarp() : meet_consumers<kShape>();
      send(stage);
      stage = stage + 1 == kStages ? 0 : stage + 1;
    }
  }

 private:
  static constexpr int kOwnKeys = kShape.keys / Shared::kConsumerWarps;
  static_assert(kShape.keys * kWideBytes == kDirectPanelBytes);

  __device__ void ask_for_more(std::uint32_t item, int left) const {
    if (warp_ == 0 && left == min(warp_uniform(work_.key_tiles), kDrawAhead<kShape>))
      shared_.demand.publish(item);
  }

  __device__ void send(int stage) {
    if (warp_uniform(key_) < end_) {
      const std::byte* own = params_.pages.row(place_, array(), base_);
      key_ += kShape.keys;
      locate();
      const SharedAddress rows =
          shared_address(shared_.stages[stage]) + warp_ * kOwnKeys * kWideBytes;
      if constexpr (kShape.latent()) {
        gather_rows<Shared::kRowBytes / kWideBytes, kDirectPanelBytes>(
            rows, own, 0, params_.head_size * kShape.cache_bytes, lane_index_here(), policy());
      } else {
        copy_keys_and_values(rows, own);
      }
    }
    copy_async_commit();
  }

  __device__ void copy_keys_and_values(SharedAddress rows, const std::byte* own) const {
    constexpr int kChunks = Shared::kRowBytes / 2 / 16;
    constexpr int kLanes = kChunks < 8 ? kChunks : 8;  // For each row.
    const int lane = lane_index_here();
    const int chunk = lane % kLanes;
    const std::uint64_t lines = policy();
#pragma unroll
    for (int first = 0; first < 2 * kOwnKeys; first += kWarpSize / kLanes) {
      const int side = first / kOwnKeys;
      const int bytes = (side == 0 ? params_.head_size : params_.value_size) * kShape.cache_bytes;
      const std::byte* from = from_lane(own, first + lane / kLanes);
      const SharedAddress to = chunk_of(rows, first % kOwnKeys + lane / kLanes, chunk);
#pragma unroll
      for (int base = 0; base < kChunks; base += kLanes) {
        copy_async(chunks_on(to, side * kChunks + base), from + (base + chunk) * 16,
                   from != nullptr && (base + chunk) * 16 < bytes, lines);
      }
    }
  }

  /// L2 may drop a line first, unless the next KV head lies in it too.
  __device__ std::uint64_t policy() const { return cache_policy(params_.whole_lines); }

  __device__ const Array& array() const {
    return kShape.latent() || lane_index_here() < kOwnKeys ? params_.k : params_.v;
  }

  __device__ void locate() {
    const bool real = key_ >= work_.run.begin && key_ < work_.run.end;
    place_ = params_.pages.locate(params_.pages.table.at(work_.sequence), real ? key_ : -1);
  }

  const Params& params_;
  Shared& shared_;
  const Work& work_;
  int warp_;
  int end_;
  int key_;
  KeyPlace place_;
  const std::byte* base_;
};

}  // namespace regard::hopper
