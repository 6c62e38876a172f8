// What is added to a tile's scores: `mask`, ALiBi, and -inf for each hidden key.
#pragma once

#include "backends/cpu/kernel/blocks.hpp"

namespace regard::cpu::REGARD_ISA {

/// Reads `count` of the mask's terms along its key axis, and writes whole vectors.
inline void read_mask(const TensorView& mask, const std::byte* from, int count, float* to) {
  const std::ptrdiff_t stride = mask.strides[3];
  if (mask.dtype == DType::boolean) return read_row<DType::boolean>(from, stride, count, to);
  if (mask.dtype != DType::float64) return read_row(mask.dtype, from, stride, count, to);
  constexpr double kLargest = std::numeric_limits<float>::max();
  for (int i = 0; i < count; ++i) {  // A finite term hides nothing, so it must stay finite.
    const auto term = load_as<double>(from + i * stride * size_of(DType::float64));
    to[i] = static_cast<float>(std::isinf(term) ? term : std::clamp(term, -kLargest, kLargest));
  }
}

/// Writes what a row adds to its scores of `slots`, in whole vectors: -inf for a hidden key.
inline void write_row_bias(const Walk& walk, int kv_head, const Row& row, Range slots,
                           float* bias) {
  const Batch& batch = walk.call.batch;
  const int head = walk.head(kv_head, row);
  const Range seen = row.visible.within(slots);
  const int begin = seen.empty() ? 0 : static_cast<int>(seen.begin - slots.begin);
  const int end = seen.empty() ? 0 : static_cast<int>(seen.end - slots.begin);
  const bool listed = walk.named_keys != nullptr;

  if (batch.mask) {
    const int run = listed ? 1 : end - begin;
    for (int i = begin; i < end; i += run) {
      const std::int64_t key = walk.key(slots.begin + i);
      read_mask(batch.mask, batch.mask.at(walk.sequence.index, head, row.query, key), run,
                bias + i);
    }
  }
  const float slope =
      batch.alibi_slopes ? static_cast<float>(alibi_slope(batch, walk.sequence.index, head)) : 0;
  const std::int64_t position = position_of(walk.sequence, row.query);
  for (int first = 0; first < slots.size(); first += kLanes) {
    const Ints index = lane_numbers() + first;
    Floats terms = batch.mask ? load(bias + first) : Floats{};
    if (batch.alibi_slopes) {
      Floats offsets =
          __builtin_convertvector(index, Floats) + static_cast<float>(slots.begin - position);
      for (int i = first; listed && i < std::min(end, first + kLanes); ++i) {
        offsets[i - first] = static_cast<float>(walk.key(slots.begin + i) - position);
      }
      terms -= slope * magnitude(offsets);
    }
    const Ints inside = bits_as<Words>(index - begin) < static_cast<std::uint32_t>(end - begin);
    store(bias + first, inside ? terms : splat(-kInfinity));
  }
}

/// Puts -inf in a row's bias for its keys in hidden blocks.
inline void hide_blocks(const Walk& walk, int kv_head, const Row& row, Range slots, float* bias) {
  const Batch& batch = walk.call.batch;
  const std::int64_t size = walk.named_keys != nullptr ? 1 : batch.block_mask_size.keys;
  const Range seen = row.visible.within(slots);
  for (std::int64_t slot = seen.begin; slot < seen.end;) {
    const std::int64_t end = std::min(slot - slot % size + size, seen.end);
    if (!block_is_visible(batch, walk.sequence.index, walk.head(kv_head, row), row.query,
                          walk.key(slot)))
      std::fill(bias + (slot - slots.begin), bias + (end - slots.begin), -kInfinity);
    slot = end;
  }
}

enum class Bias : std::uint8_t { none, some, all_hidden };

inline constexpr std::ptrdiff_t kBiasPitch = pitch_of(kTileKeys);

/// Writes `bias[row][slot]`, unless it is plain without looking that there is none.
inline Bias write_bias(const Walk& walk, int kv_head, const Panel& panel, Range slots,
                       float* bias) {
  const Batch& batch = walk.call.batch;
  const BlockRows blocks(walk, panel.rows, panel.count, kv_head);
  const Range seen = panel.seen_by_any.within(slots);
  if (blocks.hides_all(seen)) return Bias::all_hidden;
  const bool clear = blocks.hides_none(seen);
  if (clear && !batch.mask && !batch.alibi_slopes && panel.seen_by_all.covers(slots))
    return Bias::none;
  for (int i = 0; i < panel.count; ++i) {
    write_row_bias(walk, kv_head, panel.rows[i], slots, bias + i * kBiasPitch);
    if (!clear) hide_blocks(walk, kv_head, panel.rows[i], slots, bias + i * kBiasPitch);
  }
  if (!batch.mask) return Bias::some;

  Words from_zero{};
  Words from_hidden{};
  for (int i = 0; i < panel.count; ++i) {
    for (int first = 0; first < slots.size(); first += kLanes) {
      const auto terms = load<Words>(bias + i * kBiasPitch + first);
      from_zero |= terms;
      from_hidden |= terms ^ bits_as<std::uint32_t>(-kInfinity);
    }
  }
  if (!any(bits_as<Ints>(from_hidden))) return Bias::all_hidden;
  return any(bits_as<Ints>(from_zero)) ? Bias::some : Bias::none;
}

/// A hidden key's score is -inf even if its product was NaN.
inline void add_bias(float* scores, const float* bias, int count) {
  for (int i = 0; i < count; i += kLanes) {
    const Floats terms = load(bias + i);
    store(scores + i, terms == -kInfinity ? terms : load(scores + i) + terms);
  }
}

}  // namespace regard::cpu::REGARD_ISA
