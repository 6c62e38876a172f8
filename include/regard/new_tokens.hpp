// A step's new keys and values, and the rotary embedding that goes with them.
#pragma once

#include <cstdint>

#include "regard/tensor.hpp"

namespace regard {

/// For `Plan::step`. Each query brings one key, which takes the place that the query lines up
/// with: a sequence's length counts its new keys.
struct NewTokens {
  TensorView k{};  // Laid out as q and of its dtype, with the cache's heads and sizes.
  TensorView v{};  // Left out for a latent cache.

  /// [positions, pairs], or absent if nothing turns. Pairs turn as in `Rotation`.
  TensorView cos{};
  TensorView sin{};
  TensorView q_out{};      // Receives the turned queries. It lies apart from q.
  TensorView positions{};  // Each token's row of the tables. By default, its key's number.
  bool interleaved = false;
  std::int64_t rotary_start = 0;  // The first element of a head that turns.

  /// [batch]: each sequence's keys before this step. If given, the step first sets the plan's
  /// `seq_lens` from it. That takes dense queries with no padding, and a plan that is not prepared.
  TensorView cached{};
};

}  // namespace regard
