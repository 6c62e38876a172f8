// The kernels of direct tiles: one or two warpgroups compute, and one warp follows the schedule.
#include <array>
#include <utility>

#include "backends/hopper/direct_loop.cuh"
#include "backends/hopper/kernels.hpp"
#include "backends/hopper/scheduler.cuh"
#include "gpu/attention/padding.cuh"

namespace regard::hopper {
namespace {

// Two warpgroups need more registers than they are launched with, and only a whole one can give
// any.
constexpr int kSchedulerRegisters = 56;
constexpr int kConsumerRegisters = 224;

constexpr int block_threads(TileShape shape) {
  return shape.warpgroups * kWarpgroupSize + (shape.warpgroups > 1 ? kWarpgroupSize : kWarpSize);
}

template <class Element, std::size_t kIndex>
__global__ void __launch_bounds__(block_threads(kShapes[kIndex]), kShapes[kIndex].blocks_per_sm)
    direct_kernel(const __grid_constant__ Params params) {
  constexpr TileShape kShape = kShapes[kIndex];
  using Shared = DirectStorage<kShape>;
  extern __shared__ __align__(1024) std::byte shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const int warp = warp_uniform(static_cast<int>(threadIdx.x / kWarpSize));

  if (warp == Shared::kConsumerWarps && elect_one()) shared.init();
  __syncthreads();
  if (warp >= Shared::kConsumerWarps) {
    if constexpr (kShape.warpgroups > 1) shrink_registers<kSchedulerRegisters>();
    if (warp != Shared::kConsumerWarps) return;
    wait_for_earlier_grids();
    admit_later_grids();
    return Scheduler<kShape>(params, shared).run();
  }
  if constexpr (kShape.warpgroups > 1) grow_registers<kConsumerRegisters>();
  params.prefetch<kTileOf<kShape>>();
  wait_for_earlier_grids();
  admit_later_grids();
  // The last blocks are the likeliest to have nothing else to do.
  write_padding(params, (gridDim.x - 1 - blockIdx.x) * Shared::kConsumerWarps + warp,
                gridDim.x * Shared::kConsumerWarps);
  DirectLoop<Element, kShape>(params, shared, warp).run();
  join_own_results(params, shared, warp);
}

template <class Element, std::size_t kIndex>
Kernel kernel_at() {
  if constexpr (constexpr TileShape kShape = kShapes[kIndex]; kShape.direct()) {
    static_assert(fits_shared_memory(kShape, sizeof(DirectStorage<kShape>)));
    return {reinterpret_cast<const void*>(direct_kernel<Element, kIndex>), block_threads(kShape),
            sizeof(DirectStorage<kShape>)};
  } else {
    return {};
  }
}

}  // namespace

Kernel listed_direct_kernel(DType dtype, std::size_t index) {
  return [=]<std::size_t... kAll>(std::index_sequence<kAll...>) {
    return dtype == DType::float16 ? std::array{kernel_at<__half, kAll>()...}.at(index)
                                   : std::array{kernel_at<__nv_bfloat16, kAll>()...}.at(index);
  }(std::make_index_sequence<kShapes.size()>{});
}

}  // namespace regard::hopper
