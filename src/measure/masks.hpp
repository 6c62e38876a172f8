// The kinds of mask that a workload can have. bench/harness/masks.py makes the same kinds.
#pragma once

#include <cstdint>
#include <string_view>

#include "regard/measure.hpp"

namespace regard::measuring {

std::string_view name_of(MaskKind kind);

/// [batch, heads, queries, keys] of a workload that has a mask, with 1 where it broadcasts.
TensorView::Extents mask_shape(const Workload& workload);

/// How many of the keys in `range` the mask shows to query `index`.
std::int64_t count_unmasked(MaskKind kind, const SequenceGroup& group, std::int64_t index,
                            Span range);

/// Sets the visible entries of a boolean mask that is all false.
void mark_visible(const TensorView& mask, MaskKind kind, const SequenceGroup& group);

}  // namespace regard::measuring
