// The rotary position embedding, applied to queries and keys in one pass.
#pragma once

#include <cstdint>
#include <optional>

#include "regard/tensor.hpp"

namespace regard {

/// In each head, pair i, (x, y), becomes (x cos[i] - y sin[i], y cos[i] + x sin[i]).
struct Rotation {
  TensorView q{};  // [batch, tokens, heads, size] or [tokens, heads, size]
  TensorView k{};  // As q, with any number of heads.
  TensorView
      cos{};  // [tokens, rotary_size / 2]; for a dense q also with a batch axis, or one of 1.
  TensorView sin{};
  TensorView q_out{};  // q itself, or memory apart from every other array.
  TensorView k_out{};
  bool interleaved = false;  // Pair i is elements 2i and 2i + 1, not i and i + rotary_size / 2.
  std::optional<std::int64_t> rotary_size{};  // The leading elements that turn; by default all.
};

/// Computes in at least float32, and rounds once.
void rotary(const Rotation& rotation, Stream stream = nullptr);

}  // namespace regard
