// The kernel that makes a step's schedule, in one block.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/schedule/sharing.cuh"
#include "gpu/schedule/splitting.cuh"

namespace regard::gpu {

/// It cuts keys by the rules that an attention kernel follows without it. Having time, it also
/// asks whether splitting pays for the joining, and orders the whole batch.
class Preparer {
 public:
  using Count = Crew::Count;

  __device__ Preparer(const Preparation& job, std::byte* scratch)
      : job_(job),
        size_(job.batch.size),
        order_(reinterpret_cast<Count*>(scratch)),
        outlines_(reinterpret_cast<Outline*>(order_ + 2 * size_)) {}

  __device__ void run() {
    Crew::for_each(size_, [this](int sequence) {
      outlines_[sequence] = {job_.batch.queries.span(sequence), job_.batch.keys.span(sequence)};
    });
    const bool shares =
        job_.sharing_rows != 0 && SharedRuns(job_, outlines_, order_, order_ + size_).find();
    splits_ = job_.partials.rows != 0 && (job_.batch_invariant || choose_runs(shares));
    Count rows = 0;
#pragma unroll 1
    for (int attempt = 0;; ++attempt) {
      rows = give_partial_rows();
      if (rows <= static_cast<Count>(job_.partials.rows) || !splits_) break;
      runs_.share *= 2;
      splits_ = attempt < 2;  // Shared runs alone always have room.
    }
    write(rows != 0);
  }

 private:
  /// A stretch of keys, with the queries that attend to it.
  struct Piece {
    Span queries;
    Stretch stretch;
    int tiles;
    int key_tiles;
    const Share* share;  // Null for a sequence's own keys.

    /// A shared piece is counted and written by its first member alone.
    __device__ Count slots() const {
      const bool leads = share == nullptr || share->place == queries.start;
      return leads ? Count{static_cast<unsigned>(tiles)} * stretch.splits : 0;
    }

    __device__ int run() const { return ceil_div(key_tiles, stretch.splits); }
  };

  __device__ Piece piece(Span queries, KeyRange limits, KeyRange seen, const Share* share) const {
    const Tile& tile = job_.tile;
    const int rows = queries.length * job_.rows_per_token.value;
    const int keys = min(seen.end, limits.end) - max(seen.begin, limits.begin);
    const int key_tiles = ceil_div(max(keys, 1), tile.keys);
    const int splits =
        !splits_ ? 1
        : job_.batch_invariant
            ? invariant_splits(tile, queries.length, rows, key_tiles)
            : ceil_div(key_tiles, __float2int_ru(runs_.of(tile, min(rows, job_.team_rows()))));
    return {queries, {limits, 0, splits}, ceil_div(rows, job_.team_rows()), key_tiles, share};
  }

  /// Its shared runs, any keys that its window shows before them, and the rest of its own.
  template <class Visit>
  __device__ void for_each_piece(int sequence, Visit visit) const {
    const Outline& own = outlines_[sequence];
    if (own.queries.length == 0) return;
    const int keys = own.keys.length;
    const KeyRange seen = job_.visibility.band.seen_by_any(
        keys - min(own.queries.length, job_.team_rows()), keys - 1, keys);
    KeyRange shared{kMaxTokens, 0};
    int first_split = 0;
#pragma unroll 1
    for (int nth = 0; nth < kShareLevels + 2; ++nth) {
      const Share* share = nth < kShareLevels ? &own.shares[nth] : nullptr;
      KeyRange limits{shared.end, kMaxTokens};
      if (share != nullptr) {
        if (share->sharers.length == 0) continue;
        limits = share->keys;
        shared = {min(shared.begin, limits.begin), limits.end};
      } else if (nth == kShareLevels) {
        if (shared.end == 0 || seen.begin >= shared.begin) continue;
        limits = {0, shared.begin};
      }
      Piece next = piece(share == nullptr ? own.queries : share->sharers, limits, seen, share);
      next.stretch.first_split = first_split;
      first_split += next.stretch.splits;
      visit(next);
    }
  }

  template <class CountOf>
  __device__ Count sum(int sequence, CountOf count_of) const {
    Count all = 0;
    for_each_piece(sequence, [&](const Piece& each) { all += count_of(each); });
    return all;
  }

  __device__ int longest_run(int sequence) const {
    int longest = 0;
    for_each_piece(sequence, [&](const Piece& each) { longest = max(longest, each.run()); });
    return longest;
  }

  struct Load {
    float items;
    int longest;
  };

  __device__ Load load() const {
    const Count slots = Crew::sum(size_, [this](int sequence) {
      return sum(sequence, [](const Piece& each) { return each.slots(); });
    });
    return {static_cast<float>(slots) * job_.parts,
            Crew::largest(size_, [this](int sequence) { return longest_run(sequence); })};
  }

