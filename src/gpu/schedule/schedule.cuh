// A step's schedule, as `prepare` leaves it in the plan's memory for every layer to read.
#pragma once

#include "gpu/attention/work.cuh"

namespace regard::gpu {

/// Some of a sequence's keys, and which of its splits they are cut into.
struct Stretch {
  KeyRange keys;
  int first_split;
  int splits;
};

/// It stands for as many tickets as the job has `parts`. A stretch has one slot for each of its
/// splits of each query tile, and they differ in `nth` alone.
struct alignas(16) Slot {
  int sequence;  // Whose block table is read.
  int nth;
  Span queries;
  Span keys;
  Cut cut;
  Stretch stretch;
};

struct alignas(16) Summary {
  int slots;
  int wide_slots;  // They come first.
  int splits_any;
};

/// Kernels check what they read here as they do lengths, since a `prepare` that was captured may
/// never have run.
struct Schedule {
  Summary* summary;  // Null if the plan is not prepared.
  Slot* slots;
  Work* works;  // For a resolved tile: that of each slot's first part.
  int most_slots;
  int most_sharers;
};

}  // namespace regard::gpu
