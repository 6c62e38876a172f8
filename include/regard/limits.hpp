// The most that a call may hold. Every call is checked against these before a backend sees it.
#pragma once

#include <cstdint>

namespace regard {

inline constexpr int kMaxHeadSize = 1024;

/// What a backend that states no largest head size is taken to serve.
inline constexpr int kUsualMaxHeadSize = 576;
inline constexpr int kMaxHeads = 1 << 20;
inline constexpr int kMaxSequences = 1 << 24;

/// Along a token axis, in a block, or through one row of a block table.
inline constexpr int kMaxTokens = 1'000'000'000;

/// In a paged cache.
inline constexpr int kMaxBlocks = 2'000'000'000;

/// Entries of `indices` for one query, and of `prefix_ranges` for one sequence.
inline constexpr int kMaxListLength = 1 << 24;

/// In any array, even a broadcast one, with an empty axis counted as 1.
inline constexpr std::int64_t kMaxElements = std::int64_t{1} << 50;

}  // namespace regard
