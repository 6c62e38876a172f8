// Copy-engine descriptors whose boxes stop at a sequence's end.
//
// The engine clips a box only at the edge of its tensor, yet a tile at the end of one sequence
// must neither read the next (which may hold NaN) nor overwrite it. So a map describes no array,
// only a box of rows that may lie anywhere. Its axes are
//
//     (channel, row, low, high),
//
// where `row` is as long as the box, and `low` and `high` step by 16 and 2^34 bytes, so that
// together they add any address, modulo 2^64. To move n rows, a box starts n rows before the end
// of the `row` axis: a load fills the rest with zeros, and a store drops it. Channels past the head
// size are clipped in the usual way.
//
// cuda.h describes only strides that grow from axis to axis, and no sum that wraps. The hardware
// needs neither, which tests/python/test_tensor_maps.py checks. A driver that refuses such a map
// makes this backend decline.
//
// The engine touches memory at a map's base even when no box covers it, so the base must be real.
// It is the anchor: a buffer of ours that nothing else uses.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace regard::hopper {

inline constexpr int kLowShift = 4;
inline constexpr int kHighShift = 34;

struct Box {
  int channels;
  int rows;
  bool swizzled = true;
  bool long_reads = false;  // L2 fetches 256 bytes at a time, which suits the memory.
};

/// The anchor's address in the current context.
void* find_anchor();

/// For rows of `channels` 16-bit elements, `row_stride` bytes apart.
CUtensorMap make_tensor_map(void* anchor, int channels, std::int64_t row_stride, Box box);

}  // namespace regard::hopper
