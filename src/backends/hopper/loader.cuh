// The warps that load a packed tile's keys and values: in boxes, or one by one.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/hopper/gather.cuh"
#include "backends/hopper/storage.cuh"

namespace regard::hopper {

enum Side : std::uint8_t { kKeys, kValues };

/// For keys that lie in runs: a sequence, or the blocks of a cache. Each lane finds one box, so
/// one read of the block table serves several tiles, and a tile takes few instructions: each of
/// them delays the consumer warps that share its quarter of the SM.
///
/// Of two loaders, one takes the keys and the other the values. The blocks of a pair take panels in
/// turn, each for both.
template <TileShape kShape>
class BoxedKeys {
 public:
  __device__ BoxedKeys(const Params& params, const Work& work, int loader, int first_key)
      : params_(params),
        work_(work),
        loader_(loader),
        // A cache that one tile reads should not push out of L2 what others will need.
        policy_(cache_policy(
            warp_uniform(work.first_row == 0 && work.queries.length * params.rows_per_token.value <=
                                                    TeamOf<kShape>(params).rows()))),
        own_key_(first_key + lane_index() / kShape.kv_heads * params.box_keys) {
    locate();
  }

  template <int kPanels, Side kSide, class Pipe>
  __device__ void send(SharedAddress to, Pipe& pipe, std::uint32_t step) const {
    if (!takes(kSide)) return;
    const int panels = params_.fp8 ? kLoadedPanels<kPanels, true> : kPanels;
    Mbarrier* barrier = pipe.acquire(step, kShape.kv_heads * panels * kPanelBytes);
    const TeamOf<kShape> team(params_);
    if (team.paired) {
      send_boxes<kPanels, kSide, 2, 1>(to, barrier, team.rank() ^ kSide);
    } else if (params_.fp8) {
      send_boxes<kLoadedPanels<kPanels, true>, kSide, 1, 2>(to, barrier, 0);
    } else {
      send_boxes<kPanels, kSide, 1, 1>(to, barrier, 0);
    }
  }

  __device__ void advance() {
    sent_ += params_.boxes;
    if (sent_ + params_.boxes <= kWarpSize) return;
    own_key_ += sent_ / kShape.kv_heads * params_.box_keys;
    sent_ = 0;
    locate();
  }

 private:
  static constexpr int kPanelBytes = kShape.keys * kWideBytes;

  __device__ bool takes(Side side) const { return params_.loaders == 1 || loader_ == side; }

  /// Panels `first`, `first + kBlocks` and so on, which land `kSpread` panels apart.
  template <int kPanels, Side kSide, int kBlocks, int kSpread>
  __device__ void send_boxes(SharedAddress to, Mbarrier* barrier, int first) const {
    const CUtensorMap& map = kSide == kKeys ? params_.maps.keys.wide : params_.maps.values;
    to += first * kPanelBytes;
#pragma unroll 1
    for (int box = 0; box < params_.boxes; box += kShape.kv_heads) {
#pragma unroll
      for (int head = 0; head < kShape.kv_heads; ++head) {
        const auto found = [&](int own) { return from_lane(own, sent_ + box + head); };
        TensorCoordinates at{first * kWideChannels, found(boxes_[kSide].x1),
                             found(boxes_[kSide].x2), found(boxes_[kSide].x3)};
        if (!elect_one()) continue;
#pragma unroll
        for (int panel = 0; panel < kPanels; panel += kBlocks, at.x0 += kBlocks * kWideChannels) {
          // One product spans a panel of each head's keys, or all panels of all values.
          const int slot = kSide == kKeys ? panel * kShape.kv_heads + head : head * kPanels + panel;
          const SharedAddress place = to + slot * kSpread * kPanelBytes;
          if constexpr (kBlocks == 1) {
            tma_load(place, map, at, barrier, policy_);
          } else if (panel + 1 < kPanels || first == 0) {
            tma_load_for_pair(place, map, at, barrier, policy_);
          }
        }
      }
      to += params_.box_keys * kWideBytes;
    }
  }

