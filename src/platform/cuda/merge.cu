#include <cfloat>
#include <cmath>
#include <cstdint>

#include "gpu/attention/array.cuh"
#include "gpu/host/runtime.hpp"
#include "platform/cuda/operations.hpp"

namespace regard::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kLanesPerRow = 32;

struct Part {
  Array out;
  Array lse;
};

/// The parts travel as kernel arguments, which need no memory and are copied into a graph.
template <int kCapacity>
struct Params {
  Part parts[kCapacity];
  Part result;
  int count;
  TensorView::Extents shape;
};

template <int kCapacity>
__global__ void merge_kernel(const __grid_constant__ Params<kCapacity> params) {
  constexpr int kRows = kThreads / kLanesPerRow;
  const TensorView::Extents& shape = params.shape;
  const int lane = static_cast<int>(threadIdx.x) % kLanesPerRow;
  for (std::int64_t row = std::int64_t{blockIdx.x} * kRows + threadIdx.x / kLanesPerRow;
       row < shape[0] * shape[1] * shape[2]; row += std::int64_t{gridDim.x} * kRows) {
    const std::int64_t i = row / shape[2] / shape[1];
    const std::int64_t j = row / shape[2] % shape[1];
    const std::int64_t k = row % shape[2];
    const auto lse_of = [&](int n) {
      return *reinterpret_cast<const float*>(params.parts[n].lse.at(i, j, k));
    };
    float largest = -FLT_MAX;
    for (int n = 0; n < params.count; ++n) largest = fmaxf(largest, lse_of(n));
    float sum = 0;
    for (int n = 0; n < params.count; ++n) sum += expf(lse_of(n) - largest);
    if (lane == 0) *reinterpret_cast<float*>(params.result.lse.at(i, j, k)) = largest + logf(sum);

    for (std::int64_t channel = lane; channel < shape[3]; channel += kLanesPerRow) {
      float mixed = 0;
      for (int n = 0; n < params.count; ++n) {
        const Array& out = params.parts[n].out;
        const float weight = expf(lse_of(n) - largest);
        if (weight != 0) mixed += weight * out.real(out.at(i, j, k, channel));
      }
      params.result.out.store(params.result.out.at(i, j, k, channel), sum == 0 ? 0 : mixed / sum);
    }
  }
}

template <int kCapacity>
void launch(const Merge& merge, cudaStream_t stream) {
  const auto part_of = [](const Partial& part) {
    return Part{Array::of(part.out), Array::of(part.lse)};
  };
  Params<kCapacity> params{{}, part_of(merge.result), 0, merge.result.out.shape};
  for (const Partial& part : merge.parts) params.parts[params.count++] = part_of(part);
  const std::int64_t blocks =
      (merge.result.lse.elements() * kLanesPerRow + kThreads - 1) / kThreads;
  merge_kernel<<<grid_size(blocks), kThreads, 0, stream>>>(params);
  check_cuda(cudaGetLastError(), "launching merge");
}

}  // namespace

void launch_merge(const Merge& merge, cudaStream_t stream) {
  constexpr std::size_t kFew = 8;     // Small arguments launch sooner.
  constexpr std::size_t kMost = 256;  // A kernel's arguments hold 32 KB.
  if (merge.result.out.dtype == DType::float64) {
    fail<InvalidType>("outs[0] has dtype float64; a GPU merges float32, float16 and bfloat16");
  }
  if (merge.parts.size() > kMost) {
    fail("outs has ", merge.parts.size(), " parts; a GPU merges up to ", kMost, " in one call");
  }
  if (merge.parts.size() <= kFew) {
    launch<kFew>(merge, stream);
  } else {
    launch<kMost>(merge, stream);
  }
}

}  // namespace regard::gpu
