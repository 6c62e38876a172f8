#include <algorithm>
#include <bit>
#include <cstdint>

#include "core/integers.hpp"
#include "core/strides.hpp"
#include "gpu/arch/memory.cuh"
#include "gpu/attention/array.cuh"
#include "gpu/host/runtime.hpp"
#include "platform/cuda/operations.hpp"

namespace regard::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kVectorBytes = sizeof(uint4);

/// Keys or values, and their cache.
struct Side {
  Array rows;
  Array cache;
  Scale scale;
  bool verbatim;        // Copied as it is, not converted.
  int piece_bytes;      // What one thread moves: a vector or one element.
  std::int64_t pieces;  // Of one head.
  int head_shift;       // A head has 2 to this power of a block's threads.
};

struct Params {
  Side sides[2];
  Array slots;
  std::int64_t tokens;
  std::int64_t heads;
  std::int64_t block_size;
  std::int64_t capacity;
};

Side make_side(const TensorView& rows, const TensorView& cache, const KvScale& scale) {
  const bool verbatim = rows.dtype == cache.dtype && scale.is_identity();
  const std::int64_t row_bytes = rows.shape[2] * size_of(rows.dtype);
  const bool narrows = is_fp8(cache.dtype) && size_of(rows.dtype) == 2;
  const bool vectors = (verbatim || narrows) && row_bytes % kVectorBytes == 0 &&
                       has_aligned_rows(rows) && has_aligned_rows(cache);
  const int piece_bytes = vectors ? kVectorBytes : size_of(rows.dtype);
  const std::int64_t pieces = row_bytes / piece_bytes;
  const auto head_shift = static_cast<int>(
      std::bit_width(static_cast<unsigned>(std::clamp<std::int64_t>(pieces, 1, kThreads) - 1)));
  Side side{Array::of(rows), Array::of(cache), Scale::of(scale), verbatim,
            piece_bytes,     pieces,           head_shift};
  if (vectors) {
    side.rows.strides[2] = kVectorBytes;
    side.cache.strides[3] = kVectorBytes / (narrows ? 2 : 1);
  }
  return side;
}

/// Eight 16-bit elements become fp8, as `Array::store` would make them.
__device__ uint2 narrowed(const Side& side, uint4 vector, float divisor) {
  const auto pair = [&](std::uint32_t two) -> std::uint32_t {
    const auto [low, high] =
        side.rows.dtype == DType::float16 ? unpack<__half>(two) : unpack<__nv_bfloat16>(two);
    return __nv_cvt_float2_to_fp8x2({low / divisor, high / divisor}, __NV_SATFINITE,
                                    side.cache.dtype == DType::float8_e4m3 ? __NV_E4M3 : __NV_E5M2);
  };
  return {pair(vector.x) | pair(vector.y) << 16U, pair(vector.z) | pair(vector.w) << 16U};
}

__device__ void move(const Params& params, const Side& side, std::int64_t token, int head,
                     int piece) {
  // The slot and the vector load together.
  const std::int64_t slot = params.slots.index(params.slots.at(token));
  const std::byte* from = side.rows.at(token, head, piece);
  const bool whole = side.piece_bytes == kVectorBytes;
  const uint4 vector = whole ? __ldcs(reinterpret_cast<const uint4*>(from)) : uint4{};
  if (slot < 0 || slot >= params.capacity) return;
  const std::int64_t block = slot / params.block_size;
  std::byte* to = side.cache.at(block, slot - block * params.block_size, head, piece);
  if (whole && side.verbatim) {
    *reinterpret_cast<uint4*>(to) = vector;
  } else if (whole) {
    *reinterpret_cast<uint2*>(to) = narrowed(side, vector, side.scale.of_head(head));
  } else if (side.verbatim) {
    for (int byte = 0; byte < side.piece_bytes; ++byte) to[byte] = from[byte];
  } else {
    side.cache.store(to, side.rows.real(from) / side.scale.of_head(head));
  }
}

__global__ void write_kv_kernel(const __grid_constant__ Params params) {
  admit_later_grids();
  wait_for_earlier_grids();
  const Side& side = params.sides[blockIdx.y];
  const auto thread = static_cast<int>(threadIdx.x);
#pragma unroll 1
  for (std::int64_t token = blockIdx.x; token < params.tokens; token += gridDim.x) {
#pragma unroll 1
    for (auto head = static_cast<int>(blockIdx.z * kThreads + thread) >> side.head_shift;
         head < params.heads; head += static_cast<int>(gridDim.z) * kThreads >> side.head_shift) {
#pragma unroll 1
      for (int piece = thread & ((1 << side.head_shift) - 1); piece < side.pieces;
           piece += kThreads)
        move(params, side, token, head, piece);
    }
  }
}

/// A thread waits for each of its loads in turn, so few tokens spread their heads over more blocks.
dim3 grid_of(const Params& params) {
  constexpr std::int64_t kEnoughBlocks = 1024;
  dim3 grid = grid_size(params.tokens, 2);
  const int shift = std::max(params.sides[0].head_shift, params.sides[1].head_shift);
  const std::int64_t useful = divide_up(params.heads << shift, kThreads);
  grid.z =
      static_cast<unsigned>(std::max<std::int64_t>(std::min(useful, kEnoughBlocks / grid.x), 1));
  return grid;
}

}  // namespace

void launch_write_kv(const CacheWrite& write, cudaStream_t stream) {
  const Params params{
      .sides = {make_side(write.k, write.k_cache, write.k_scale),
                make_side(write.v, write.v_cache, write.v_scale)},
      .slots = Array::of(write.slots),
      .tokens = write.k.shape[0],
      .heads = write.k.shape[1],
      .block_size = write.k_cache.shape[1],
      .capacity = write.k_cache.shape[0] * write.k_cache.shape[1],
  };
  const Kernel kernel{reinterpret_cast<const void*>(write_kv_kernel), kThreads};
  launch_kernel(kernel, params, {grid_of(params), stream, can_overlap(kernel)},
                "launching write_kv");
}

}  // namespace regard::gpu
