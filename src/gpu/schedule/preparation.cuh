// What the kernel that makes a schedule is given, and what it notes about each sequence.
#pragma once

#include <cstdint>

#include "gpu/schedule/forecast.hpp"
#include "gpu/schedule/job.cuh"

namespace regard::gpu {

/// A run of keys that a sequence has in common with others, all of whose queries see all of it.
struct Share {
  KeyRange keys;
  Span sharers;  // Empty if it has none at this level.
  int place;     // Of its own first query among the `Sharer`s.
};

struct Shares {
  Share levels[kShareLevels];
};

struct Outline {
  Span queries;
  Span keys;
  Cut cut;
  int last_run;           // In key tiles.
  unsigned shared_slots;  // Their number, and at last the first of them.
  unsigned own_slots;
  // Columns of its row of the block table:
  int begin;   // the first that it could still share,
  int probe;   // the one by which it looks for others,
  int agreed;  // the first where it differs from their leader,
  int end;     // and the first that it cannot share.
};

/// The kernel's arrays, with an entry for each sequence.
struct Notes {
  unsigned long long* words;  // Two.
  Outline* outlines;
  Shares* shares;
};

struct Preparation : Job {
  Tile tile;
  Paces paces;
  Cutting forced;    // Unless its run is 0.
  int sharing_rows;  // Of the partial results, that sharing may take; 0 if nothing is shared.
  Notes notes;       // Those that are null lie in shared memory, in their order.

  __device__ int team_rows() const { return tile.rows << (paired ? 1 : 0); }
};

}  // namespace regard::gpu
