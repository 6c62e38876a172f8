// The kernel: one warp loads, and up to four warpgroups compute.
#pragma once

#include "backends/hopper/consumer.cuh"
#include "backends/hopper/kernels.hpp"
#include "backends/hopper/producer.cuh"
#include "device/padding.cuh"

namespace regard::hopper {

/// Registers move only between whole warpgroups. A lone consumer needs none moved, so its producer
/// is a single warp, and more blocks fit an SM.
constexpr int block_threads(TileShape shape) {
  return shape.warpgroups * device::kWarpgroupSize +
         (shape.warpgroups == 1 ? device::kWarpSize : device::kWarpgroupSize);
}

/// What each consumer thread can have once the producer's warpgroup has given up the rest.
constexpr int consumer_registers(TileShape shape, int producer_registers) {
  constexpr int kRegistersPerSm = 65536;
  const int at_launch = kRegistersPerSm / shape.blocks_per_sm / block_threads(shape) / 8 * 8;
  return ((shape.warpgroups + 1) * at_launch - producer_registers) / shape.warpgroups / 8 * 8;
}

/// The shape comes as `Tile::kShape`: nvcc cannot launch a kernel with a struct as template
/// argument.
template <class Element, class Tile>
__global__ void __launch_bounds__(block_threads(Tile::kShape), Tile::kShape.blocks_per_sm)
    attention_kernel(const __grid_constant__ Params params) {
  constexpr TileShape kShape = Tile::kShape;
  using Shared = SharedStorage<kShape>;

  constexpr int kProducerRegisters = 32;

  extern __shared__ __align__(1024) std::byte shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const int warp = device::warp_uniform(static_cast<int>(threadIdx.x) / device::kWarpSize);

  if (warp == Shared::kConsumerWarps && device::elect_one()) {
    if constexpr (kShape.wide_panels() != 0) {
      device::tma_prefetch_map(params.maps.queries.wide);
      device::tma_prefetch_map(params.maps.keys.wide);
    }
    if constexpr (kShape.narrow_panel() != 0) {
      device::tma_prefetch_map(params.maps.queries.narrow);
      device::tma_prefetch_map(params.maps.keys.narrow);
    }
    device::tma_prefetch_map(params.maps.values);
    device::tma_prefetch_map(params.maps.out);
    shared.query_pipe.init(Shared::kConsumerWarps);
    shared.key_pipe.init(Shared::kConsumerWarps);
    shared.value_pipe.init(Shared::kConsumerWarps);
    device::fence_async_proxy();
  }
  params.batch.prefetch();
  __syncthreads();
  device::wait_for_earlier_grids();
  device::admit_later_grids();

  if (warp >= Shared::kConsumerWarps) {
    if constexpr (kShape.warpgroups > 1) device::shrink_registers<kProducerRegisters>();
    if (warp == Shared::kConsumerWarps) {
      Producer<kShape, TilePerHead<kShape>, ConsecutiveKeys<kShape>>(params, shared).run();
    }
  } else {
    if constexpr (kShape.warpgroups > 1) {
      device::grow_registers<consumer_registers(kShape, kProducerRegisters)>();
    }
    device::write_padding(params.batch, {params.out, params.lse, params.heads, params.head_size},
                          blockIdx.x * Shared::kConsumerWarps + warp,
                          gridDim.x * Shared::kConsumerWarps);
    Consumer<Element, kShape> consumer(params, shared, warp);
    consumer.run();
  }
}

template <class Element, class Tile>
Kernel make_kernel() {
  constexpr TileShape kShape = Tile::kShape;
  constexpr int kSharedBytesPerSm = 228 * 1024;
  constexpr int kReservedPerBlock = 1024;
  constexpr int kBytes = SharedStorage<kShape>::bytes();
  static_assert(kShape.blocks_per_sm * (kBytes + kReservedPerBlock) <= kSharedBytesPerSm);
  return {reinterpret_cast<const void*>(attention_kernel<Element, Tile>), kShape,
          block_threads(kShape), kBytes};
}

}  // namespace regard::hopper
