// What `block_mask` leaves of a run of keys, for some adjacent rows.
#pragma once

#include "backends/cpu/kernel/walk.hpp"

namespace regard::cpu::REGARD_ISA {

/// It counts every head of the KV heads' groups, for each query of the rows.
class BlockRows {
 public:
  BlockRows(const Walk& walk, const Row* rows, int count, int kv_head, int kv_heads = 1)
      : mask_(walk.call.batch.block_mask),
        size_(walk.call.batch.block_mask_size),
        sequence_(walk.sequence.index),
        applies_(mask_ && walk.named_keys == nullptr) {
    if (!applies_) return;
    const std::int64_t group = walk.call.group();
    heads_ = {kv_head * group,
              mask_.strides[1] == 0 ? kv_head * group + 1 : (kv_head + kv_heads) * group};
    rows_ = {rows[0].query / size_.rows, rows[count - 1].query / size_.rows + 1};
  }

  /// `keys`, less the aligned tiles of `tile_size` at its beginning that none of the rows sees.
  Range from_first_seen(Range keys, int tile_size) const {
    if (!applies_ || keys.empty()) return keys;
    const std::int64_t first = first_where(keys, true);
    if (first >= keys.end) return {keys.end, keys.end};
    return {std::max(keys.begin, first - first % tile_size), keys.end};
  }

  // With `indices` neither is known, and each key has to be looked up.
  bool hides_all(Range keys) const { return applies_ && first_where(keys, true) >= keys.end; }
  bool hides_none(Range keys) const {
    return !mask_ || (applies_ && first_where(keys, false) >= keys.end);
  }

 private:
  /// The first of the keys that is in such a block for some row, or else one past them.
  std::int64_t first_where(Range keys, bool visible) const {
    for (std::int64_t block = keys.begin / size_.keys; block * size_.keys < keys.end; ++block) {
      for (std::int64_t head = heads_.begin; head < heads_.end; ++head) {
        for (std::int64_t row = rows_.begin; row < rows_.end; ++row) {
          if ((*mask_.at(sequence_, head, row, block) != std::byte{0}) == visible)
            return std::max(block * size_.keys, keys.begin);
        }
      }
    }
    return keys.end;
  }

  const TensorView& mask_;
  BlockMaskSize size_;
  std::int64_t sequence_;
  bool applies_;
  Range heads_{};
  Range rows_{};  // Of blocks.
};

}  // namespace regard::cpu::REGARD_ISA
