// The kernel that makes a step's schedule, in one block.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "gpu/schedule/item.cuh"
#include "gpu/schedule/sharing.cuh"

namespace regard::gpu {

/// Having more time than an attention kernel, it tries many ways to cut the batch, and orders all
/// of it.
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
    // Each round cuts the batch one way, and the last one's cuts stand.
    enum Round : std::uint8_t { kWhole, kChosen, kWholeAgain };
    Load load{};
#pragma unroll 1
    for (int round = kWhole;; ++round) {
      load = Crew::reduce<Load>(
          size_, [this](int sequence) { return cut(sequence, cutting_, outlines_[sequence]); });
      if (round == kWhole) {
        cutting_ = choose(load);
        if (cutting_.run == Cutting::kWhole && !cutting_.strips) break;
      } else if (round == kWholeAgain || has_room(load)) {
        break;
      } else {
        cutting_ = {};  // Shared runs alone always have room.
      }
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
    int place;  // Of the sequence's first query among the `Sharer`s; -1 for its own keys.

    __device__ bool shared() const { return place >= 0; }

    /// A shared piece is counted and written by its first member alone.
    __device__ Count slots() const {
      const bool leads = !shared() || place == queries.start;
      return leads ? Count{static_cast<unsigned>(tiles)} * stretch.splits : 0;
    }

    __device__ int run() const { return ceil_div(key_tiles, stretch.splits); }
  };

  __device__ int height(Cutting cutting) const {
    return cutting.strips ? job_.tile.strip_rows : job_.team_rows();
  }

  __device__ Piece piece(Cutting cutting, Span queries, KeyRange limits, KeyRange seen,
                         int place) const {
    const Tile& tile = job_.tile;
    const int rows = queries.length * job_.rows_per_token.value;
    const int keys = min(seen.end, limits.end) - max(seen.begin, limits.begin);
    const int key_tiles = ceil_div(max(keys, 1), tile.keys);
    const int splits =
        cutting.run == Cutting::kWhole ? 1
        : job_.batch_invariant
            ? invariant_splits(tile, queries.length, rows, key_tiles)
            : ceil_div(key_tiles, max(cutting.run, shortest_run(tile, min(rows, height(cutting)))));
    return {queries, {limits, 0, splits}, ceil_div(rows, height(cutting)), key_tiles, place};
  }

  /// Its shared runs, any keys that its window shows before them, and the rest of its own.
  template <class Visit>
  __device__ void for_each_piece(int sequence, Cutting cutting, Visit visit) const {
    const Outline& own = outlines_[sequence];
    if (own.queries.length == 0) return;
    const int keys = own.keys.length;
    const KeyRange seen = job_.visibility.band.seen_by_any(
        keys - min(own.queries.length, job_.team_rows()), keys - 1, keys);
    KeyRange shared{kMaxTokens, 0};
    int first_split = 0;
#pragma unroll 1
    for (int nth = shares_ ? 0 : kShareLevels + 1; nth < kShareLevels + 2; ++nth) {
      Share part{{shared.end, kMaxTokens}, own.queries, -1};
      if (nth < kShareLevels) {
        part = notes_.shares[sequence].levels[nth];
        if (part.sharers.length == 0) continue;
        shared = {min(shared.begin, part.keys.begin), part.keys.end};
      } else if (nth == kShareLevels) {
        if (shared.end == 0 || seen.begin >= shared.begin) continue;
        part.keys = {0, shared.begin};
      }
      Piece next = piece(cutting, part.sharers, part.keys, seen, part.place);
      next.stretch.first_split = first_split;
      first_split += next.stretch.splits;
      visit(next);
    }
  }

  /// What some sequences ask of the grid, for one of the job's parts.
  struct Load {
    static constexpr unsigned kTooManyRows = (1 << 26) + 1;

    float slots;
    float key_tiles;
    float read;  // Key tiles that come from memory.
    float total;
    float longest;
    unsigned partial_rows;

    __device__ Load operator+(const Load& other) const {
      return {slots + other.slots,
              key_tiles + other.key_tiles,
              read + other.read,
              total + other.total,
              fmaxf(longest, other.longest),
              min(partial_rows + other.partial_rows, kTooManyRows)};
    }

    __device__ Load of_warp() const {
      const auto sum = [](float own) { return warp_reduce(own, std::plus{}); };
      return {sum(slots),
              sum(key_tiles),
              sum(read),
              sum(total),
              __int_as_float(warp_max(__float_as_int(longest))),
              min(warp_sum(partial_rows), kTooManyRows)};
    }
  };

  __device__ Count partial_rows(int splits, Span queries) const {
    return splits > 1 ? Count{static_cast<unsigned>(splits)} * queries.length * job_.heads : 0;
  }

