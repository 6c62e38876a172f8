// The kernel that makes a step's schedule, in one block.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/schedule/item.cuh"
#include "gpu/schedule/sharing.cuh"

namespace regard::gpu {

/// It cuts keys by the rules that an attention kernel follows without it. Having time, it also
/// asks whether splitting pays for the joining, and orders the whole batch.
class Preparer {
 public:
  using Count = Crew::Count;

  __device__ Preparer(const Preparation& job, const Notes& notes)
      : job_(job),
        size_(job.batch.size),
        notes_(notes),
        order_(notes.words),
        outlines_(notes.outlines) {}

  __device__ void run() {
    Crew::for_each(size_, [this](int sequence) {
      outlines_[sequence] = {job_.batch.queries.span(sequence), job_.batch.keys.span(sequence)};
    });
    shares_ = job_.sharing_rows != 0 && SharedRuns(job_, notes_).find();
    // Each round cuts all keys one way, and the last one's cuts stand.
    enum Round : std::uint8_t { kWhole, kEven, kChosen, kLastTry = kChosen + 3 };
    splits_ = job_.partials.rows != 0 && job_.batch_invariant;
    int round = job_.partials.rows == 0 || job_.batch_invariant ? kChosen : kWhole;
    Load whole{};
    Load load{};
#pragma unroll 1
    for (;; ++round) {
      load = Crew::reduce<Load>(size_, [this](int sequence) { return cut(sequence); });
      if (round == kWhole) {
        whole = load;
        runs_.share = job_.tile.slack_eighths / 8.F * key_tiles(whole) / teams();
        splits_ = true;
        continue;
      }
      if (round == kEven) {
        runs_.uneven = ends_unevenly(job_, job_.tile, teams(), __float2int_rn(items(load)),
                                     load.longest, runs_.share);
        splits_ = shares_ || splitting_pays(whole, load);
        if (splits_ ? runs_.uneven : load.partial_rows != 0) continue;
      }
      if (static_cast<int>(load.partial_rows) <= job_.partials.rows || !splits_) break;
      runs_.share *= 2;
      splits_ = round + 1 < kLastTry;  // Shared runs alone always have room.
    }
    write(load);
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
    for (int nth = shares_ ? 0 : kShareLevels + 1; nth < kShareLevels + 2; ++nth) {
      const Share* share = nth < kShareLevels ? &notes_.shares[sequence].levels[nth] : nullptr;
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

  /// What some sequences ask of the grid.
  struct Load {
    static constexpr unsigned kTooManyRows = (1 << 26) + 1;

    float slots;
    float key_tiles;  // Of one part.
    unsigned partial_rows;
    int longest;

    __device__ Load operator+(const Load& other) const {
      return {slots + other.slots, key_tiles + other.key_tiles,
              min(partial_rows + other.partial_rows, kTooManyRows), max(longest, other.longest)};
    }

    __device__ Load of_warp() const {
      const auto sum = [](float a, float b) { return a + b; };
      return {warp_reduce(slots, sum), warp_reduce(key_tiles, sum),
              min(warp_sum(partial_rows), kTooManyRows), warp_max(longest)};
    }
  };

  __device__ Count partial_rows(const Outline& own) const {
    const Count splits = own.cut.splits;
    return splits > 1 ? splits * own.queries.length * job_.heads : 0;
  }

  /// Notes in its outline how a sequence is cut, by the rules as they now stand.
  __device__ Load cut(int sequence) const {
    Outline& own = outlines_[sequence];
    Load load{};
    Count shared_slots = 0;
    Count own_slots = 0;
    int splits = 0;
    int last_run = 0;
    for_each_piece(sequence, [&](const Piece& each) {
      last_run = each.run();
      const auto count = static_cast<float>(each.slots());
      load = load + Load{count, count * last_run, 0, last_run};
      (each.share != nullptr ? shared_slots : own_slots) += each.slots();
      splits += each.stretch.splits;
    });
    own.cut.splits = splits;
    own.last_run = last_run;
    own.shared_slots = within(shared_slots);
    own.own_slots = within(own_slots);
    load.partial_rows = min(partial_rows(own), Count{Load::kTooManyRows});
    return load;
  }

  __device__ unsigned teams() const { return job_.blocks >> (job_.paired ? 1 : 0); }
  __device__ float items(const Load& load) const { return load.slots * job_.parts; }
  __device__ float key_tiles(const Load& load) const { return load.key_tiles * job_.parts; }

  __device__ bool splitting_pays(const Load& whole, const Load& split) const {
    constexpr float kMargin = 1.25F;  // For the estimate's doubt.
    constexpr float kBusy = 1.3F;     // A block's loads are slower while the memory is nearly full.
    const auto [alone, full, memory, joining, item] = job_.paces;
    const float all = key_tiles(whole);
    if (items(whole) > teams()) {
      // Longest first, whole items lose what the first has beyond a share, or half of a later one.
      const float late = fmaxf(whole.longest - all / teams(), all / items(whole) / 2);
      return kMargin * late * alone > joining + (items(split) - items(whole)) * item / teams();
    }
    // All start at once, and lose what the longest outlasts both the memory and the split ones.
    const float neighbours =
        fminf(ceilf(items(whole) / job_.multiprocessors), job_.tile.blocks_per_sm) - 1;
    const float pace = alone + (full - alone) * neighbours / max(job_.tile.blocks_per_sm - 1, 1);
    const float unavoidable = fmaxf(all * memory / kBusy, split.longest * pace);
    return kMargin * whole.longest * pace > unavoidable + joining;
  }

  __device__ bool thin(int sequence) const {
    return outlines_[sequence].queries.length * job_.rows_per_token.value <= kThinRows;
  }

  /// Shared runs come first, then wide sequences, then thin ones. Longer runs come before shorter,
  /// so that the grid finishes on small items, and equals keep their order in memory.
  __device__ void write(const Load& load) const {
    const Count shared_slots =
        !shares_ ? 0
                 : Crew::running_sums(
                       size_, [this](int sequence) { return outlines_[sequence].shared_slots; },
                       [this](int sequence, Count before) {
                         outlines_[sequence].shared_slots = within(before);
                       });
    if (job_.partials.cuts != nullptr) {
      Crew::running_sums(
          size_, [this](int sequence) { return partial_rows(outlines_[sequence]); },
          [this](int sequence, Count before) {
            Cut& cut = outlines_[sequence].cut;
            cut.first_row = cut.splits > 1 ? static_cast<int>(before) : 0;
            job_.partials.cuts[sequence] = cut;
          });
    }
    Crew::sort(order_, size_, [this](int sequence) {
      const auto shortfall = static_cast<unsigned>(kMaxTokens - outlines_[sequence].last_run);
      return (Count{thin(sequence)} << 32U | shortfall) << kSequenceBits | sequence;
    });
    const auto sequence_at = [this](int place) {
      return static_cast<int>(order_[place] % kMostPreparedSequences);
    };
    Summary& summary = *job_.schedule.summary;
    const Count own_slots = Crew::running_sums(
        size_, [&](int place) { return outlines_[sequence_at(place)].own_slots; },
        [&](int place, Count before) {
          const int sequence = sequence_at(place);
          Count next[] = {outlines_[sequence].shared_slots, shared_slots + before};
          if (thin(sequence) && (place == 0 || !thin(sequence_at(place - 1))))
            summary.wide_slots = within(next[1]);
          for_each_piece(sequence, [&](const Piece& each) {
            write_piece(sequence, each, each.share != nullptr ? next[0] : next[1]);
            (each.share != nullptr ? next[0] : next[1]) += each.slots();
          });
          if (place + 1 != size_) return;
          summary.slots = within(next[1]);
          summary.splits_any = load.partial_rows != 0;
          if (!thin(sequence)) summary.wide_slots = within(next[1]);
        });
    if (!job_.tile.resolved) return;
    Crew::for_each(within(shared_slots + own_slots), [this](int index) {
      job_.tile.rows == 16 ? resolve<16>(index) : resolve<64>(index);
    });
  }

  template <int kRows>
  __device__ void resolve(int index) const {
    const Slot slot = job_.schedule.slots[index];
    auto item = Item<kResolvedTile<kRows>>::of(slot);
    const int tiles = item.spans.tiles(job_);
    item.tile = tiles - 1 - slot.nth % tiles;
    item.part = slot.nth / tiles * job_.parts;
    Work work = item.work(job_);
    work.run.end = max(work.run.end, 0);
    job_.schedule.works[index] = work;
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
  Notes notes_;
  Count* order_;
  Outline* outlines_;
  RunLengths runs_{};
  bool shares_ = false;
  bool splits_ = false;
};

template <int kThreads>
__global__ void __launch_bounds__(kThreads)
    preparing_kernel(const __grid_constant__ Preparation job) {
  extern __shared__ __align__(16) Crew::Count shared_words[];
  admit_later_grids();
  wait_for_earlier_grids();
  Notes notes = job.notes;
  auto* outlines = reinterpret_cast<Outline*>(shared_words + 2 * job.batch.size);
  if (notes.words == nullptr) notes.words = shared_words;
  if (notes.outlines == nullptr) notes.outlines = outlines;
  if (notes.shares == nullptr) notes.shares = reinterpret_cast<Shares*>(outlines + job.batch.size);
  Preparer(job, notes).run();
}

}  // namespace regard::gpu
