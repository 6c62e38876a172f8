// The kernels: up to four warpgroups compute, and the warps after them load.
#pragma once

#include <algorithm>

#include "backends/hopper/halved_loop.cuh"
#include "backends/hopper/kernels.hpp"
#include "backends/hopper/loader.cuh"
#include "backends/hopper/packed_loop.cuh"
#include "backends/hopper/plain_loop.cuh"
#include "backends/hopper/producer.cuh"
#include "backends/hopper/scheduler.cuh"
#include "backends/hopper/warming.cuh"
#include "gpu/attention/padding.cuh"

namespace regard::hopper {

/// Registers move only between whole warpgroups. A lone consumer of plain tiles needs none moved,
/// so its producer is a single warp, and more blocks fit an SM.
constexpr bool moves_registers(TileShape shape) { return shape.warpgroups > 1 || !shape.plain(); }

constexpr int block_threads(TileShape shape) {
  return shape.warpgroups * kWarpgroupSize + (moves_registers(shape) ? kWarpgroupSize : kWarpSize);
}

constexpr int producer_registers(TileShape shape) {
  return shape.plain() ? 32 : shape.masks || shape.wide_panels() == 3 ? 72 : 56;
}

inline constexpr int kMostRegisters = 248;

constexpr int registers_at_launch(TileShape shape) {
  constexpr int kQuarters = 4;  // Of an SM. Each has its own warps, and 512 registers a lane.
  const int warps = ceil_div(shape.blocks_per_sm * block_threads(shape) / kWarpSize, kQuarters);
  return std::min(512 / warps / 8 * 8, kMostRegisters);
}

/// What each consumer thread can have once the producer's warpgroup has given up the rest.
constexpr int consumer_registers(TileShape shape) {
  const int left = (shape.warpgroups + 1) * registers_at_launch(shape) - producer_registers(shape);
  return std::min(left / shape.warpgroups / 8 * 8, kMostRegisters);
}

template <TileShape kShape>
__device__ void prefetch_maps(const Params& params) {
  const Maps& maps = params.maps;
  if constexpr (kShape.wide_panels() != 0) tma_prefetch_map(maps.keys.wide);
  if constexpr (kShape.narrow_panel() != 0) tma_prefetch_map(maps.keys.narrow);
  if constexpr (!kShape.latent()) tma_prefetch_map(maps.values);
  if constexpr (kShape.plain()) {
    if constexpr (kShape.wide_panels() != 0) tma_prefetch_map(maps.queries.wide);
    if constexpr (kShape.narrow_panel() != 0) tma_prefetch_map(maps.queries.narrow);
    tma_prefetch_map(maps.out);
  }
}

/// `warp` counts within the producer's warpgroup.
template <class Element, TileShape kShape>
__device__ __forceinline__ void produce(const Params& params, SharedStorage<kShape>& shared,
                                        int warp) {
  if constexpr (kShape.plain()) {
    if (warp == 0) Producer<kShape>(params, shared).run();
  } else if (warp == 0) {
    Scheduler<kShape>(params, shared).run();
  } else if (warp <= params.loaders) {
    Loader<kShape>(params, shared, warp - 1).run();
  } else if (params.fp8 && !kShape.latent()) {
    run_widener<Element, kShape>(params, shared, warp - 2);
  }
}

template <class Element, TileShape kShape>
__device__ __forceinline__ void consume(const Params& params, SharedStorage<kShape>& shared,
                                        int warp) {
  if constexpr (kShape.plain()) {
    run_plain_loop<Element, kShape>(params, shared, warp);
  } else if constexpr (kShape.halved()) {
    HalvedLoop<Element, kShape>(params, shared, warp).run();
  } else {
    run_packed_loop<Element, kShape>(params, shared, warp);
    if constexpr (kShape.thin()) join_own_results(params, shared, warp);
  }
}

template <class Element, std::size_t kIndex>
__global__ void __maxnreg__(registers_at_launch(kShapes[kIndex]))
    attention_kernel(const __grid_constant__ Params params) {
  constexpr TileShape kShape = kShapes[kIndex];
  using Shared = SharedStorage<kShape>;

  extern __shared__ __align__(1024) std::byte shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const int warp = warp_uniform(static_cast<int>(threadIdx.x / kWarpSize));

  const bool paired = TeamOf<kShape>(params).paired;

  if (warp == Shared::kConsumerWarps && elect_one()) {
    if (kShape.plain() || params.box_keys != 0) prefetch_maps<kShape>(params);
    shared.init(params);
    fence_async_proxy();
  }
  params.prefetch<kTileOf<kShape>>();
  if (paired) {
    cluster_sync();
  } else {
    __syncthreads();
  }
  if constexpr (kShape.thin() || kShape.halved()) {
    if (warp < Shared::kConsumerWarps && params.warming.slots != 0)
      warm_cache(params, blockIdx.x * Shared::kConsumerWarps + warp);
  }
  wait_for_earlier_grids();
  admit_later_grids();

  if (warp >= Shared::kConsumerWarps) {
    if constexpr (moves_registers(kShape)) shrink_registers<producer_registers(kShape)>();
    produce<Element, kShape>(params, shared, warp - Shared::kConsumerWarps);
  } else {
    if constexpr (moves_registers(kShape)) grow_registers<consumer_registers(kShape)>();
    write_padding(params, blockIdx.x * Shared::kConsumerWarps + warp,
                  gridDim.x * Shared::kConsumerWarps);
    consume<Element, kShape>(params, shared, warp);
    if (paired) cluster_sync();  // Each block's barriers must outlive the other's arrivals.
  }
}

template <class Element, std::size_t kIndex>
Kernel make_kernel() {
  constexpr TileShape kShape = kShapes[kIndex];
  if constexpr (kShape.direct()) {
    return {};
  } else {
    constexpr int kBytes = sizeof(SharedStorage<kShape>);
    static_assert(fits_shared_memory(kShape, kBytes));
    return {reinterpret_cast<const void*>(attention_kernel<Element, kIndex>), block_threads(kShape),
            kBytes};
  }
}

/// Each dtype instantiates this in a file of its own, to build in parallel.
template <class Element>
Kernel listed_kernel(std::size_t index) {
  return [index]<std::size_t... kAll>(std::index_sequence<kAll...>) {
    return std::array{make_kernel<Element, kAll>()...}.at(index);
  }(std::make_index_sequence<kShapes.size()>{});
}

}  // namespace regard::hopper
