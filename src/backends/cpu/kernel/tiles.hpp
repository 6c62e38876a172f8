// Finding a tile's keys and values in the caller's memory: dense, ragged or paged.
#pragma once

#include "backends/cpu/kernel/masks.hpp"

namespace regard::cpu::REGARD_ISA {

/// The rows of k or v for one KV head.
struct TileRows {
  const std::byte* const* starts;  // Under KV head 0.
  std::ptrdiff_t head_offset;
  std::ptrdiff_t stride;  // In elements.
  DType dtype;
  int size;

  const std::byte* operator[](int i) const { return starts[i] + head_offset; }
};

/// Converts `count` rows to float32.
inline void read_rows(const TileRows& rows, int count, float* to, std::ptrdiff_t pitch) {
  with_format(rows.dtype, [&](auto format) {
    for (int i = 0; i < count; ++i) {
      read_row<format()>(rows[i], rows.stride, rows.size, to + i * pitch);
    }
  });
}

class Tile {
 public:
  /// Takes the slots of `wanted` that lie in the same aligned block of `size` as its first, and
  /// pads both ends to a multiple of `step`. Padding repeats the nearest wanted key, so that no
  /// other memory and no other entry of the block table is read.
  void locate(const Walk& walk, Range wanted, int size, int step) {
    live = wanted.within({wanted.begin, wanted.begin - wanted.begin % size + size});
    if (live.empty()) return;
    slots = {live.begin - live.begin % step, round_up<std::int64_t>(live.end, step)};
    tensors_ = &walk.call.tensors;
    const TensorView& table = walk.call.batch.block_table;
    const std::int64_t block_size = tensors_->k.shape[1];
    Range block{};  // The positions in the block last looked up.
    std::int64_t outer = walk.sequence.index;
    std::int64_t shift = walk.sequence.keys.start;
    for (int i = 0; i < count(); ++i) {
      const std::int64_t key = walk.key(std::clamp(slots.begin + i, live.begin, live.end - 1));
      if (table && key >= block.end) {
        const std::int64_t entry = key / block_size;
        block = {entry * block_size, (entry + 1) * block_size};
        outer = index_at(table, walk.sequence.index, entry);
        shift = -block.begin;
      }
      keys_[i] = tensors_->k.at(outer, key + shift);
      values_[i] = tensors_->v.at(outer, key + shift);
    }
  }

  int count() const { return static_cast<int>(slots.size()); }
  TileRows keys(int kv_head) const { return rows(tensors_->k, keys_, kv_head); }
  TileRows values(int kv_head) const { return rows(tensors_->v, values_, kv_head); }

  Range live{};   // Empty past the last tile.
  Range slots{};  // With the padding.

 private:
  static TileRows rows(const TensorView& tensor, const std::byte* const* starts, int kv_head) {
    return {starts, kv_head * tensor.strides[2] * size_of(tensor.dtype), tensor.strides[3],
            tensor.dtype, static_cast<int>(tensor.shape[3])};
  }

  const Tensors* tensors_ = nullptr;
  const std::byte* keys_[kTileKeys];
  const std::byte* values_[kTileKeys];
};

}  // namespace regard::cpu::REGARD_ISA
