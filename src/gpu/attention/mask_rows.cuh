// A warp's 16 rows of `mask` for one key tile, on their way through shared memory.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "core/integers.hpp"
#include "gpu/arch/sm80.cuh"
#include "gpu/attention/key_tiles.cuh"
#include "gpu/tile/fragment.cuh"

namespace regard::gpu {

/// A mask that is boolean or of type `Element`, with its keys contiguous, is copied ahead of its
/// use. Copies are whole aligned chunks, so a row may begin some bytes into its place. Any other
/// mask is gathered when it is needed.
template <class Element, Tile kTile>
class alignas(16) MaskRows {
 public:
  /// Starts the copies if the tile needs them. The rows before must have been applied.
  __device__ void fetch(const Problem& problem, const Work& work, int first_row, KeyTile tile) {
    const ScoreOptions& options = problem.scores;
    if (!tile.has(kMasked) || !copies(options)) return;
    const int lane = lane_index_here();
    if (!kTile.packed && fetch_evenly(options, work, first_row, tile.first_key)) return;
    const int first_key = min(tile.first_key, options.mask_keys);
    const std::byte* own =
        row_of_lane(problem, work, first_row) + std::int64_t{first_key} * options.copied_bytes;
    const int bytes = min(options.mask_keys - first_key, kTile.keys) * options.copied_bytes;
    // Equal rows are copied once, since L2 is slow to give one line to every SM many times.
    const bool equal =
        options.mask.strides[2] == 0 && (!kTile.packed || options.mask.strides[1] == 0);
    const int count = equal ? 1 : min(max(work.rows - first_row, 1), kFragmentRows);
    const int shift = static_cast<int>(reinterpret_cast<std::uintptr_t>(own) % kChunk);
    const int room = round_up(bytes + (is_aligned(options, first_key) ? 0 : kChunk - 1), kChunk);
    const SharedAddress rows = shared_address(rows_);
    own -= shift;
    __syncwarp();
    if (lane < kFragmentRows) starts_[lane] = min(lane, count - 1) * kPitch + shift;
    if (__any_sync(kWholeWarp, own + room > options.mask_end)) {
#pragma unroll 1
      for (int row = 0; row < count; ++row) {
        const std::byte* from = from_lane(own, row) + lane * kChunk;
        const int left = from_lane(shift, row) + bytes - lane * kChunk;
        if (left > 0) copy_async_part(rows + row * kPitch + lane * kChunk, from, min(left, kChunk));
      }
      return;
    }
    if (lane < count && room > kRowBytes)
      copy_async(rows + lane * kPitch + kRowBytes, own + kRowBytes, true);
#pragma unroll
    for (int first = 0; first < kFragmentRows; first += kWarpSize / kLanesPerRow) {
      const int row = first + lane / kLanesPerRow;
      const int offset = lane % kLanesPerRow * kChunk;
      const std::byte* from = from_lane(own, row) + offset;
#pragma unroll
      for (int base = 0; base < kRowBytes; base += kLanesPerRow * kChunk) {
        if (row < count && base + offset < room)
          copy_async(rows + row * kPitch + offset + base, from + base, true);
      }
    }
  }

  /// Makes each score `factor` times itself, masked. Scores past the mask's last key become
  /// anything, and are hidden afterwards. The copies must have landed.
  __device__ void apply(Fragment<kTile.keys>& scores, float factor, const Problem& problem,
                        const Work& work, int first_row, int first_key) {
    if (!copies(problem.scores)) {
#pragma unroll
      for (int first = 0; first < kTile.keys; first += kFloats) {
        gather(problem, work, first_row, first_key + first);
        add<float>(scores, factor, first, first + kFloats, false);
      }
    } else if (problem.scores.mask.dtype == DType::boolean) {
      const int marks = is_aligned(problem.scores, first_key) ? survey() : kSeen | kMasked;
      if (marks == (kSeen | kMasked)) {
        add<std::uint8_t>(scores, factor);
      } else if (marks != kSeen || factor != 1) {
        const float term = marks == kSeen ? 0 : -INFINITY;
        scores.map([=](float score) { return masked(score, factor, term); });
      }
    } else if (sizeof(Element) != 2 || !is_aligned(problem.scores, first_key)) {
      add<Element>(scores, factor);
    } else if constexpr (sizeof(Element) == 2) {
      add_aligned(scores, factor);
    }
  }

