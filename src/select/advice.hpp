// What the user could change to get a backend that comes earlier in the order.
#pragma once

#include <span>

#include "select/candidates.hpp"

namespace regard::selecting {

/// Notes each backend in `passed_over` that only a missing library or the block size rules out.
void advise_on(std::span<const Candidate> passed_over, Selection& selection);

/// Sets `selection.block_size`, with a note, from the first backend that would serve paged keys.
void recommend_block_size(Backends known, const Question& question, Selection& selection);

}  // namespace regard::selecting
