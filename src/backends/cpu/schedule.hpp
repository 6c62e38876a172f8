// Cuts a batch into tasks, afresh at every run.
//
// Two choices change a result's bits: the kernel, and where the keys are split. Both follow from
// the sequence's own lengths and the model's shape alone. How rows and heads are dealt out changes
// no bits, so that may follow the rest of the batch and the number of threads.
#pragma once

#include <cstdint>
#include <span>

#include "backends/cpu/scratch.hpp"
#include "backends/cpu/task.hpp"

namespace regard::cpu {

/// A sequence's tasks: each part, for each block of KV heads, for each block of each strip.
/// A strip is the rows that walk one list of keys: all of them or, with `indices`, one query's.
struct Division {
  Sequence sequence{};
  std::int64_t strip_rows = 0;
  std::int64_t first_slot = 0;
  std::int64_t part_slots = 0;
  int block_rows = 0;
  int block_heads = 1;
  double cost = 0;  // Rows times keys.
  std::int64_t tasks = 0;
  std::int64_t first_task = 0;  // Within its wave.
};

/// Sequences that run together: as many as there is room to keep partial sums for.
struct Wave {
  std::span<const Division> divisions{};
  std::int64_t tasks = 0;
  bool has_parts = false;
};

class Schedule {
 public:
  /// Takes its memory, and touches none of it.
  Schedule(const Request& request, Arena& arena);

  /// Reads the lengths. Returns how many threads are worth waking: `threads`, or one.
  int divide(int threads);

  /// Has no tasks once all the sequences have run.
  Wave next_wave();

  /// Costly tasks come first, so that threads which take them in order finish together.
  Task task(const Wave& wave, std::int64_t index) const;

 private:
  std::span<const Range> sort_prefixes(std::int64_t index) const;
  Division split_keys(std::int64_t index) const;
  void deal_rows(Division& division, double task_cost) const;

  const Request& request_;
  std::int64_t partial_rows_;
  Division* divisions_;
  Range* prefixes_;
  Sums partials_;
  std::span<Division> waiting_{};
};

}  // namespace regard::cpu
