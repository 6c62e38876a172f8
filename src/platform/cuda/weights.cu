#include <cstdint>

#include "gpu/host/runtime.hpp"
#include "platform/cuda/weights.hpp"

namespace regard::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kBlocksOnACore = 4;

__global__ void read_weights(uint4* weights, std::int64_t count) {
  const std::int64_t threads = std::int64_t{gridDim.x} * kThreads;
  unsigned bits = 0;
#pragma unroll 4
  for (std::int64_t at = blockIdx.x * kThreads + threadIdx.x; at < count; at += threads) {
    const uint4 four = weights[at];
    bits |= four.x | four.y | four.z | four.w;
  }
  if (bits == ~0U) weights->x = 0;  // The reads need an effect, or the compiler drops them.
}

__global__ void end_layer(uint4* weights) { weights[threadIdx.x].x ^= 1U; }

}  // namespace

void load_rest_of_layer() {
  cudaFuncAttributes attributes{};
  check_cuda(cudaFuncGetAttributes(&attributes, read_weights), "loading the weights' kernel");
  check_cuda(cudaFuncGetAttributes(&attributes, end_layer), "loading the weights' kernel");
}

void launch_rest_of_layer(void* weights, std::size_t bytes, int cores, cudaStream_t stream) {
  auto* const vectors = static_cast<uint4*>(weights);
  const auto count = static_cast<std::int64_t>(bytes / sizeof(uint4));
  read_weights<<<cores * kBlocksOnACore, kThreads, 0, stream>>>(vectors, count);
  end_layer<<<1, kThreads, 0, stream>>>(vectors);
  check_cuda(cudaGetLastError(), "launching the weights' kernel");
}

}  // namespace regard::gpu