  __device__ Load load_of(const Piece& piece, Cutting cutting) const {
    const Paces& paces = job_.paces;
    const auto slots = static_cast<float>(piece.slots());
    if (slots == 0) return {};
    const auto queries = static_cast<float>(piece.queries.length);
    const float all_rows = queries * static_cast<float>(job_.rows_per_token.value);
    const float rows = fminf(all_rows, static_cast<float>(height(cutting)));
    const float step = paces.step(busy_share(job_.tile, rows), rows, all_rows);
    // The first queries of a prompt see fewer keys than its last.
    const auto most = static_cast<float>(piece.key_tiles);
    const bool rises = job_.visibility.band.right == 0 && !piece.shared() &&
                       job_.visibility.band.left >= piece.key_tiles * job_.tile.keys;
    const float unseen =
        rises ? __fdividef(queries * (all_rows - rows), 2 * all_rows * job_.tile.keys) : 0;
    const float mean = fmaxf(__fdividef(most - unseen, piece.stretch.splits), 1);
    return {slots, most * piece.tiles, piece.tiles > 1 ? most * (1 + paces.reread) : most,
            slots * (paces.item + step * mean), paces.item + step * piece.run()};
  }

  /// Notes in `outline` how the sequence is cut.
  __device__ Load cut(int sequence, Cutting cutting, Outline& outline) const {
    Load load{};
    Count shared_slots = 0;
    Count own_slots = 0;
    int splits = 0;
    int last_run = 0;
    for_each_piece(sequence, cutting, [&](const Piece& each) {
      last_run = each.run();
      load = load + load_of(each, cutting);
      (each.shared() ? shared_slots : own_slots) += each.slots();
      splits += each.stretch.splits;
    });
    outline.cut.splits = splits;
    outline.last_run = last_run;
    outline.shared_slots = within(shared_slots);
    outline.own_slots = within(own_slots);
    load.partial_rows =
        min(partial_rows(splits, outlines_[sequence].queries), Count{Load::kTooManyRows});
    return load;
  }

  __device__ bool has_room(const Load& load) const {
    return static_cast<int>(load.partial_rows) <= job_.partials.rows &&
           load.slots <= static_cast<float>(job_.schedule.most_slots);
  }

  __device__ Demand demand_of(const Load& load) const {
    const auto parts = static_cast<float>(job_.parts);
    return {load.slots * parts, load.total * parts, load.longest,
            load.read * parts * job_.paces.memory, static_cast<float>(load.partial_rows)};
  }

  /// Each warp forecasts one length of run.
  __device__ Cutting choose(const Load& whole) const {
    static_assert(Cutting::kTried == Crew::kThreads / kWarpSize);
    if (job_.partials.rows == 0) return {};
    if (job_.batch_invariant) return {kInvariantRun};
    if (job_.forced.run != 0)
      return {job_.forced.run, job_.forced.strips && job_.tile.strip_rows != 0};
    const float teams = job_.paces.teams;
    const Demand asked = demand_of(whole);
    if (!asked.may_end_unevenly(teams)) return {};
    const float share = whole.key_tiles * static_cast<float>(job_.parts) / teams;
    const int heights = Cutting::tries_strips(job_.tile, asked.items / teams) ? 2 : 1;
    Cutting best{};
    float shortest = INFINITY;
#pragma unroll 1
    for (int strips = 0; strips < heights; ++strips) {
      // Of equals, the first and so the longest runs win.
      const auto cutting_of = [&](int warp) {
        return Cutting::nth(Cutting::kTried - 1 - warp, share, strips != 0);
      };
      const Cutting own = cutting_of(Crew::warp());
      Load load{};
#pragma unroll 1
      for (int sequence = lane_index(); sequence < size_; sequence += kWarpSize) {
        Outline unused;
        load = load + cut(sequence, own, unused);
      }
      __syncwarp();
      load = load.of_warp();
      const auto [time, warp] =
          Crew::least(has_room(load) ? fabsf(job_.paces.time(demand_of(load))) : INFINITY);
      if (time < shortest) shortest = time, best = cutting_of(warp);
    }
    return best;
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
          size_,
          [this](int sequence) {
            return partial_rows(outlines_[sequence].cut.splits, outlines_[sequence].queries);
          },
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
          for_each_piece(sequence, cutting_, [&](const Piece& each) {
            write_piece(sequence, each, each.shared() ? next[0] : next[1]);
            (each.shared() ? next[0] : next[1]) += each.slots();
          });
          if (place + 1 != size_) return;
          summary.slots = within(next[1]);
          summary.splits_any = load.partial_rows != 0;
          if (!thin(sequence)) summary.wide_slots = within(next[1]);
        });
    if (!job_.tile.resolved) return;
    Crew::for_each(within(shared_slots + own_slots), [this](int index) {
      job_.tile.rows == 16 || cutting_.strips ? resolve<16>(index) : resolve<64>(index);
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
    if (piece.shared()) {
      // Members may have had different numbers of splits before this run.
      slot.cut = Cut::shared_run();
      slot.stretch.first_split = 0;
#pragma unroll 1
      for (int query = 0; query < own.queries.length; ++query) {
        const auto row = static_cast<int>(own.cut.row(query, 0, job_.heads));
        job_.partials.sharers[piece.place + query] = {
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
  Cutting cutting_{};
  bool shares_ = false;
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
