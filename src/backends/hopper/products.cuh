// The two matrix products of one warpgroup on one key tile. Both only start the work.
#pragma once

#include <cstdint>

#include "backends/hopper/storage.cuh"
#include "gpu/arch/wgmma.cuh"

namespace regard::hopper {

/// scores = Q Kᵀ, for the 64 queries of `warpgroup`.
template <class Element, TileShape kShape>
__device__ void start_scores(Fragment<kShape.stored_keys()>& scores, SharedAddress queries,
                             int warpgroup, SharedAddress keys) {
  constexpr int kStepBytes = kWgmmaDepth * kElementBytes;
  const auto multiply_panel = [&]<int kChannels>(int panel) {
    constexpr int kRowBytes = kChannels * kElementBytes;
    const SharedAddress own_queries = queries + warpgroup * kRowsPerWarpgroup * kRowBytes;
    const int ahead = panel * kWideBytes;  // Of each row, in the panels before this one.
#pragma unroll
    for (int offset = 0; offset < min(kRowBytes, kShape.depth() * kElementBytes - ahead);
         offset += kStepBytes) {
      wgmma_shared<Element>(
          scores.elements,
          matrix_descriptor<kRowBytes>(own_queries, kShape.stored_rows() * ahead + offset),
          matrix_descriptor<kRowBytes>(keys, kShape.stored_keys() * ahead + offset),
          panel + offset != 0);
    }
  };
  wgmma_fence();
#pragma unroll
  for (int panel = 0; panel < kShape.wide_panels(); ++panel) {
    multiply_panel.template operator()<kWideChannels>(panel);
  }
  if constexpr (kShape.narrow_panel() != 0) {
    multiply_panel.template operator()<kShape.narrow_panel()>(kShape.wide_panels());
  }
  wgmma_commit();
}

/// output = P V, or output += P V.
template <class Element, TileShape kShape>
__device__ void start_output(Fragment<kShape.own_channels()>& output,
                             const PackedFragment<Element, kShape.keys>& weights,
                             SharedAddress values, bool accumulate) {
  constexpr int kRowBytes = kShape.value_panel * kElementBytes;
  constexpr int kPanelBytes = TileSizes<kShape>::kValuePanelBytes;
  pin(output.elements);
  wgmma_fence();
#pragma unroll
  for (int key = 0; key < kShape.keys; key += kWgmmaDepth) {
    wgmma_registers<Element>(output.elements, weights.block(key),
                             matrix_descriptor<kRowBytes, kPanelBytes>(values, key * kRowBytes),
                             accumulate || key != 0);
  }
  wgmma_commit();
}

}  // namespace regard::hopper
