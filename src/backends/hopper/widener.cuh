// The warps that turn an fp8 tile into 16-bit elements where it lies.
//
// The 128 channels of a loaded row fill one row of an even panel, and become that row of the same
// panel and of the next. The consumers of a thin tile have time to spare, and widen the values.
// Those of a latent tile widen all of it, since its two stages leave no time for two warps to.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/hopper/gather.cuh"
#include "backends/hopper/storage.cuh"

namespace regard::hopper {

/// A warp takes eight rows at a time, so that the swizzle keeps its lanes on different banks.
template <class Element, __nv_fp8_interpretation_t kFormat, int kKeys, int kPanels>
__device__ void widen_as(std::byte* tile, int warp, int warps) {
  constexpr int kPanelBytes = kKeys * kWideBytes;
  constexpr int kRows = 8;
  const int row = lane_index() % kRows;
  const int chunk = lane_index() / kRows;
#pragma unroll 2
  for (int first = warp * kRows; first < kKeys; first += warps * kRows) {
#pragma unroll
    for (int even = 0; even < kPanels; even += 2) {
      const auto at = [&](int panel, int place) -> uint4& {
        return *reinterpret_cast<uint4*>(tile + (even + panel) * kPanelBytes + first * kWideBytes +
                                         swizzled(row, place));
      };
      const int halves = min(kPanels - even, 2);
      uint4 loaded[2];
#pragma unroll
      for (int half = 0; half < halves; ++half) loaded[half] = at(0, chunk + 4 * half);
      __syncwarp();
#pragma unroll
      for (int half = 0; half < halves; ++half) {
        const uint4 bytes = loaded[half];
        at(half, 2 * chunk) = widen<Element>({bytes.x, bytes.y}, kFormat);
        at(half, 2 * chunk + 1) = widen<Element>({bytes.z, bytes.w}, kFormat);
      }
    }
  }
}

/// The share of warp `warp` of `warps`, once the tile has landed.
template <class Element, int kKeys, int kPanels, class Ring>
__device__ void widen_tile(const Params& params, Ring& loaded, Ring& widened, std::uint32_t step,
                           std::byte* tile, int warp, int warps) {
  loaded.wait_full(step);
  if (params.k.dtype == DType::float8_e4m3) {
    widen_as<Element, __NV_E4M3, kKeys, kPanels>(tile, warp, warps);
  } else {
    widen_as<Element, __NV_E5M2, kKeys, kPanels>(tile, warp, warps);
  }
  fence_async_proxy();
  widened.publish(step);
}

template <class Element, TileShape kShape>
__device__ void widen_keys(const Params& params, PackedStorage<kShape>& shared, std::uint32_t step,
                           int warp, int warps) {
  widen_tile<Element, kShape.keys, kShape.wide_panels()>(
      params, shared.key_pipe, shared.widened_keys, step, shared.keys[shared.key_pipe.stage(step)],
      warp, warps);
}

/// Staged keys are wide already, so a warp's share of them begins past their end.
template <TileShape kShape>
__device__ int share_of(const Params& params, const Work& work, int warp) {
  return is_staged<kShape>(params, work) ? kShape.keys : warp;
}

template <class Element, TileShape kShape>
__device__ void widen_values(const Params& params, PackedStorage<kShape>& shared,
                             std::uint32_t step, int warp, int warps) {
  widen_tile<Element, kShape.keys, kShape.value_panels()>(
      params, shared.value_pipe, shared.widened_values, step,
      shared.values[shared.value_pipe.stage(step)], warp, warps);
}

template <class Element, TileShape kShape>
__device__ void run_widener(const Params& params, PackedStorage<kShape>& shared, int warp) {
  std::uint32_t step = 0;
  for (std::uint32_t item = 0;; ++item) {
    const Work& work = shared.wait_for_work(item);
    const int key_tiles = warp_uniform(work.key_tiles);
    if (key_tiles == 0) return;
    const int share = share_of<kShape>(params, work, warp);
#pragma unroll 1
    for (int tile = 0; tile < key_tiles; ++tile, ++step) {
      widen_keys<Element>(params, shared, step, share, kWideningWarps);
      if constexpr (!kShape.latent() && !kShape.thin())
        widen_values<Element>(params, shared, step, share, kWideningWarps);
    }
  }
}

}  // namespace regard::hopper
