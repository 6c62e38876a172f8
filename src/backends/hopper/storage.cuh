// A block's shared memory, for each kind of tile.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "backends/hopper/params.cuh"
#include "gpu/arch/pipeline.cuh"
#include "gpu/attention/mask_rows.cuh"

namespace regard::hopper {

/// The 128-byte swizzle repeats every 1,024 bytes, and tiles must start on its period. No struct
/// here is aligned to that, since its padding could cost a block on each SM: tiles come first.
template <int kBytes>
using TileBytes = std::byte[round_up(kBytes, 1024)];

template <TileShape kShape>
struct TileSizes {
  static constexpr int kQueryBytes = kShape.stored_rows() * kShape.stored_depth() * kElementBytes;
  static constexpr int kKeyBytes = kShape.stored_keys() * kShape.stored_depth() * kElementBytes;
  static constexpr int kValuePanelBytes = kShape.keys * kShape.value_panel * kElementBytes;
  static constexpr int kValueBytes = kShape.kv_heads * kShape.value_panels() * kValuePanelBytes;
  static constexpr int kConsumerWarps = kShape.warpgroups * kRowsPerWarpgroup / kFragmentRows;
};

/// Each consumer warp has one. Both 16-bit types give it the same layout.
template <class Element, TileShape kShape>
using WarpMask = std::conditional_t<kShape.masks, MaskRows<Element, kTileOf<kShape>>, NoMaskRows>;

template <TileShape kShape>
struct alignas(16) MaskBytes {
  std::byte warps[TileSizes<kShape>::kConsumerWarps][sizeof(WarpMask<__half, kShape>)];

  template <class Element>
  __device__ WarpMask<Element, kShape>& of(int warp) {
    return *reinterpret_cast<WarpMask<Element, kShape>*>(warps[warp]);
  }
};

template <TileShape kShape>
struct PlainStorage : TileSizes<kShape> {
  using Sizes = TileSizes<kShape>;

  static constexpr int kQueryStages = 2;

  /// A `Work` is read until its output is written, which is after the next tile's queries land.
  static constexpr int kWorkSlots = kQueryStages + 2;

  TileBytes<Sizes::kQueryBytes> queries[kQueryStages];
  TileBytes<Sizes::kKeyBytes> keys[kShape.stages];
  TileBytes<Sizes::kValueBytes> values[kShape.stages];
  // Results leave through this, unless the masks need its room.
  std::byte staging[Sizes::kConsumerWarps]
                   [kShape.masks ? 4 : kFragmentRows * kShape.staging_pitch() * kElementBytes];
  MaskBytes<kShape> masks;
  Work work[kWorkSlots];
  std::uint32_t discarded[kWarpSize];  // Written and never read.
  Pipeline<kQueryStages> query_pipe;
  Pipeline<kShape.stages> key_pipe;
  Pipeline<kShape.stages> value_pipe;

  __device__ void init(const Params& /*params*/) {
    query_pipe.init(Sizes::kConsumerWarps);
    key_pipe.init(Sizes::kConsumerWarps);
    value_pipe.init(Sizes::kConsumerWarps);
  }

  __device__ void wait_for_keys(const Params& /*params*/, std::uint32_t step) {
    key_pipe.wait_full(step);
  }
  __device__ void wait_for_values(const Params& /*params*/, std::uint32_t step) {
    value_pipe.wait_full(step);
  }
  __device__ void release(const Params& /*params*/, Pipeline<kShape.stages>& ring,
                          std::uint32_t step) {
    ring.release(step);
  }
};

inline constexpr int kWideningWarps = 2;

/// In a wide or latent tile, what each thread that makes weights hands to its twin in the other
/// warpgroup.
template <TileShape kShape>
struct Handover {
  static constexpr int kThreads = 128;

  uint4 weights[kShape.keys / 16][kThreads];
  float4 softmax[kThreads];
};

template <TileShape kShape>
struct PackedStorage : TileSizes<kShape> {
  using Sizes = TileSizes<kShape>;
  using Ring = Pipeline<kShape.stages>;

  static constexpr int kWorkSlots = 4;

  TileBytes<Sizes::kQueryBytes> queries;
  TileBytes<Sizes::kKeyBytes> keys[kShape.stages];
  std::byte values[kShape.stages][kShape.latent() ? 8 : round_up(Sizes::kValueBytes, 1024)];
  union {
    std::conditional_t<kShape.halved(), Handover<kShape>, std::byte> handover;
    MaskBytes<kShape> masks;
  };
  Work work[kWorkSlots][kShape.kv_heads];
  Pipeline<kWorkSlots> work_pipe;  // All follow it, and the consumers release it.
  Ring key_pipe;
  Ring value_pipe;
  // Of these four, only the full barriers are used.
  Pipeline<1> demand;     // The first loader asks the scheduler for more.
  Pipeline<1> grid_done;  // All partial results are visible.
  Ring widened_keys;
  Ring widened_values;
  std::uint32_t discarded;
  SharedAddress queries_address;
  bool joins;  // Known once the work has ended: the grid has partial results to join.

