// Arithmetic on a workload's lengths.
#pragma once

#include <cstdint>

#include "regard/measure.hpp"

namespace regard::measuring {

/// All that `check_workload` checks before the call itself.
void check(const Workload& workload);
void check(const Platform& platform, const MeasureOptions& options);

/// The keys that one query attends to, before any mask: `count` of those in `range`, evenly spaced.
struct SeenKeys {
  std::int64_t position = 0;  // The query's own.
  Span range{};
  std::int64_t count = 0;

  std::int64_t operator[](std::int64_t index) const {
    return range.start + index * range.length / count;
  }
};

/// For query `index` of one of `group`'s sequences.
SeenKeys seen_keys(const Workload& workload, const SequenceGroup& group, std::int64_t index);

double operations(const Workload& workload);

/// Whole sequences from the front, then the last queries of one more, until about `budget`
/// operations are spent. Last queries keep their positions, and so the keys that they see.
/// With a mask the lengths stay equal: the part is whole sequences, or else a piece of the first.
Workload leading_part(const Workload& workload, double budget);

}  // namespace regard::measuring