  /// Sets `runs_`, and returns whether keys should be split by them.
  __device__ bool choose_runs(bool shares) {
    const unsigned teams = job_.blocks >> (job_.paired ? 1 : 0);
    const float key_tiles =
        job_.parts * static_cast<float>(Crew::sum(size_, [this](int sequence) {
          return sum(sequence, [](const Piece& each) { return each.slots() * each.key_tiles; });
        }));
    const Load whole = load();
    runs_.share = job_.tile.slack_eighths / 8.F * key_tiles / teams;
    splits_ = true;
    const Load split = load();
    runs_.uneven = ends_unevenly(job_, job_.tile, teams, __float2int_rn(split.items), split.longest,
                                 runs_.share);
    if (shares) return true;

    constexpr float kMargin = 1.25F;  // For the estimate's doubt.
    const auto [alone, full, memory, joining, item] = job_.paces;
    if (whole.items > teams) {
      // Longest first, whole items lose what the first has beyond a share, or half of a later one.
      const float late = fmaxf(whole.longest - key_tiles / teams, key_tiles / whole.items / 2);
      return kMargin * late * alone > joining + (split.items - whole.items) * item / teams;
    }
    // All start at once, and lose what the longest outlasts both the memory and the split ones.
    const float neighbours =
        fminf(ceilf(whole.items / job_.multiprocessors), job_.tile.blocks_per_sm) - 1;
    const float pace = alone + (full - alone) * neighbours / max(job_.tile.blocks_per_sm - 1, 1);
    const float unavoidable = fmaxf(key_tiles * memory, split.longest * pace);
    return kMargin * whole.longest * pace > unavoidable + joining;
  }

  /// Returns how many are wanted.
  __device__ Count give_partial_rows() const {
    return Crew::running_sums(
        size_,
        [this](int sequence) -> Count {
          Outline& own = outlines_[sequence];
          const Count splits = sum(sequence, [](const Piece& each) { return each.stretch.splits; });
          own.cut.splits = static_cast<int>(splits);
          return splits > 1 ? splits * own.queries.length * job_.heads : 0;
        },
        [this](int sequence, Count before) {
          Cut& cut = outlines_[sequence].cut;
          cut.first_row = cut.splits > 1 ? static_cast<int>(before) : 0;
        });
  }

  __device__ bool thin(int sequence) const {
    return outlines_[sequence].queries.length * job_.rows_per_token.value <= kThinRows;
  }

  /// Shared runs come first, then wide sequences, then thin ones. Longer runs come before shorter,
  /// so that the grid finishes on small items, and equals keep their order in memory.
  __device__ void write(bool splits_any) const {
    Crew::sort(order_, size_, [this](int sequence) {
      int run = 0;
      for_each_piece(sequence, [&](const Piece& each) { run = each.run(); });
      const Count rank = Count{thin(sequence)} << 32U | static_cast<unsigned>(kMaxTokens - run);
      return rank << kSequenceBits | sequence;
    });
    Count slots = 0;
    Count wide_slots = 0;
#pragma unroll 1
    for (int kind = 0; kind < 3; ++kind) {
      const auto sequence_at = [this](int place) {
        return static_cast<int>(order_[place] % kMostPreparedSequences);
      };
      const auto belongs = [&](int sequence, const Piece& each) {
        return kind == (each.share != nullptr ? 0 : thin(sequence) ? 2 : 1);
      };
      wide_slots = slots;
      slots += Crew::running_sums(
          size_,
          [&](int place) {
            const int sequence = sequence_at(place);
            return sum(sequence, [&](const Piece& each) {
              return belongs(sequence, each) ? each.slots() : 0;
            });
          },
          [&](int place, Count before) {
            const int sequence = sequence_at(place);
            for_each_piece(sequence, [&](const Piece& each) {
              if (!belongs(sequence, each)) return;
              write_piece(sequence, each, wide_slots + before);
              before += each.slots();
            });
          });
    }
    if (job_.partials.cuts != nullptr)
      Crew::for_each(
          size_, [this](int sequence) { job_.partials.cuts[sequence] = outlines_[sequence].cut; });
    if (threadIdx.x == 0) *job_.schedule.summary = {within(slots), within(wide_slots), splits_any};
  }

  /// Only garbage lengths make more slots than there is room for.
  __device__ int within(Count slots) const {
    return static_cast<int>(min(slots, static_cast<Count>(job_.schedule.most_slots)));
  }

  __device__ void write_piece(int sequence, const Piece& piece, Count first) const {
    const Outline& own = outlines_[sequence];
    Slot slot{sequence, 0, piece.queries, own.keys, own.cut, piece.stretch};
    if (piece.share != nullptr) {
      // Members may have had different numbers of splits before this run.
      slot.cut = Cut::shared_run();
      slot.stretch.first_split = 0;
#pragma unroll 1
      for (int query = 0; query < own.queries.length; ++query) {
        const auto row = static_cast<int>(own.cut.row(query, 0, job_.heads));
        job_.partials.sharers[piece.share->place + query] = {
            sequence, own.queries.start + query, {own.cut.splits, row + piece.stretch.first_split}};
      }
    }
    const int end = within(first + piece.slots());
#pragma unroll 1
    for (int index = within(first); index < end; ++index, ++slot.nth)
      job_.schedule.slots[index] = slot;
  }

  const Preparation& job_;
  int size_;
  Count* order_;
  Outline* outlines_;
  RunLengths runs_{};
  bool splits_ = false;
};

template <int kThreads>
__global__ void __launch_bounds__(kThreads)
    preparing_kernel(const __grid_constant__ Preparation job) {
  extern __shared__ __align__(16) std::byte shared_bytes[];
  Preparer(job, job.scratch == nullptr ? shared_bytes : job.scratch).run();
}

}  // namespace regard::gpu
