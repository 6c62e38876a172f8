// The kernel: a persistent grid whose blocks each take one item at a time through its keys.
// `Cores` supplies the loads and the products.
#pragma once

#include "backends/cuda/tensor_cores.cuh"
#include "gpu/attention/blocks.cuh"
#include "gpu/attention/finish.cuh"
#include "gpu/attention/padding.cuh"
#include "gpu/attention/scores.cuh"
#include "gpu/attention/softmax.cuh"
#include "gpu/host/runtime.hpp"

namespace regard::cuda {

template <class Cores>
struct SharedStorage {
  typename Cores::Shared tiles;
  WorkSource<Cores::kTile> source;
};

template <class Cores>
__device__ void attend(const Job& job, const PlacedWork& work, typename Cores::Shared& shared,
                       int warp) {
  constexpr TileShape kShape = Cores::kShape;
  using Softmax = OnlineSoftmax<typename Cores::Element, kShape.keys>;
  const int first_row = warp * kShape.warp_rows();
  const auto for_each_strip = [first_row](auto visit) {
#pragma unroll
    for (int strip = 0; strip < Cores::kShape.strips; ++strip)
      visit(strip, first_row + strip * kFragmentRows);
  };
  Cores cores(job, work, shared, warp);
  const ScoreRules<Cores::kTile, kShape.warp_rows()> rules(job, work, first_row);
  const bool has_rows = first_row < warp_uniform(work.rows);

  Softmax softmax[kShape.strips];
  Fragment<kShape.value_size> output[kShape.strips] = {};
  for_each_strip([&](int strip, int /*row*/) { softmax[strip].reset(); });
  int first_key = warp_uniform(work.first_key);
  int next_key = 0;
#pragma unroll 1
  for (bool more = true; more; first_key = next_key) {
    typename Softmax::Scores scores[kShape.strips];
    typename Softmax::Weights weights[kShape.strips];
    next_key = next_seen_tile<Cores::kTile>(job, work, first_key + kShape.keys);
    more = cores.score(scores, first_key, next_key, has_rows);
    if constexpr (Cores::kTile.support.has(Feature::block_mask))
      next_key = warp_uniform(next_key);  // There is no ordinary register for it.
    if (!has_rows) continue;
    if (!rules.leaves(first_key))
      for_each_strip([&](int strip, int row) { rules.apply(scores[strip], row, first_key); });
    for_each_strip([&](int strip, int /*row*/) {
      softmax[strip].next_tile(scores[strip], rules.scale_log2(), weights[strip], output[strip],
                               !softmax[strip].settled() || rules.rising());
    });
    cores.mix(output, weights);
  }

  if (!has_rows) return;
  for_each_strip([&](int strip, int row) {
    write_rows<typename Cores::Element, Cores::kTile>(job, work, row, work.first_channel,
                                                      softmax[strip], output[strip]);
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
  auto& [tiles, source] = *static_cast<SharedStorage<Cores>*>(__cvta_shared_to_generic(base));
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
  write_padding<Cores::kShape.kind != Kind::floats>(job, blockIdx.x * kWarps + warp(),
                                                    job.blocks * kWarps);
  if (warp() == 0) source.start(job);
  for (bool first = true;; first = false) {
    if (warp() == 0) source.advance(job, first);
    __syncthreads();
    if (source.work().key_tiles == 0) return;
    attend<Cores>(job, source.work(), tiles, warp());
    __syncthreads();
  }
}

template <class Cores>
Kernel make_kernel() {
  constexpr int kBytes = sizeof(SharedStorage<Cores>);
  static_assert(kBytes <= Cores::kMostSharedBytes);
  return {reinterpret_cast<const void*>(attention_kernel<Cores>), Cores::kShape.threads(), kBytes};
}

/// Each dtype instantiates this in a file of its own, to build in parallel.
template <class Element>
Kernel listed_kernel(std::size_t index) {
  return [index]<std::size_t... kAll>(std::index_sequence<kAll...>) {
    return std::array{make_kernel<TensorCores<Element, kAll>>()...}.at(index);
  }(std::make_index_sequence<kShapes.size()>{});
}

}  // namespace regard::cuda
