// The warp that loads a packed tile's keys and values: in boxes, or one by one.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/hopper/gather.cuh"
#include "backends/hopper/storage.cuh"

namespace regard::hopper {

/// Keys or values, as a loader sees them.
struct Source {
  const device::Array& array;
  const CUtensorMap& map;
  const std::byte* base;
  int size;
};

/// For keys that lie in runs: a sequence, or the blocks of a cache. Each lane finds one box, so
/// one read of the block table serves several tiles.
template <TileShape kShape>
class BoxedKeys {
 public:
  __device__ BoxedKeys(const Params& params, const PackedWork& work)
      : params_(params),
        work_(work),
        // A cache that one tile reads should not push out of L2 what others will need.
        policy_(device::cache_policy(work.first_row == 0 &&
                                     work.queries.length * params.rows_per_token.value <=
                                         kShape.rows())),
        span_(kWarpSize * params.box_keys / kShape.keys * kShape.keys),
        first_(work.first_key) {
    locate();
  }

  template <int kPanels, class Pipe>
  __device__ void send(const Source& source, SharedAddress to, Pipe& pipe,
                       std::uint32_t step) const {
    constexpr int kPanelBytes = kShape.keys * kWideBytes;
    const int panels = params_.fp8 ? kLoadedPanels<kPanels, true> : kPanels;
    const int place = lane_index() * params_.box_keys - sent_;
    const int shift = rows_shifted();
    device::TensorCoordinates at = box_at(
        params_, place_.in(source.array, source.base) - max(shift, 0) * source.array.strides[1],
        shift);
    const SharedAddress barrier = pipe.acquire(step, panels * kPanelBytes);
    if (place >= 0 && place < kShape.keys) {
      to += place * kWideBytes;
#pragma unroll 1
      for (int panel = 0; panel < panels; ++panel) {
        device::tma_load(to, source.map, at, barrier, policy_);
        to += params_.fp8 ? 2 * kPanelBytes : kPanelBytes;
        at.x0 += kWideChannels;
      }
    }
    __syncwarp();
  }

  __device__ void advance() {
    sent_ += kShape.keys;
    if (sent_ < span_) return;
    first_ += span_;
    sent_ = 0;
    locate();
  }

 private:
  __device__ int own_key() const { return first_ + lane_index() * params_.box_keys; }

  __device__ void locate() {
    const int key = max(own_key(), work_.run.begin);
    place_ = params_.pages.locate(params_.pages.table.at(work_.sequence),
                                  key < work_.run.end ? key : -1);
  }

  /// The box's first row in its map. Either end of a box can be cut off, though not both.
  __device__ int rows_shifted() const {
    if (!params_.pages.holds(place_)) return params_.box_keys;
    if (own_key() < work_.run.begin) return own_key() - work_.run.begin;
    return max(own_key() + params_.box_keys - work_.run.end, 0);
  }

  const Params& params_;
  const PackedWork& work_;
  std::uint64_t policy_;
  int span_;      // The keys that the lanes' boxes cover, in whole tiles.
  int first_;     // The first of those.
  int sent_ = 0;  // How many of them.
  device::KeyPlace place_;
};

/// For `indices`, and for blocks too small or odd to make good boxes. Lists are read two tiles
/// ahead and the block table one.
template <TileShape kShape>
class GatheredKeys {
 public:
  __device__ GatheredKeys(const Params& params, const PackedWork& work)
      : params_(params),
        work_(work),
        list_(params.lists.keys == nullptr ? nullptr : params.lists.of(work.listed_token(params))),
        column_(work.first_key + lane_index()) {
    name_keys();
    advance();
  }

  template <int kPanels, class Pipe>
  __device__ void send(const Source& source, SharedAddress to, Pipe& pipe,
                       std::uint32_t step) const {
    constexpr int kPanelBytes = kShape.keys * kWideBytes;
    pipe.wait_empty(step);
#pragma unroll
    for (int n = 0; n < kOwnKeys; ++n, to += kWarpSize * kWideBytes) {
      const std::byte* own = params_.pages.row(places_[n], source.array, source.base);
      const int rows = min(kShape.keys - n * kWarpSize, kWarpSize);
      if (params_.fp8) {
        gather_rows<kPanels, kPanelBytes, true>(to, own, rows, source.size);
      } else {
        gather_rows<kPanels, kPanelBytes>(to, own, rows, source.size * kElementBytes);
      }
    }
    pipe.publish_copies(step);
  }

  __device__ void advance() {
    const std::byte* table_row = params_.pages.table.at(work_.sequence);
#pragma unroll
    for (int n = 0; n < kOwnKeys; ++n)
      places_[n] = params_.pages.locate(table_row, device::KeyLists::within(keys_[n], work_.keys));
    column_ += kShape.keys;
    name_keys();
  }

 private:
  static constexpr int kOwnKeys = ceil_div(kShape.keys, kWarpSize);

  __device__ void name_keys() {
#pragma unroll
    for (int n = 0; n < kOwnKeys; ++n) {
      const int column = column_ + n * kWarpSize;
      keys_[n] = column >= work_.run.end ? -1 : list_ == nullptr ? column : list_[column];
    }
  }

  const Params& params_;
  const PackedWork& work_;
  const int* list_;
  int column_;
  int keys_[kOwnKeys];
  device::KeyPlace places_[kOwnKeys];
};

/// With this many key tiles of an item left to load, the scheduler draws the next: late enough
/// that it goes to a block about to be free, early enough not to be awaited.
template <TileShape kShape>
inline constexpr int kDrawAhead = kShape.rows() == kRowsPerWarpgroup ? 2 : 3;

template <TileShape kShape>
class Loader {
 public:
  using Shared = PackedStorage<kShape>;

  __device__ Loader(const Params& params, Shared& shared) : params_(params), shared_(shared) {}

  __device__ void run() {
    for (std::uint32_t item = 0;; ++item) {
      shared_.work_pipe.wait_full(item);
      const PackedWork& work = shared_.work[item % Shared::kWorkSlots];
      if (work.key_tiles == 0) break;
      if (params_.box_keys != 0) {
        load<BoxedKeys<kShape>>(work, item);
      } else {
        load<GatheredKeys<kShape>>(work, item);
      }
    }
    device::copy_async_wait_all();
  }

 private:
  template <class Keys>
  __device__ void load(const PackedWork& work, std::uint32_t item) {
    const auto base = [&](const device::Array& array) {
      return params_.pages.base(array, work.sequence, work.keys.start, work.kv_head);
    };
    Keys keys(params_, work);
    const int key_tiles = device::warp_uniform(work.key_tiles);
#pragma unroll 1
    for (int left = key_tiles;; ++step_) {
      if (left == min(key_tiles, kDrawAhead<kShape>)) shared_.work_pipe.release(item);
      const int stage = shared_.key_pipe.stage(step_);
      keys.template send<kShape.wide_panels()>(
          {params_.k, params_.maps.keys.wide, base(params_.k), params_.head_size},
          device::shared_address(&shared_.keys[stage]), shared_.key_pipe, step_);
      if constexpr (!kShape.latent()) {
        keys.template send<kShape.value_panels()>(
            {params_.v, params_.maps.values, base(params_.v), params_.value_size},
            device::shared_address(&shared_.values[stage]), shared_.value_pipe, step_);
      }
      if (--left == 0) break;
      keys.advance();
    }
    ++step_;
  }

  const Params& params_;
  Shared& shared_;
  std::uint32_t step_ = 0;  // Key tiles sent.
};

}  // namespace regard::hopper