  __device__ void init(const Params& params) {
    const int consumers = Sizes::kConsumerWarps * TeamOf<kShape>(params).blocks();
    const int producers = params.box_keys == 0 ? params.loaders : 1;
    queries_address = shared_address(&queries);
    work_pipe.init(consumers);
    demand.init(1);
    if constexpr (kShape.thin()) grid_done.init(1);
    key_pipe.init(kShape.kind == Kind::wide ? consumers / 2 : consumers, producers);
    if constexpr (!kShape.latent()) value_pipe.init(consumers, producers);
    if (params.fp8) {
      widened_keys.init(1, kShape.latent() ? Sizes::kConsumerWarps : kWideningWarps);
      widened_values.init(1, kShape.thin() ? Sizes::kConsumerWarps : kWideningWarps);
    }
  }

  __device__ const Work& wait_for_work(std::uint32_t item, int kv_head = 0) {
    work_pipe.wait_full(item);
    return work[item % kWorkSlots][kv_head];
  }

  __device__ void release(const Params& params, Ring& ring, std::uint32_t step) {
    ring.release_to(TeamOf<kShape>(params).blocks(), step);
  }

  // What threads copied reaches the tensor cores only through a fence.

  __device__ void wait_for_keys(const Params& params, std::uint32_t step) {
    (params.fp8 ? widened_keys : key_pipe).wait_full(step);
    if (params.box_keys == 0) fence_async_proxy();
  }

  __device__ void wait_for_values(const Params& params, std::uint32_t step) {
    (params.fp8 ? widened_values : value_pipe).wait_full(step);
    if (params.box_keys == 0) fence_async_proxy();
  }
};

template <TileShape kShape>
struct DirectStorage {
  static constexpr int kConsumerWarps = TileSizes<kShape>::kConsumerWarps;
  static constexpr int kWorkSlots = 2;

  /// Of a key and its value.
  static constexpr int kRowBytes =
      round_up((kShape.latent() ? 1 : 2) * kShape.head_size * kShape.cache_bytes, kWideBytes);

  /// For more than one strip.
  static constexpr bool kUsesWgmma = kShape.cache_bytes == kElementBytes && !kShape.one_strip;

  /// There, a latent tile's queries take its last stage.
  static constexpr int kWgmmaStages = kShape.stages - (kShape.latent() ? 1 : 0);

  /// Of each warp's 16 rows. The padding puts neighbouring rows in different banks.
  struct Results {
    float out[kRowsPerWarpgroup][kShape.value_size + 8];
    RowSum sums[kRowsPerWarpgroup];
  };

  union {
    std::byte stages[kShape.stages][kShape.keys * kRowBytes];
    Results results;
  };
  std::byte own_queries[kUsesWgmma && !kShape.latent() ? TileSizes<kShape>::kQueryBytes : 1];
  // A halved strip's: each warpgroup's part of them, eight keys at a time.
  float4 scores[kShape.warpgroups][kShape.halved() ? kShape.keys / 8 : 1][kWarpSize];
  // For fp8: what each thread's two rows of queries were divided by.
  float units[kShape.cache_bytes == 1 ? kConsumerWarps * kWarpSize : 1][2];
  // These are as in `PackedStorage`.
  Work work[kWorkSlots][1];
  Pipeline<kWorkSlots> work_pipe;
  Pipeline<1> demand;
  Pipeline<1> grid_done;
  std::uint32_t discarded;
  SharedAddress queries_address;
  bool joins;

  __device__ SharedAddress queries() const {
    return shared_address(kShape.latent() ? stages[kShape.stages - 1] : own_queries);
  }

  __device__ void init() {
    queries_address = queries();
    work_pipe.init(kConsumerWarps);
    demand.init(1);
    grid_done.init(1);
  }

  __device__ const Work& wait_for_work(std::uint32_t item) {
    work_pipe.wait_full(item);
    return work[item % kWorkSlots][0];
  }
};

/// From a constant address the compiler would make all of the queries' descriptors once, and keep
/// them in registers that large heads cannot spare. So theirs is read each time.
template <TileShape kShape, class Shared>
__device__ SharedAddress queries_address(const Shared& shared) {
  if constexpr (kShape.wide_panels() > 2) {
    return warp_uniform(shared.queries_address);
  } else if constexpr (kShape.direct()) {
    return shared.queries();
  } else {
    return shared_address(&shared.queries);
  }
}

template <TileShape kShape>
using SharedStorage = std::conditional_t<
    kShape.plain(), PlainStorage<kShape>,
    std::conditional_t<kShape.direct(), DirectStorage<kShape>, PackedStorage<kShape>>>;

}  // namespace regard::hopper
