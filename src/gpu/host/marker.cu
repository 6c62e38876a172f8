#include "gpu/host/marker.cuh"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

#include "gpu/host/bounds.hpp"
#include "gpu/schedule/marking.cuh"

namespace regard::gpu {
namespace {

constexpr int kThreads = 128;

bool can_read(const TensorView& mask) {
  return mask && mask.elements() != 0 && mask.strides[3] == 1;
}

/// Marking takes some microseconds, which a small call cannot win back. But it moves a window's
/// tiles, so an invariant call has it at any size.
bool pays(const Request& request, const Tile& tile) {
  constexpr double kFewestScores = 1 << 25;
  constexpr int kFewestKeyTiles = 4;
  const auto& [config, batch, tensors, validate] = request;
  // A plain tile would then load keys from behind its window.
  if (!tile.packed && batch.window.left != Window::kUnbounded) return false;
  if (batch.block_mask && batch.block_mask.elements() != 0) return true;
  if (!can_read(batch.mask)) return false;
  const std::int64_t keys = std::min(batch.mask.shape[3], batch.keys.max_length);
  const double scores = static_cast<double>(most_items(request, tile)) * tile.rows * keys;
  return config.batch_invariant || (keys > kFewestKeyTiles * tile.keys && scores > kFewestScores);
}

uint2 hiding_bytes(DType dtype) {
  const auto twice = [](std::uint32_t word) { return uint2{word, word}; };
  if (dtype == DType::float64) return std::bit_cast<uint2>(-HUGE_VAL);
  if (dtype == DType::float32) return twice(std::bit_cast<std::uint32_t>(-HUGE_VALF));
  return twice(dtype == DType::float16 ? 0xfc00fc00 : dtype == DType::bfloat16 ? 0xff80ff80 : 0);
}

int team_rows(const Tile& tile, const Job& job) { return tile.rows << (job.paired ? 1 : 0); }

}  // namespace

TileMarks plan_marks(const Request& request, const Tile& tile, const Job& job) {
  const Batch& batch = request.batch;
  TileMarks none{};
  none.otherwise =
      kSeen | (job.scores.mask ? kMasked : 0) | (job.block_mask.entries ? kBlocked : 0);
  if (request.config.use_sparse || !pays(request, tile)) return none;

  std::int64_t sequences = 1;
  std::int64_t head_parts = 1;
  std::int64_t row_tiles = 0;
  std::int64_t keys = batch.keys.tokens;
  const auto follow = [&](const TensorView& mask, BlockMaskSize entry) {
    if (mask.strides[0] != 0) sequences = batch.size;
    if (mask.strides[1] != 0) head_parts = job.head_parts;
    const auto covered = [&](int axis, std::int64_t size, std::int64_t most) {
      return std::min(std::min(mask.shape[axis], most) * size, most);
    };
    const std::int64_t rows =
        covered(2, entry.rows, batch.queries.tokens) * job.rows_per_token.value;
    if (mask.strides[2] != 0)
      row_tiles = std::max(row_tiles, divide_up(rows, team_rows(tile, job)));
    keys = covered(3, entry.keys, keys);
  };
  if (can_read(batch.mask)) follow(batch.mask, {1, 1});
  if (job.block_mask.entries) follow(batch.block_mask, batch.block_mask_size);
  row_tiles = std::max<std::int64_t>(row_tiles, 1);
  const std::int64_t columns = divide_up(keys, tile.keys);
  if (static_cast<double>(sequences * head_parts) * row_tiles * columns > kMostItems) return none;
  return {nullptr,
          static_cast<unsigned>(sequences),
          static_cast<unsigned>(head_parts),
          static_cast<unsigned>(row_tiles),
          static_cast<unsigned>(columns),
          none.otherwise};
}

Kernel marking_kernel() {
  return {reinterpret_cast<const void*>(marking_kernel<kThreads>), kThreads};
}

void make_marks(const Batch& batch, const Tile& tile, const Job& job, cudaStream_t stream,
                bool overlap) {
  Marking marking{.marks = job.marks,
                  .heads = job.heads / job.head_parts,
                  .rows = team_rows(tile, job),
                  .keys = tile.keys,
                  .rows_per_token = job.rows_per_token,
                  .blocks = job.block_mask};
  if (can_read(batch.mask)) {
    constexpr std::int64_t kChunk = sizeof(uint4);
    const Array& mask = marking.mask = job.scores.mask;
    marking.mask_queries = job.scores.mask_queries;
    marking.mask_keys = job.scores.mask_keys;
    marking.mask_end = job.scores.mask_end;
    marking.chunks = Divisor::of(static_cast<int>(tile.keys * mask.strides[3] / kChunk) +
                                 (job.scores.mask_aligned ? 0 : 1));
    marking.hidden = hiding_bytes(mask.dtype);
    marking.clear = mask.dtype == DType::boolean ? uint2{0x01010101, 0x01010101} : uint2{};
  }
  const int per_block = marking.mask ? kThreads / kWarpSize : kThreads;
  launch_kernel(marking_kernel(), marking,
                {grid_size(divide_up<std::int64_t>(job.marks.count(), per_block)), stream, overlap},
                "launching the kernel that marks hidden tiles");
}

}  // namespace regard::gpu
