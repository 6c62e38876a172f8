// A task from start to finish: choose the kernel, walk the keys, write the results.
#pragma once

#include "backends/cpu/kernel/streamed.hpp"
#include "backends/cpu/kernel/tiled.hpp"

namespace regard::cpu::REGARD_ISA {

/// Keys are summed by tile, tiles by run, and then the runs, so that no float32 sum grows long.
inline constexpr std::int64_t kRunKeys = std::int64_t{64} * kTileKeys;

/// Adds the sink, normalises, and writes the row's output and log-sum-exp.
inline void finish(const Call& call, const Sequence& sequence, std::int64_t query, int kv_head,
                   int head, Sums sums) {
  double largest = sums.largest();
  double weight = sums.weight();
  double factor = scale_at(call.batch.v_scale, kv_head);
  if (call.batch.sinks) {
    const double sink = real_at(call.batch.sinks, head);
    const double top = std::max(largest, sink);
    const double rescale = std::exp(largest - top);
    weight = weight * rescale + std::exp(sink - top);
    factor *= rescale;
    largest = top;
  }
  const std::int64_t token = sequence.queries.start + query;
  const TensorView& out = call.tensors.out;
  write_row(out.dtype, sums.data, sums.weight() == 0 ? 0 : static_cast<float>(factor / weight),
            call.config.value_size, out.at(sequence.index, token, head), out.strides[3]);
  if (call.tensors.lse) {
    store_as(call.tensors.lse.at(sequence.index, token, head),
             static_cast<float>(largest + std::log(weight)));
  }
}

template <class Kernel>
void walk_keys(Kernel&& kernel, const Walk& walk, const Scratch& scratch) {
  const Task& task = walk.task;
  const Sequence& sequence = walk.sequence;
  const int size = walk.call.config.value_size;
  const Sums earlier{scratch.earlier, pitch_of(size)};
  const Range slots = walk.slots;
  for (std::int64_t start = slots.empty() ? 0 : slots.begin / kRunKeys * kRunKeys;;
       start += kRunKeys) {
    const bool first = start <= slots.begin || slots.empty();
    const bool last = start + kRunKeys >= slots.end || slots.empty();
    if (walk.call.failure.should_stop()) return;
    kernel.sum(slots.within({start, start + kRunKeys}));
    int place = 0;
    kernel.for_each_row([&](int kv_head, int index, Sums sums) {
      const Row& row = walk.rows[index];
      const Sums kept = earlier[place++];
      if (!first) fold(sums, kept, size);
      if (!last) {
        std::copy_n(sums.data, sums.pitch, kept.data);
      } else if (sequence.parts > 1) {
        const Sums partial = sequence.partials_of(kv_head, task.first_row + index)[task.part];
        std::copy_n(sums.data, sums.pitch, partial.data);
      } else {
        finish(walk.call, sequence, row.query, kv_head, walk.head(kv_head, row), sums);
      }
    });
    if (last) return;
  }
}

/// `Products` are the target's best, for the calls that they serve.
template <class Products>
void attend(const Call& call, const Task& task, const Scratch& scratch) {
  const Walk walk(call, task, scratch);
  if (task.sequence->streamed) return walk_keys(Streamed(walk, scratch), walk, scratch);
  for (int kv_head = task.first_kv_head; kv_head < task.first_kv_head + task.kv_heads; ++kv_head) {
    if (Products::serves(call.config)) {
      walk_keys(Tiled<Products>(walk, scratch, kv_head), walk, scratch);
    } else {
      walk_keys(Tiled<FloatProducts>(walk, scratch, kv_head), walk, scratch);
    }
  }
}

inline void merge(const Call& call, const Sequence& sequence, int kv_head, std::int64_t row) {
  const Sums parts = sequence.partials_of(kv_head, row);
  for (int part = 1; part < sequence.parts; ++part) {
    fold(parts, parts[part], call.config.value_size);
  }
  const int group = call.group();
  finish(call, sequence, row / group, kv_head, kv_head * group + static_cast<int>(row % group),
         parts);
}

}  // namespace regard::cpu::REGARD_ISA
