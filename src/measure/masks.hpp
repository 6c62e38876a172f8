// The kinds of mask that a workload can have. bench/harness/masks.py makes the same kinds.
#pragma once

#include <cstdint>
#include <string_view>

#include "regard/measure.hpp"

namespace regard::measuring {

/// The queries and keys that one entry of a `blocks` mask stands for.
inline constexpr std::int64_t kSquareSide = 128;

std::string_view name_of(MaskKind kind);

/// [batch, heads, queries, keys] of a workload that has a mask, with 1 where it broadcasts.
TensorView::Extents mask_shape(const Workload& workload);

/// How many of the keys in `range` the mask shows to query `index`, summed over the heads.
std::int64_t count_unmasked(MaskKind kind, const SequenceGroup& group, int heads,
                            std::int64_t index, Span range);

/// Sets the visible entries of a boolean mask that is all false.
void mark_visible(const TensorView& mask, MaskKind kind, const SequenceGroup& group);
void mark_squares(const TensorView& block_mask, std::int64_t keys);

}  // namespace regard::measuring
