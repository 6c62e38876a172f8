#include "core/integers.hpp"
#include "gpu/arch/warp.cuh"
#include "gpu/host/runtime.hpp"
#include "outline/drawing.hpp"

namespace regard::outline {
namespace {

constexpr int kThreads = 128;

__device__ std::int64_t thread_rank() { return std::int64_t{blockIdx.x} * kThreads + threadIdx.x; }

__global__ void draw_outline(const __grid_constant__ Drawing drawing) {
  if (thread_rank() < drawing.entries()) drawing.draw(thread_rank());
}

/// Each lane looks at one row, and its warp clears those that are blind.
__global__ void clear_rows(uint4* out, std::int64_t chunks, const bool* blind, std::int64_t rows) {
  const std::int64_t row = thread_rank();
  unsigned lanes = __ballot_sync(gpu::kWholeWarp, row < rows && blind[row]);
  for (; lanes != 0; lanes &= lanes - 1) {
    uint4* cleared = out + (row - gpu::lane_index() + __ffs(static_cast<int>(lanes)) - 1) * chunks;
    for (std::int64_t chunk = gpu::lane_index(); chunk < chunks; chunk += gpu::kWarpSize)
      cleared[chunk] = {};
  }
}

dim3 grid_for(std::int64_t threads) {
  return gpu::grid_size(divide_up<std::int64_t>(threads, kThreads));
}

}  // namespace

void launch_draw(const Drawing& drawing, Stream stream) {
  const gpu::CurrentDevice current(drawing.outline.blind.device.index);
  draw_outline<<<grid_for(drawing.entries()), kThreads, 0, static_cast<cudaStream_t>(stream)>>>(
      drawing);
  gpu::check_cuda(cudaGetLastError(), "launching the kernel that outlines a batch");
}

void launch_clear(const TensorView& out, const TensorView& blind, Stream stream) {
  const gpu::CurrentDevice current(out.device.index);
  const std::int64_t chunks = out.shape[1] * size_of(out.dtype) / std::int64_t{sizeof(uint4)};
  clear_rows<<<grid_for(out.shape[0]), kThreads, 0, static_cast<cudaStream_t>(stream)>>>(
      static_cast<uint4*>(out.data), chunks, static_cast<const bool*>(blind.data), out.shape[0]);
  gpu::check_cuda(cudaGetLastError(), "launching the kernel that clears blind rows");
}

}  // namespace regard::outline