  __device__ void locate() {
    const int key = max(own_key_, work_.run.begin);
    const KeyPlace place = params_.pages.locate(params_.pages.table.at(work_.sequence),
                                                key < work_.run.end ? key : -1);
    const int shift = rows_shifted(place);
    const auto box_in = [&](const Array& array) {
      const std::byte* base = work_.base(params_, array, lane_index() % kShape.kv_heads);
      return box_at(params_, place.in(array, base) - max(shift, 0) * array.strides[1], shift);
    };
    if (takes(kKeys)) boxes_[kKeys] = box_in(params_.k);
    if (takes(kValues) && !kShape.latent()) boxes_[kValues] = box_in(params_.v);
  }

  /// The box's first row in its map. Either end of a box can be cut off, though not both.
  __device__ int rows_shifted(KeyPlace place) const {
    const int early = own_key_ - work_.run.begin;
    const int late = max(own_key_ + params_.box_keys - work_.run.end, 0);
    return !params_.pages.holds(place) ? params_.box_keys : early < 0 ? early : late;
  }

  const Params& params_;
  const Work& work_;
  int loader_;
  std::uint64_t policy_;
  int own_key_;   // The first of this lane's box.
  int sent_ = 0;  // Lanes whose boxes are loaded.
  TensorCoordinates boxes_[2];
};

/// For `indices`, and for blocks too small or odd to make good boxes. Lists are read two tiles
/// ahead and the block table one. The loaders take eight rows at a time, in turn.
template <TileShape kShape>
class GatheredKeys {
 public:
  __device__ GatheredKeys(const Params& params, const Work& work, int loader, int first_key)
      : params_(params),
        work_(work),
        loader_(loader),
        list_(work.key_list<kTileOf<kShape>>(params)),
        column_(first_key + lane_index()) {
    name_keys();
    advance();
  }

  template <int kPanels, Side kSide, class Pipe>
  __device__ void send(SharedAddress to, Pipe& pipe, std::uint32_t step) const {
    constexpr int kPanelBytes = kShape.keys * kWideBytes;
    const Array& array = kSide == kKeys ? params_.k : params_.v;
    const int size = kSide == kKeys ? params_.head_size : params_.value_size;
    const std::byte* base = work_.base(params_, array);
    pipe.wait_empty(step);
    int first = loader_ * kGatheredRows;
#pragma unroll
    for (int n = 0; n < kOwnKeys; ++n, to += kWarpSize * kWideBytes, first -= kWarpSize) {
      const std::byte* own = params_.pages.row(places_[n], array, base);
      const int rows = min(kShape.keys - n * kWarpSize, kWarpSize);
#pragma unroll 1
      for (; first < rows; first += params_.loaders * kGatheredRows) {
        if (params_.fp8) {
          gather_rows<kPanels, kPanelBytes, true>(to, own, first, size, lane_index());
        } else {
          gather_rows<kPanels, kPanelBytes>(to, own, first, size * kElementBytes, lane_index());
        }
      }
    }
    pipe.publish_copies(step);
  }

  __device__ void advance() {
    const std::byte* table_row = params_.pages.table.at(work_.sequence);
#pragma unroll
    for (int n = 0; n < kOwnKeys; ++n)
      places_[n] = params_.pages.locate(table_row, KeyLists::within(keys_[n], work_.keys));
    column_ += kShape.keys;
    name_keys();
  }

 private:
  static constexpr int kOwnKeys = ceil_div(kShape.keys, kWarpSize);

  __device__ void name_keys() {
#pragma unroll
    for (int n = 0; n < kOwnKeys; ++n)
      keys_[n] = work_.key_at<kTileOf<kShape>>(list_, column_ + n * kWarpSize);
  }

