// Which keys a row sees, and what is added to its scores.
#pragma once

#include "backends/cpu/kernel/formats.hpp"

namespace regard::cpu::REGARD_ISA {

inline std::int64_t position_of(const Sequence& sequence, std::int64_t query) {
  return sequence.keys.length - sequence.queries.length + query;
}

/// The window and each prefix range that counts all hold the query, so together they are one range.
inline Range visible_keys(const Call& call, const Sequence& sequence, std::int64_t query) {
  const std::int64_t position = position_of(sequence, query);
  const std::int64_t left = call.batch.window.left;
  const std::int64_t right = call.config.causal ? 0 : call.batch.window.right;
  Range keys{left == Window::kUnbounded ? 0 : position - left,
             right == Window::kUnbounded ? sequence.keys.length : position + right + 1};
  const TensorView& ranges = call.batch.prefix_ranges;
  for (std::int64_t n = 0; ranges && n < ranges.shape[1]; ++n) {
    const Range prefix{index_at(ranges, sequence.index, n, 0),
                       index_at(ranges, sequence.index, n, 1)};
    if (prefix.covers({position, position + 1})) keys = keys.joined(prefix);
  }
  return keys.within({0, sequence.keys.length});
}

/// Lists the visible keys that `indices` names for a query, in order, each once. Returns how many.
inline std::int64_t list_named_keys(const Call& call, const Sequence& sequence, std::int64_t query,
                                    std::int64_t* keys) {
  const TensorView& indices = call.batch.indices;
  const Range visible = visible_keys(call, sequence, query);
  std::int64_t* end = keys;
  for (std::int64_t n = 0; n < indices.shape[2]; ++n) {
    const std::int64_t key = index_at(indices, sequence.index, sequence.queries.start + query, n);
    if (visible.begin <= key && key < visible.end) *end++ = key;
  }
  std::sort(keys, end);
  return std::unique(keys, end) - keys;
}

/// A task's rows and the keys that they walk.
class Walk {
 public:
  Walk(const Call& call, const Task& task, const Scratch& scratch)
      : call(call),
        task(task),
        sequence(*task.sequence),
        rows(scratch.rows),
        named_keys(call.batch.indices ? scratch.named_keys : nullptr),
        group_(call.group()) {
    Row row{task.first_row / group_, static_cast<int>(task.first_row % group_)};
    for (int i = 0; i < task.rows; ++i) {
      if (i == 0 || row.member == 0) {
        row.visible = named_keys != nullptr
                          ? Range{0, list_named_keys(call, sequence, row.query, scratch.named_keys)}
                          : visible_keys(call, sequence, row.query);
      }
      scratch.rows[i] = row;
      slots = slots.joined(row.visible);
      if (++row.member == group_) row = {row.query + 1};
    }
    slots = slots.within(task.slots);
  }

  int head(int kv_head, const Row& row) const { return kv_head * group_ + row.member; }
  std::int64_t key(std::int64_t slot) const {
    return named_keys != nullptr ? named_keys[slot] : slot;
  }

  const std::byte* query(int kv_head, const Row& row) const {
    return call.tensors.q.at(sequence.index, sequence.queries.start + row.query,
                             head(kv_head, row));
  }

  std::byte* output(int kv_head, const Row& row) const {
    return call.tensors.out.at(sequence.index, sequence.queries.start + row.query,
                               head(kv_head, row));
  }

  float scale(int kv_head) const {
    return static_cast<float>(call.batch.scale * scale_at(call.batch.k_scale, kv_head));
  }

  const Call& call;
  const Task& task;
  const Sequence& sequence;
  const Row* rows;
  const std::int64_t* named_keys;
  Range slots{};  // Those of the task that some row sees.

 private:
  int group_;
};

/// Adjacent rows of a task.
struct Panel {
  Panel() = default;
  Panel(const Walk& walk, int first, int count)
      : rows(walk.rows + first), count(count), seen_by_all(rows->visible) {
    for (int i = 0; i < count; ++i) {
      seen_by_any = seen_by_any.joined(rows[i].visible);
      seen_by_all = seen_by_all.within(rows[i].visible);
    }
  }

  const Row* rows = nullptr;
  int count = 0;
  Range seen_by_any{};
  Range seen_by_all{};
};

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
      batch.alibi_slopes ? static_cast<float>(real_at(batch.alibi_slopes, head)) : 0;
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

enum class Bias : std::uint8_t { none, some, all_hidden };

inline constexpr std::ptrdiff_t kBiasPitch = pitch_of(kTileKeys);

/// Writes `bias[row][slot]`, unless it is plain without looking that there is none.
inline Bias write_bias(const Walk& walk, int kv_head, const Panel& panel, Range slots,
                       float* bias) {
  const Batch& batch = walk.call.batch;
  if (!batch.mask && !batch.alibi_slopes && panel.seen_by_all.covers(slots)) return Bias::none;
  for (int i = 0; i < panel.count; ++i) {
    write_row_bias(walk, kv_head, panel.rows[i], slots, bias + i * kBiasPitch);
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
