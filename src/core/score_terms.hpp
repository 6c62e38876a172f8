// Reading `block_mask` and `alibi_slopes` on the host.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/scalar.hpp"
#include "regard/request.hpp"

namespace regard {

/// `query` and `key` count from their sequence's start.
inline bool block_is_visible(const Batch& batch, std::int64_t sequence, std::int64_t head,
                             std::int64_t query, std::int64_t key) {
  const auto [rows, keys] = batch.block_mask_size;
  return *batch.block_mask.at(sequence, head, query / rows, key / keys) != std::byte{0};
}

inline double alibi_slope(const Batch& batch, std::int64_t sequence, std::int64_t head) {
  const TensorView& slopes = batch.alibi_slopes;
  return slopes.rank == 1 ? real_at(slopes, head) : real_at(slopes, sequence, head);
}

}  // namespace regard
