// The kernel: a persistent grid whose blocks each take one item at a time through its keys.
// `Cores` supplies the loads and the products.
#pragma once

#include "backends/cuda/kernels.hpp"
#include "backends/cuda/tensor_cores.cuh"
#include "backends/cuda/wide_cores.cuh"
#include "gpu/attention/finish.cuh"
#include "gpu/attention/padding.cuh"
#include "gpu/attention/scores.cuh"
#include "gpu/attention/softmax.cuh"

namespace regard::cuda {

template <class Cores>
struct SharedStorage {
  static constexpr bool kMasks = Cores::kTile.support.masks();
  using Mask =
      std::conditional_t<kMasks, MaskRows<typename Cores::Element, Cores::kTile>, NoMaskRows>;

  typename Cores::Shared tiles;
  WorkSource<Cores::kTile> source;
  /// Last, so that a launch without a mask can leave them out.
  Mask masks[Cores::kShape.warps][Cores::kShape.strips];
};

template <class Cores>
__device__ void attend(const Job& job, SharedStorage<Cores>& shared, int warp) {
  constexpr TileShape kShape = Cores::kShape;
  using Softmax = OnlineSoftmax<typename Cores::Element, kShape.keys>;
  const PlacedWork& work = shared.source.work();
  const int first_row = kShape.wide() ? 0 : warp * kShape.warp_rows();
  const auto for_each_strip = [first_row](auto visit) {
#pragma unroll
    for (int strip = 0; strip < Cores::kShape.strips; ++strip)
      visit(strip, first_row + strip * kFragmentRows);
  };
  Cores cores(job, work, shared.tiles, warp);
  if (warp == 0) shared.source.look_ahead(job);
  const ScoreRules<Cores::kTile, kShape.warp_rows()> rules(job, work, first_row);
  const bool has_rows = first_row < warp_uniform(work.rows);
  const auto fetch_masks = [&](KeyTile tile) {
    for_each_strip(
        [&](int strip, int row) { shared.masks[warp][strip].fetch(job, work, row, tile); });
  };

  Softmax softmax[kShape.strips];
  Fragment<kShape.warp_channels()> output[kShape.strips] = {};
  for_each_strip([&](int strip, int /*row*/) { softmax[strip].reset(); });
  KeyTile tile = seen_tile<Cores::kTile>(job, work, warp_uniform(work.first_key));
  if (has_rows) fetch_masks(tile);
  KeyTile next{};
#pragma unroll 1
  for (bool more = true; more; tile = next) {
    typename Softmax::Scores scores[kShape.strips];
    typename Softmax::Weights weights[kShape.strips];
    next = seen_tile<Cores::kTile>(job, work, tile.first_key + kShape.keys);
    more = cores.score(scores, tile.first_key, next.first_key, has_rows);
    if (!has_rows) continue;
    if (!rules.leaves(tile)) {
      for_each_strip([&](int strip, int row) {
        rules.apply(scores[strip], row, tile, shared.masks[warp][strip]);
      });
    }
    if (more) fetch_masks(next);
    for_each_strip([&](int strip, int /*row*/) {
      softmax[strip].next_tile(scores[strip], rules.scale_log2(), weights[strip], output[strip],
                               !softmax[strip].settled() || rules.rising());
    });
    cores.mix(output, weights);
  }

  if (!has_rows) return;
  const int first_channel =
      work.first_channel + (kShape.wide() ? warp * kShape.warp_channels() : 0);
  for_each_strip([&](int strip, int row) {
    write_rows<typename Cores::Element, Cores::kTile>(job, work, row, first_channel, softmax[strip],
                                                      output[strip]);
  });
}

template <class Cores>
__global__ void __launch_bounds__(Cores::kShape.threads(), Cores::kShape.blocks_per_sm)
    attention_kernel(const __grid_constant__ Job job) {
  extern __shared__ __align__(16) std::byte shared_bytes[];
  // Hidden from the compiler, which would read it from a slow special register in the main loop.
  SharedAddress base = shared_address(shared_bytes);
  if (Cores::kShape.blocks_per_sm != 4)
    base = warp_uniform(base);  // Those have no register for it.
  auto& shared = *static_cast<SharedStorage<Cores>*>(__cvta_shared_to_generic(base));
  auto& source = shared.source;
  constexpr int kWarps = Cores::kShape.warps;
  // Found anew at each use, to save a register.
  const auto warp = [] {
    if constexpr (kWarps == 1) return 0;
    if constexpr (!Cores::kTile.scheduled) return warp_uniform(threadIdx.x / kWarpSize);
    // Dividing last keeps ptxas from holding the quotient, for which these have no room.
    return static_cast<int>(static_cast<unsigned>(warp_uniform(threadIdx.x)) / kWarpSize);
  };

  job.prefetch<Cores::kTile>();
  wait_for_earlier_grids();
  admit_later_grids();
  write_padding<sizeof(typename Cores::Element) == 2>(job, blockIdx.x * kWarps + warp(),
                                                      job.blocks * kWarps);
  if (warp() == 0) source.start(job);
  for (bool first = true;; first = false) {
    if (warp() == 0) source.advance(job, first);
    __syncthreads();
    if (source.work().key_tiles == 0) return;
    attend<Cores>(job, shared, warp());
    __syncthreads();
  }
}

template <class Cores>
MaskedKernel make_kernel() {
  using Shared = SharedStorage<Cores>;
  static_assert(sizeof(Shared) <= Cores::kShape.most_shared_bytes());
  return {{reinterpret_cast<const void*>(attention_kernel<Cores>), Cores::kShape.threads(),
           sizeof(Shared)},
          Shared::kMasks ? sizeof(Shared::masks) : 0};
}

/// Null for a tile of the other width of element.
template <class Element, std::size_t kIndex>
MaskedKernel kernel_at() {
  if constexpr ((kShapes[kIndex].kind == Kind::split) != std::is_same_v<Element, float>) {
    return {};
  } else if constexpr (kShapes[kIndex].wide()) {
    return make_kernel<WideCores<Element, kIndex>>();
  } else {
    return make_kernel<TensorCores<Element, kIndex>>();
  }
}

/// Each dtype instantiates this in a file of its own, to build in parallel.
template <class Element>
MaskedKernel listed_kernel(std::size_t index) {
  return [index]<std::size_t... kAll>(std::index_sequence<kAll...>) {
    return std::array{kernel_at<Element, kAll>()...}.at(index);
  }(std::make_index_sequence<kShapes.size()>{});
}

}  // namespace regard::cuda
