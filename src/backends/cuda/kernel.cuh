// The kernel: a persistent grid whose blocks each take one tile of rows at a time through its keys.
// `Cores` supplies the loads, products and stores.
#pragma once

#include "backends/cuda/epilogue.cuh"
#include "backends/cuda/kernels.hpp"
#include "backends/cuda/scores.cuh"
#include "backends/cuda/work.cuh"
#include "gpu/attention/padding.cuh"
#include "gpu/attention/softmax.cuh"

namespace regard::cuda {

template <class Cores>
struct SharedStorage {
  typename Cores::Shared tiles;
  WorkSource<Cores::kShape> source;
};

template <class Cores>
__device__ void attend(const Params& params, const Work& work, typename Cores::Shared& shared,
                       int warp) {
  constexpr TileShape kShape = Cores::kShape;
  using Softmax = gpu::OnlineSoftmax<typename Cores::Element>;
  Cores cores(params, work, shared, warp);

  const int first_row = warp * kShape.strips * kStripRows;
  const Row top = work.row(params, first_row);
  const Row bottom = work.row(params, first_row + kShape.strips * kStripRows - 1);
  const bool active = top.real;
  const KeyRange clear = params.visibility.band.seen_by_all(
      work.position(top.query), work.position(bottom.query), work.keys.length);
  const KeyRange columns = work.columns;

  Softmax softmax[kShape.strips];
  float output[kShape.strips][kShape.value_size / 2] = {};
#pragma unroll
  for (Softmax& rows : softmax) rows.reset();
#pragma unroll 1
  for (int column = columns.begin; column < columns.end; column += kShape.keys) {
    float scores[kShape.strips][kShape.keys / 2];
    cores.score(scores, column, active);
    if (!active) continue;
    typename Softmax::Register weights[kShape.strips][kShape.keys / 2 / Softmax::kPerRegister];
    if (kShape.general && params.options.any) {
#pragma unroll
      for (int strip = 0; strip < kShape.strips; ++strip) {
        apply_options(scores[strip], params, work, first_row + strip * kStripRows, column);
      }
    } else if (column < clear.begin || column + kShape.keys > clear.end) {
#pragma unroll
      for (int strip = 0; strip < kShape.strips; ++strip) {
        apply_band(scores[strip], params, work, first_row + strip * kStripRows, clear, column);
      }
    }
#pragma unroll
    for (int strip = 0; strip < kShape.strips; ++strip) {
      softmax[strip].next_tile(scores[strip], params.scale_log2, weights[strip], output[strip],
                               column == columns.begin);
    }
    cores.mix(output, weights);
  }
  cores.drain();
  if (!active) return;
#pragma unroll
  for (int strip = 0; strip < kShape.strips; ++strip) {
    finish_strip(output[strip], softmax[strip], params, work, first_row + strip * kStripRows);
  }
  if (work.cut.splits == 1) cores.store(output);
}

/// `Tile::Cores` names the cores: nvcc cannot launch a kernel with a struct as template argument.
template <class Tile>
__global__ void __launch_bounds__(Tile::Cores::kShape.threads(), Tile::Cores::kShape.blocks_per_sm)
    attention_kernel(const __grid_constant__ Params params) {
  using Cores = typename Tile::Cores;
  extern __shared__ __align__(16) std::byte shared_bytes[];
  auto& [tiles, source] = *reinterpret_cast<SharedStorage<Cores>*>(shared_bytes);
  constexpr int kWarps = Cores::kShape.warps;
  const int warp = kWarps == 1 ? 0 : gpu::warp_uniform(static_cast<int>(threadIdx.x) / kWarpSize);

  params.batch.prefetch();
  gpu::write_padding<Cores::kVectorRows>(params.batch,
                                         {params.out, params.lse, params.heads, params.value_size},
                                         blockIdx.x * kWarps + warp, gridDim.x * kWarps);
  if (warp == 0) source.start();
  for (bool first = true;; first = false) {
    if (warp == 0) source.advance(params, first);
    __syncthreads();
    if (!source.work().real) return;
    attend<Cores>(params, source.work(), tiles, warp);
    __syncthreads();
  }
}

template <class Tile>
Kernel make_kernel() {
  constexpr int kBytes = sizeof(SharedStorage<typename Tile::Cores>);
  static_assert(kBytes <= Tile::Cores::kMostSharedBytes);
  return {reinterpret_cast<const void*>(attention_kernel<Tile>), Tile::Cores::kShape, kBytes};
}

}  // namespace regard::cuda
