// A block is pieces of a head by heads by tokens, so no index needs a division. A thread reads its
// piece's angles once, and turns that piece in several heads of q and k.
#include <algorithm>
#include <cstdint>

#include "core/integers.hpp"
#include "gpu/host/runtime.hpp"
#include "platform/cuda/angles.cuh"
#include "platform/cuda/operations.hpp"

namespace regard::gpu {
namespace {

constexpr std::int64_t kThreads = 256;
constexpr int kResidentBlocks = 4;  // Or hoisted addresses take the registers of half the threads.
constexpr std::int64_t kMostTokens = 64;  // CUDA's limit on a block's third axis.
constexpr int kHeadsInFlight = 2;         // Of q and of k; enough loads to cover their latency.

/// Queries or keys, and their result.
struct Side {
  Array in;
  Array out;
  std::int64_t heads;
};

struct Params {
  Side sides[2];
  Array cos;
  Array sin;
  std::int64_t batch;
  std::int64_t tokens;
  std::int64_t heads;  // Of the side that has more.
  std::int64_t size;
  std::int64_t pairs;
  bool interleaved;
};

/// Turns the `kWidth` pairs from `pair` on, in this thread's heads.
template <class T, int kWidth>
__device__ void turn_piece(const Params& params, std::int64_t batch, std::int64_t token,
                           std::int64_t pair) {
  using Bits = Word<T, kWidth>;
  Angles<T, kWidth> angles;
  angles.read(params.cos, params.cos.at(batch, token, pair), params.sin,
              params.sin.at(batch, token, pair), 2);
  const std::int64_t first = params.interleaved ? 2 * pair : pair;
  const std::int64_t second = first + (params.interleaved ? kWidth : params.pairs);

  for (std::int64_t base = threadIdx.y; base < params.heads; base += kHeadsInFlight * blockDim.y) {
    // All loads come first, since the compiler must assume that a store changes the input.
    Bits words[2 * kHeadsInFlight][2] = {};
#pragma unroll
    for (int n = 0; n < 2 * kHeadsInFlight; ++n) {
      const Side& side = params.sides[n % 2];
      const std::int64_t head = base + n / 2 * blockDim.y;
      if (head >= side.heads) continue;
      words[n][0] = word_at<Bits>(side.in.at(batch, token, head, first));
      words[n][1] = word_at<Bits>(side.in.at(batch, token, head, second));
    }
#pragma unroll
    for (int n = 0; n < 2 * kHeadsInFlight; ++n) {
      const Side& side = params.sides[n % 2];
      const std::int64_t head = base + n / 2 * blockDim.y;
      if (head >= side.heads) continue;
      angles.turn(words[n], params.interleaved);
      word_at<Bits>(side.out.at(batch, token, head, first)) = words[n][0];
      word_at<Bits>(side.out.at(batch, token, head, second)) = words[n][1];
    }
  }
}

/// Copies the elements that do not turn, unless they are already in place.
template <class T, int kWidth>
__device__ void copy_rest(const Params& params, std::int64_t batch, std::int64_t token) {
  using Bits = Word<T, kWidth>;
  for (std::int64_t column = 2 * params.pairs + threadIdx.x * kWidth; column < params.size;
       column += blockDim.x * kWidth) {
    for (const Side& side : params.sides) {
      if (side.in.data == side.out.data) continue;
      for (std::int64_t head = threadIdx.y; head < side.heads; head += blockDim.y) {
        word_at<Bits>(side.out.at(batch, token, head, column)) =
            word_at<Bits>(side.in.at(batch, token, head, column));
      }
    }
  }
}

template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    rotary_kernel(const __grid_constant__ Params params) {
  for (std::int64_t batch = blockIdx.y; batch < params.batch; batch += gridDim.y) {
    for (std::int64_t token = std::int64_t{blockIdx.x} * blockDim.z + threadIdx.z;
         token < params.tokens; token += std::int64_t{gridDim.x} * blockDim.z) {
      for (std::int64_t pair = threadIdx.x * kWidth; pair < params.pairs;
           pair += blockDim.x * kWidth) {
        turn_piece<T, kWidth>(params, batch, token, pair);
      }
      copy_rest<T, kWidth>(params, batch, token);
    }
  }
}

template <class T, int kWidth>
void launch(const Params& params, cudaStream_t stream) {
  const std::int64_t pieces = std::min(params.pairs / kWidth, kThreads);
  const std::int64_t heads = std::min(divide_up(params.heads, kHeadsInFlight), kThreads / pieces);
  const std::int64_t tokens = std::min({params.tokens, kThreads / (pieces * heads), kMostTokens});
  const dim3 block(static_cast<unsigned>(pieces), static_cast<unsigned>(heads),
                   static_cast<unsigned>(tokens));
  const dim3 grid = grid_size(divide_up(params.tokens, tokens), params.batch);
  rotary_kernel<T, kWidth><<<grid, block, 0, stream>>>(params);
  check_cuda(cudaGetLastError(), "launching rotary");
}

template <class T>
void launch_widest(const Params& params, bool vector_rows, cudaStream_t stream) {
  constexpr int kWidth = kVectorBytes / sizeof(T);
  if (vector_rows && params.pairs % kWidth == 0 && params.size % kWidth == 0) {
    launch<T, kWidth>(params, stream);
  } else {
    launch<T, 1>(params, stream);
  }
}

}  // namespace

void launch_rotary(const Rotation& rotation, cudaStream_t stream) {
  const TensorView& q = rotation.q;
  const TensorView& k = rotation.k;
  const Params params{
      .sides = {{Array::of(q), Array::of(rotation.q_out), q.shape[2]},
                {Array::of(k), Array::of(rotation.k_out), k.shape[2]}},
      .cos = Array::of(rotation.cos),
      .sin = Array::of(rotation.sin),
      .batch = q.shape[0],
      .tokens = q.shape[1],
      .heads = std::max(q.shape[2], k.shape[2]),
      .size = q.shape[3],
      .pairs = rotation.cos.shape[2],
      .interleaved = rotation.interleaved,
  };
  const bool vector_rows = has_vector_rows(q) && has_vector_rows(k) &&
                           has_vector_rows(rotation.q_out) && has_vector_rows(rotation.k_out);
  switch (q.dtype) {
    case DType::float64:
      return launch_widest<double>(params, vector_rows, stream);
    case DType::float16:
      return launch_widest<__half>(params, vector_rows, stream);
    case DType::bfloat16:
      return launch_widest<__nv_bfloat16>(params, vector_rows, stream);
    default:
      return launch_widest<float>(params, vector_rows, stream);
  }
}

}  // namespace regard::gpu
