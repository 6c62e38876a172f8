// The lengths that a request probably has, for the chooser's estimates.
#pragma once

#include <vector>

#include "regard/request.hpp"

namespace regard::gpu {

/// Sequences that are taken to be alike.
struct Lengths {
  double count;
  double queries;
  double keys;
  bool exact = true;  // Otherwise those are means.

  bool decoding() const { return queries <= 16; }
};

inline constexpr double kShortContext = 2048;

using Guess = std::vector<Lengths>;  // At a whole batch.

/// The real ones lie on the device, so this goes by the arrays' shapes and the caller's bounds.
std::vector<Guess> guess_lengths(const Request& request);

}  // namespace regard::gpu