  const Params& params_;
  const Work& work_;
  int loader_;
  const int* list_;
  int column_;
  int keys_[kOwnKeys];
  KeyPlace places_[kOwnKeys];
};

/// For a sequence that staging.cuh has copied. One loader sends it, and any others only keep step.
template <TileShape kShape>
class StagedKeys {
 public:
  __device__ StagedKeys(const Params& params, const Work& work, int loader, int first_key)
      : params_(params),
        work_(work),
        loader_(loader),
        token_(params.staging.origin_of(work) + first_key),
        left_(work.run.end - first_key) {}

  template <int kPanels, Side kSide, class Pipe>
  __device__ void send(SharedAddress to, Pipe& pipe, std::uint32_t step) const {
    constexpr int kPanelBytes = kShape.keys * kWideBytes;
    if (loader_ != 0) {
      pipe.wait_empty(step);
      return pipe.publish(step);
    }
    Mbarrier* barrier = pipe.acquire(step, kPanels * kPanelBytes);
    const int skipped = min(max(kShape.keys - left_, 0), kShape.keys);
    TensorCoordinates at =
        box_at(params_, params_.staging.row(token_ - skipped, work_.kv_head), skipped);
    at.x0 = kSide == kKeys ? 0 : kShape.stored_depth();
    if (!elect_one()) return;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel, at.x0 += kWideChannels)
      tma_load(to + panel * kPanelBytes, params_.maps.staged, at, barrier);
  }

  __device__ void advance() { token_ += kShape.keys, left_ -= kShape.keys; }

 private:
  const Params& params_;
  const Work& work_;
  int loader_;
  int token_;
  int left_;
};

template <TileShape kShape>
class Loader {
 public:
  using Shared = PackedStorage<kShape>;

  __device__ Loader(const Params& params, Shared& shared, int index)
      : params_(params), shared_(shared), index_(index) {}

  __device__ void run() {
    for (std::uint32_t item = 0;; ++item) {
      const Work& work = shared_.wait_for_work(item);
      if (warp_uniform(work.key_tiles) == 0) break;
      if (is_staged<kShape>(params_, work)) {
        load<StagedKeys<kShape>>(work, item);
      } else if (params_.box_keys != 0) {
        load<BoxedKeys<kShape>>(work, item);
      } else if constexpr (kShape.kv_heads == 1) {
        load<GatheredKeys<kShape>>(work, item);
      }
    }
    copy_async_wait_all();
  }

 private:
  template <class Keys>
  __device__ void load(const Work& work, std::uint32_t item) {
    const int key_tiles = warp_uniform(work.key_tiles);
    int first_key = work.first_key;
    // Each time round takes the tiles up to one that is hidden.
#pragma unroll 1
    for (int left = key_tiles;;) {
#pragma unroll 1
      for (Keys keys(params_, work, index_, first_key);; keys.advance()) {
        if (index_ == 0 && left == min(key_tiles, kDrawAhead<kShape>)) shared_.demand.publish(item);
        send(keys);
        if (--left == 0) return;
        if (!kShape.masks) continue;
        const int next = first_key + kShape.keys;
        first_key = seen_tile<kTileOf<kShape>>(params_, work, next).first_key;
        if (first_key != next) break;
      }
    }
  }

  template <class Keys>
  __device__ void send(const Keys& keys) {
    const int stage = shared_.key_pipe.stage(step_);
    keys.template send<kShape.wide_panels(), kKeys>(shared_address(&shared_.keys[stage]),
                                                    shared_.key_pipe, step_);
    if constexpr (!kShape.latent()) {
      keys.template send<kShape.value_panels(), kValues>(shared_address(&shared_.values[stage]),
                                                         shared_.value_pipe, step_);
    }
    ++step_;
  }

  const Params& params_;
  Shared& shared_;
  int index_;
  std::uint32_t step_ = 0;  // Key tiles sent.
};

}  // namespace regard::hopper
