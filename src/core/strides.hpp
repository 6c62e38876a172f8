// What a view's strides say about its memory.
#pragma once

#include <cstdint>

#include "regard/tensor.hpp"

namespace regard {

inline std::int64_t address_of(const TensorView& tensor) {
  return reinterpret_cast<std::intptr_t>(tensor.data);
}

/// The bytes that a view touches, counted from its `data`.
struct Footprint {
  std::int64_t begin = 0;
  std::int64_t end = 0;
};

Footprint footprint(const TensorView& tensor);

/// Adds leading axes of size 1 and stride 0. An absent view stays absent.
TensorView with_rank(const TensorView& tensor, int rank);

TensorView without_last_axis(const TensorView& tensor);

/// Whether each run along the last axis is contiguous and starts on a 16-byte boundary, with no
/// other axis running backwards: what vector loads and copy engines need.
bool has_aligned_rows(const TensorView& tensor);

/// These two may say yes of an exotic layout that does not overlap, but never no of one that does.
bool may_repeat_addresses(const TensorView& tensor);
bool may_overlap(const TensorView& a, const TensorView& b);

}  // namespace regard
