#include <cstdint>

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
  const bool vectors = verbatim && row_bytes % kVectorBytes == 0 && has_aligned_rows(rows) &&
                       has_aligned_rows(cache);
  const int piece_bytes = vectors ? kVectorBytes : size_of(rows.dtype);
  Side side{Array::of(rows), Array::of(cache), Scale::of(scale),
            verbatim,        piece_bytes,      row_bytes / piece_bytes};
  if (vectors) side.rows.strides[2] = side.cache.strides[3] = kVectorBytes;
  return side;
}

__global__ void write_kv_kernel(const __grid_constant__ Params params) {
  admit_later_grids();
  const Side& side = params.sides[blockIdx.y];
  for (std::int64_t token = blockIdx.x; token < params.tokens; token += gridDim.x) {
    const std::int64_t slot = params.slots.index(params.slots.at(token));
    if (slot < 0 || slot >= params.capacity) continue;
    const std::int64_t block = slot / params.block_size;
    for (std::int64_t i = threadIdx.x; i < params.heads * side.pieces; i += kThreads) {
      const std::int64_t head = i / side.pieces;
      const std::int64_t piece = i - head * side.pieces;
      const std::byte* from = side.rows.at(token, head, piece);
      std::byte* to = side.cache.at(block, slot - block * params.block_size, head, piece);
      if (side.piece_bytes == kVectorBytes) {
        *reinterpret_cast<uint4*>(to) = *reinterpret_cast<const uint4*>(from);
      } else if (side.verbatim) {
        for (int byte = 0; byte < side.piece_bytes; ++byte) to[byte] = from[byte];
      } else {
        side.cache.store(to, side.rows.real(from) / side.scale.of_head(static_cast<int>(head)));
      }
    }
  }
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
  write_kv_kernel<<<grid_size(params.tokens, 2), kThreads, 0, stream>>>(params);
  check_cuda(cudaGetLastError(), "launching write_kv");
}

}  // namespace regard::gpu
