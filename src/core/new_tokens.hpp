// Checks of what `Plan::step` takes beside a run's arrays.
#pragma once

#include <cstdint>

#include "regard/new_tokens.hpp"
#include "regard/request.hpp"

namespace regard {

/// Returns them with q's four axes, `positions` with two, and no `v` for a latent cache.
NewTokens checked_tokens(const Request& request, const Tensors& tensors, const NewTokens& tokens);

/// As `check_indices`, and that each new key has a place of its own and a row in the tables.
void check_step_indices(const Request& request, const NewTokens& checked, Stream stream);

/// One new token. Its key goes to `[block, slot]` of the cache, in any layout.
struct NewToken {
  std::int64_t sequence;
  std::int64_t token;  // Along q's axis.
  std::int64_t key;    // Within its sequence.
  std::int64_t block;
  std::int64_t slot;
};

/// The `nth` of a sequence, whose indices are on the host and have been checked.
NewToken place_token(const Batch& batch, std::int64_t block_size, std::int64_t sequence,
                     std::int64_t nth);

}  // namespace regard