 private:
  static constexpr int kChunk = 16;
  static constexpr int kRowBytes = kTile.keys * sizeof(Element);
  static constexpr int kLanesPerRow = kRowBytes % 128 == 0 ? 8 : kRowBytes % 64 == 0 ? 4 : 2;
  static_assert(kRowBytes < kWarpSize * kChunk);
  static constexpr int kFloats = kRowBytes / sizeof(float);

  /// One more chunk takes a shifted row's end, and puts eight rows in different banks.
  static constexpr int kPitch = kRowBytes + kChunk;

  /// The tile for unaligned rows also runs on GPUs that cannot copy in the background.
  __device__ static bool copies(const ScoreOptions& options) {
    return !kTile.support.has(Feature::unaligned) && options.copied_bytes != 0;
  }

  __device__ static bool is_aligned(const ScoreOptions& options, int first_key) {
    return options.mask_aligned &&
           min(first_key, options.mask_keys) * options.copied_bytes % kChunk == 0;
  }

  /// The short way, for aligned rows of 16-bit terms that are evenly spaced and all inside the
  /// mask.
  __device__ bool fetch_evenly(const ScoreOptions& options, const Work& work, int first_row,
                               int first_key) {
    constexpr int kRowsAtOnce = kWarpSize / kLanesPerRow;
    const int query = warp_uniform(work.first_row) + first_row;
    const std::int64_t stride = options.mask.strides[2];
    if (options.copied_bytes != sizeof(Element) || stride == 0 || !is_aligned(options, first_key) ||
        first_key + kTile.keys > options.mask_keys ||
        query + kFragmentRows > options.mask_queries) {
      return false;
    }
    const int lane = lane_index_here();
    const int offset = lane % kLanesPerRow * kChunk;
    const std::byte* from = options.mask.at(work.sequence, work.head, query + lane / kLanesPerRow) +
                            first_key * sizeof(Element) + offset;
    const SharedAddress to = shared_address(rows_[lane / kLanesPerRow]) + offset;
    __syncwarp();
    if (lane < kFragmentRows) starts_[lane] = lane * kPitch;
#pragma unroll
    for (int row = 0; row < kFragmentRows; row += kRowsAtOnce, from += kRowsAtOnce * stride) {
#pragma unroll
      for (int base = 0; base < kRowBytes; base += kLanesPerRow * kChunk)
        copy_async(to + row * kPitch + base, from + base, true);
    }
    return true;
  }

  /// Only garbage lengths can take a visible score outside the mask.
  __device__ static const std::byte* row_of_lane(const Problem& problem, const Work& work,
                                                 int first_row) {
    const auto [query, head] =
        work.row<kTile>(problem, first_row + lane_index_here() % kFragmentRows);
    return problem.scores.mask.at(work.sequence, head, min(query, problem.scores.mask_queries - 1));
  }

  template <class Entry>
  __device__ static float term_of(Entry entry) {
    if constexpr (std::is_integral_v<Entry>) return entry == 0 ? -INFINITY : 0;
    return to_float(entry);
  }

  /// Leaves the terms of `kFloats` keys. Each dtype has its own loop, with no branch in it, so that
  /// the loads overlap.
  __device__ void gather(const Problem& problem, const Work& work, int first_row, int first_key) {
    const Array& mask = problem.scores.mask;
    const std::byte* own = row_of_lane(problem, work, first_row);
    const int* list = work.key_list<kTile>(problem);
    const auto read = [&]<class Entry>() {
#pragma unroll 4
      for (int first = 0; first < kFragmentRows * kFloats; first += kWarpSize) {
        const unsigned n = first + lane_index_here();
        const int key = work.key_at<kTile>(list, first_key + n % kFloats);
        const std::byte* entry = from_lane(own, n / kFloats) +
                                 min(max(key, 0), problem.scores.mask_keys - 1) * mask.strides[3];
        reinterpret_cast<float*>(rows_[n / kFloats])[n % kFloats] =
            term_of(__ldg(reinterpret_cast<const Entry*>(entry)));
      }
    };
    __syncwarp();
    if (mask.dtype == DType::boolean) {
      read.template operator()<std::uint8_t>();
    } else {
      mask.with_type([&]<class Entry>() {
        if constexpr (sizeof(Entry) > 1) read.template operator()<Entry>();
      });
    }
    __syncwarp();
  }

