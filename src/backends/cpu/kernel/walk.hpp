// A task's rows, and the keys that `causal`, `window`, `prefix_ranges` and `indices` leave them.
#pragma once

#include "backends/cpu/kernel/rows.hpp"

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
  const auto first = std::ranges::upper_bound(sequence.prefixes, position, {}, &Range::end);
  const auto past = std::ranges::upper_bound(sequence.prefixes, position, {}, &Range::begin);
  if (first < past) keys = keys.joined({first->begin, (past - 1)->end});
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
        query_starts_(scratch.query_starts),
        output_starts_(scratch.output_starts),
        group_(call.group()) {
    Row row{task.first_row / group_, static_cast<int>(task.first_row % group_)};
    for (int i = 0; i < task.rows; ++i) {
      if (i == 0 || row.member == 0) {
        row.visible = named_keys != nullptr
                          ? Range{0, list_named_keys(call, sequence, row.query, scratch.named_keys)}
                          : visible_keys(call, sequence, row.query);
      }
      const std::int64_t token = sequence.queries.start + row.query;
      scratch.rows[i] = row;
      scratch.query_starts[i] = call.tensors.q.at(sequence.index, token, row.member);
      scratch.output_starts[i] = call.tensors.out.at(sequence.index, token, row.member);
      slots = slots.joined(row.visible);
      if (++row.member == group_) row = {row.query + 1};
    }
    slots = slots.within(task.slots);
  }

  int head(int kv_head, const Row& row) const { return kv_head * group_ + row.member; }
  std::int64_t key(std::int64_t slot) const {
    return named_keys != nullptr ? named_keys[slot] : slot;
  }

  Rows queries(int kv_head) const {
    return {call.tensors.q, query_starts_, task.rows, kv_head * group_};
  }
  Rows outputs(int kv_head) const {
    return {call.tensors.out, output_starts_, task.rows, kv_head * group_};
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
  const std::byte* const* query_starts_;
  const std::byte* const* output_starts_;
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

}  // namespace regard::cpu::REGARD_ISA
