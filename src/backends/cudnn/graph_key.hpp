// All that a cuDNN plan fixes, rounded so that few plans serve every batch.
//
// cuDNN is given each batch as a ragged one. Every sequence has a slot, which holds its lengths
// and where it begins in each array; so lengths, padding and batch strides are no part of a plan.
#pragma once

#include <compare>
#include <cstdint>
#include <optional>

#include "regard/capabilities.hpp"
#include "regard/request.hpp"

namespace regard::cudnn {

/// The longest sequence that a plan declares on SM 9.x, unless the token axis is longer.
inline constexpr std::int64_t kFixedLength = 1 << 20;
inline constexpr std::int64_t kMostSlots = 1 << 15;

/// Rounds up to 8, 16, 32 or 64. Beyond that empty slots cost time, so a step adds at most 1/8.
std::int64_t bucket(std::int64_t size);

/// In elements.
struct Strides {
  std::int64_t token = 0;
  std::int64_t head = 0;

  auto operator<=>(const Strides&) const = default;
};

/// An additive copy of the mask, with `causal` and `window` folded in: row-major
/// `[sequences, heads, queries, keys]`, where an axis that is not "per" has one entry.
struct Bias {
  DType dtype = DType::float32;
  bool per_sequence = false;
  bool per_head = false;
  bool per_query = false;
  /// The mask's dtype can hold a term that absorbs the scores. cuDNN then reads a row-major copy of
  /// the queries, in which such rows are zeros.
  bool may_absorb = false;

  auto operator<=>(const Bias&) const = default;
};

/// A graph is built from its key alone, so nothing that it fixes can be left out of the key.
struct GraphKey {
  int device = 0;
  int compute_capability = 0;
  DType dtype = DType::float16;
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  std::int64_t slots = 0;
  std::int64_t max_queries = 0;
  std::int64_t max_keys = 0;
  Strides q{};
  Strides k{};
  Strides v{};
  Strides out{};
  std::optional<Strides> lse{};
  float scale = 1;
  std::int64_t left = Window::kUnbounded;
  std::int64_t right = Window::kUnbounded;  // 0 if causal.
  std::optional<Bias> bias{};

  bool copies_queries() const { return bias && bias->may_absorb; }

  /// Of the queries that cuDNN reads.
  Strides given_q() const {
    return copies_queries() ? Strides{std::int64_t{heads} * head_size, head_size} : q;
  }

  auto operator<=>(const GraphKey&) const = default;
};

/// Throws `Declined` for what cuDNN cannot do and a `Config` cannot say.
GraphKey graph_key(const Request& request, const DeviceInfo& device);

/// Throws `InvalidArgument` if a run's arrays are not laid out as `key` says.
void check_strides(const Tensors& tensors, const GraphKey& key);

}  // namespace regard::cudnn