  /// The rows hold the entries of the columns from `begin` to `end`.
  template <class Entry>
  __device__ void add(Fragment<kTile.keys>& scores, float factor, int begin = 0,
                      int end = kTile.keys, bool copied = true) const {
    const int lane = lane_index_here();
    const Entry* entries[2];
    for_each_half([&](int half) {
      const int row = lane_row(half, lane);
      const std::byte* start = rows_[0] + (copied ? starts_[row] : row * kPitch);
      entries[half] = reinterpret_cast<const Entry*>(start) + lane_column(lane);
    });
    scores.for_each([&](float& score, int half, int column) {
      if (column < begin || column >= end) return;
      const Entry entry = entries[half][column - begin];
      if constexpr (std::is_integral_v<Entry>) {
        score *= factor;
        if (entry == 0) score = -INFINITY;
      } else {
        score = masked(score, factor, to_float(entry));
      }
    });
  }

  /// The marks of this warp's aligned boolean rows, which seldom straddle an edge even where their
  /// item's do.
  __device__ int survey() const {
    constexpr int kChunks = kTile.keys / kChunk;
    constexpr std::uint32_t kAllTrue = 0x01010101;
    const int lane = lane_index_here();
    const auto* row = reinterpret_cast<const uint4*>(rows_[0] + starts_[lane % kFragmentRows]);
    std::uint32_t any = 0;
    std::uint32_t all = kAllTrue;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; chunk += 2) {
      const auto [x, y, z, w] = row[min(chunk + lane / kFragmentRows, kChunks - 1)];
      any |= x | y | z | w;
      all &= x & y & z & w;
    }
    return (__any_sync(kWholeWarp, any != 0) ? kSeen : 0) |
           (__any_sync(kWholeWarp, all != kAllTrue) ? kMasked : 0);
  }

  /// A first pass finds whether any term hides its key, which costs less than asking of each.
  __device__ void add_aligned(Fragment<kTile.keys>& scores, float factor) const {
    const int lane = lane_index_here();
    const SharedAddress own =
        shared_address(rows_) + starts_[lane % kFragmentRows] + lane / 16 * kChunk;
    const auto for_each_pair = [own](auto visit) {
#pragma unroll
      for (int first = 0; first < kTile.keys; first += 16) {
        std::uint32_t pairs[4];
        load_matrices(pairs, own + first * sizeof(Element));
#pragma unroll
        for (int n = 0; n < 4; ++n) visit(pairs[n], n % 2, first + n / 2 * 8);
      }
    };
    const auto for_each_term = [&](auto visit) {
      for_each_pair([&](std::uint32_t pair, int half, int column) {
        const auto [first, second] = unpack<Element>(pair);
        visit(scores.at(half, column), first);
        visit(scores.at(half, column + 1), second);
      });
    };
    std::uint32_t least[2] = {};
    for_each_pair([&](std::uint32_t pair, int half, int /*column*/) {
      least[half] = lesser<Element>(least[half], pair);
    });
    const auto [low, high] = unpack<Element>(lesser<Element>(least[0], least[1]));
    if (__any_sync(kWholeWarp, fminf(low, high) == -INFINITY))
      for_each_term([](float& score, float term) { zero_if_hidden(score, term); });
    for_each_term([factor](float& score, float term) { score = fmaf(score, factor, term); });
  }

  std::byte rows_[kFragmentRows][kPitch];
  std::uint16_t starts_[kFragmentRows];  // Of each row's first entry.
};

/// For a tile that takes no mask.
struct NoMaskRows {
  __device__ void fetch(const Problem& /*problem*/, const Work& /*work*/, int /*first_row*/,
                        KeyTile /*tile*/) {}
};

}  // namespace regard::gpu
