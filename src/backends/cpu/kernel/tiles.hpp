// Finding a tile's keys and values in the caller's memory: dense, ragged or paged.
#pragma once

#include "backends/cpu/kernel/walk.hpp"

namespace regard::cpu::REGARD_ISA {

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
  Rows keys(int kv_head) const { return {tensors_->k, keys_, count(), kv_head}; }
  Rows values(int kv_head) const { return {tensors_->v, values_, count(), kv_head}; }

  Range live{};   // Empty past the last tile.
  Range slots{};  // With the padding.

 private:
  const Tensors* tensors_ = nullptr;
  const std::byte* keys_[kTileKeys];
  const std::byte* values_[kTileKeys];
};

}  // namespace regard::cpu::REGARD_ISA
