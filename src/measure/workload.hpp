// Arithmetic on a workload's lengths.
#pragma once

#include <cstdint>

#include "regard/measure.hpp"

namespace regard::measuring {

void check(const Workload& workload);

/// The keys that query `index` of one of `group`'s sequences sees.
Span visible_keys(const Workload& workload, const SequenceGroup& group, std::int64_t index);

double operations(const Workload& workload);

/// Whole sequences from the front, then the last queries of one more, until about `budget`
/// operations are spent. Last queries keep their positions, and so the keys that they see.
Workload leading_part(const Workload& workload, double budget);

}  // namespace regard::measuring
