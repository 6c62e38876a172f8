// A block's shared memory, for each kind of tile.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "backends/hopper/params.cuh"
#include "device/pipeline.cuh"

namespace regard::hopper {

/// The 128-byte swizzle repeats every 1,024 bytes, and tiles must start on its period. No struct
/// here is aligned to that, since its padding could cost a block on each SM: tiles come first.
template <int kBytes>
using TileBytes = std::byte[round_up(kBytes, 1024)];

template <TileShape kShape>
struct TileSizes {
  static constexpr int kQueryBytes = kShape.rows() * kShape.stored_depth() * kElementBytes;
  static constexpr int kKeyBytes = kShape.keys * kShape.stored_depth() * kElementBytes;
  static constexpr int kValuePanelBytes = kShape.keys * kShape.value_panel * kElementBytes;
  static constexpr int kValueBytes = kShape.value_panels() * kValuePanelBytes;
  static constexpr int kConsumerWarps = kShape.warpgroups * kRowsPerWarpgroup / kRowsPerWarp;
};

template <TileShape kShape>
struct PlainStorage : TileSizes<kShape> {
  using Sizes = TileSizes<kShape>;

  /// A `Work` is read until its output is written, which is after the next tile's queries land.
  static constexpr int kWorkSlots = kShape.query_stages + 2;

  TileBytes<Sizes::kQueryBytes> queries[kShape.query_stages];
  TileBytes<Sizes::kKeyBytes> keys[kShape.stages];
  TileBytes<Sizes::kValueBytes> values[kShape.stages];
  std::byte staging[Sizes::kConsumerWarps][kRowsPerWarp * kShape.staging_pitch() * kElementBytes];
  Work work[kWorkSlots];
  std::uint32_t discarded[kWarpSize];  // Written and never read.
  device::Pipeline<kShape.query_stages> query_pipe;
  device::Pipeline<kShape.stages> key_pipe;
  device::Pipeline<kShape.stages> value_pipe;

  __device__ void init(const Params& /*params*/) {
    query_pipe.init(Sizes::kConsumerWarps);
    key_pipe.init(Sizes::kConsumerWarps);
    value_pipe.init(Sizes::kConsumerWarps);
  }

  __device__ SharedAddress queries_of(std::uint32_t item) {
    return device::shared_address(&queries[query_pipe.stage(item)]);
  }

  __device__ void wait_for_queries(std::uint32_t item) { query_pipe.wait_full(item); }
  __device__ void wait_for_keys(const Params& /*params*/, std::uint32_t step) {
    key_pipe.wait_full(step);
  }
  __device__ void wait_for_values(const Params& /*params*/, std::uint32_t step) {
    value_pipe.wait_full(step);
  }
};

inline constexpr int kWideningWarps = 2;

/// In a latent tile, what each thread that makes weights hands to its twin in the other warpgroup.
template <TileShape kShape>
struct Handover {
  static constexpr int kThreads = 128;

  uint4 weights[kShape.keys / 16][kThreads];
  float4 softmax[kThreads];
};

template <TileShape kShape>
struct PackedStorage : TileSizes<kShape> {
  using Sizes = TileSizes<kShape>;
  using Ring = device::Pipeline<kShape.stages>;

  /// One more than for a plain tile: a `PackedWork` is written before its queries have a stage.
  static constexpr int kWorkSlots = kShape.query_stages + 3;

  TileBytes<Sizes::kQueryBytes> queries[kShape.query_stages];
  TileBytes<Sizes::kKeyBytes> keys[kShape.stages];
  std::conditional_t<kShape.latent(), Handover<kShape>,
                     TileBytes<std::max(Sizes::kValueBytes, 1)>[kShape.stages]>
      values;
  PackedWork work[kWorkSlots];
  device::Pipeline<1> work_pipe;  // From the scheduler to the loader and the widening warps.
  device::Pipeline<kShape.query_stages> query_pipe;
  Ring key_pipe;
  Ring value_pipe;
  Ring widened_keys;  // Only their full barriers are used.
  Ring widened_values;
  std::uint32_t discarded;
  SharedAddress first_queries;

  __device__ void init(const Params& params) {
    first_queries = device::shared_address(&queries[0]);
    work_pipe.init(params.fp8 ? 1 + kWideningWarps : 1);
    query_pipe.init(Sizes::kConsumerWarps);
    key_pipe.init(Sizes::kConsumerWarps);
    if constexpr (!kShape.latent()) value_pipe.init(Sizes::kConsumerWarps);
    if (params.fp8) {
      widened_keys.init(1, kWideningWarps);
      widened_values.init(1, kWideningWarps);
    }
  }

  /// From a constant address the compiler would make all of the queries' descriptors once, and keep
  /// them in registers that large heads cannot spare. So a lone stage's is read each time.
  __device__ SharedAddress queries_of(std::uint32_t item) {
    return kShape.query_stages == 1 && kShape.wide_panels() > 2
               ? device::warp_uniform(first_queries)
               : device::shared_address(&queries[query_pipe.stage(item)]);
  }

  // What threads copied reaches the tensor cores only through a fence.

  __device__ void wait_for_queries(std::uint32_t item) {
    query_pipe.wait_full(item);
    device::fence_async_proxy();
  }

  __device__ void wait_for_keys(const Params& params, std::uint32_t step) {
    (params.fp8 ? widened_keys : key_pipe).wait_full(step);
    if (params.box_keys == 0) device::fence_async_proxy();
  }

  __device__ void wait_for_values(const Params& params, std::uint32_t step) {
    (params.fp8 ? widened_values : value_pipe).wait_full(step);
    if (params.box_keys == 0) device::fence_async_proxy();
  }
};

template <TileShape kShape>
using SharedStorage =
    std::conditional_t<kShape.plain(), PlainStorage<kShape>, PackedStorage<kShape>>;

}  // namespace regard::hopper
