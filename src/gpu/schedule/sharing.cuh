// Finding the rows of a block table that begin with the same blocks.
#pragma once

#include <cstdint>

#include "gpu/schedule/crew.cuh"
#include "gpu/schedule/preparation.cuh"

namespace regard::gpu {

/// Each level sorts the sequences by one block a little past what they already share. Those with
/// the same block are a group, and are compared, entry by entry, with the first of them. The group
/// shares a run as deep as pays best. Members that part from it sooner look again at the next
/// level, from where they parted, so an odd leader costs one level and no more.
class SharedRuns {
 public:
  using Count = Crew::Count;

  __device__ SharedRuns(const Preparation& job, const Notes& notes)
      : job_(job),
        outlines_(notes.outlines),
        shares_(notes.shares),
        order_(notes.words),
        best_(notes.words + job.batch.size),
        size_(job.batch.size),
        block_size_(job.pages.block_size.value),
        shortest_(ceil_div(kShortestShare, block_size_)) {}

  /// Returns whether there are any, and only then has filled in the notes' `shares`.
  __device__ bool find() {
    Crew::for_each(size_, [this](int sequence) { start(outlines_[sequence]); });
#pragma unroll 1
    for (int level = 0; level < kShareLevels && form_groups(); ++level) {
      if (level == 0) Crew::for_each(size_, [this](int sequence) { shares_[sequence] = {}; });
      compare_with_leaders();
      choose_depths();
      if (!share(level)) break;
    }
    return sharers_ != 0;
  }

 private:
  static constexpr int kGroupShift = 64 - kSequenceBits;
  static constexpr Count kNowhere = ~Count{0} << kSequenceBits;

  /// Only keys that all of a sequence's queries see are shared, so a shared run needs no mask, and
  /// no query meets a block behind its window. Windows that begin near each other are made to
  /// agree.
  __device__ void start(Outline& own) const {
    const BandMask& band = job_.visibility.band;
    const auto [begin, end] = band.seen_by_all(own.keys.length - own.queries.length,
                                               own.keys.length - 1, own.keys.length);
    const int grain = max(band.left / 8 / block_size_, 1);
    const bool fits = own.queries.length != 0 &&
                      own.queries.length * job_.rows_per_token.value <= job_.team_rows() / 2;
    own.begin = ceil_div(ceil_div(begin, block_size_), grain) * grain;
    own.probe = own.begin + shortest_ - 1;
    own.end = fits ? max(end, 0) / block_size_ : 0;
  }

  /// Every real block's number lies in the low half of an int64 entry.
  __device__ static std::uint32_t entry(const std::byte* address) {
    return __ldg(reinterpret_cast<const std::uint32_t*>(address));
  }

  __device__ int sequence_at(int place) const {
    return static_cast<int>(order_[place] % kMostPreparedSequences);
  }

  __device__ Outline& at(int place) const { return outlines_[sequence_at(place)]; }

  __device__ Share& share_at(int place, int level) const {
    return shares_[sequence_at(place)].levels[level];
  }

  /// Equal for the sequences of a group.
  __device__ Count mark_of(int sequence) const {
    const Outline& own = outlines_[sequence];
    if (own.probe >= own.end) return kNowhere;
    return (Count{static_cast<std::uint32_t>(own.begin)} << 32U |
            entry(job_.pages.table.at(sequence, own.probe)))
           << kSequenceBits;
  }

  /// Leaves each group's first place in `best`. False if every group is a single sequence.
  __device__ bool form_groups() const {
    if (!Crew::any_repeats(order_, size_,
                           [this](int sequence) { return mark_of(sequence) ^ kNowhere; }))
      return false;
    Crew::sort(order_, size_, [this](int sequence) { return mark_of(sequence) | sequence; });
    return Crew::any(size_, [this](int place) {
      const Count mark = order_[place] & kNowhere;
      int first = mark == kNowhere ? place : 0;
      for (int last = place; first < last;) {
        const int middle = (first + last) / 2;
        if (order_[middle] < mark) {
          first = middle + 1;
        } else {
          last = middle;
        }
      }
      best_[place] = first;
      return first != place;
    });
  }

  /// Then sorts each group by how far its members agree with its leader, who stays first.
  __device__ void compare_with_leaders() const {
    // A warp takes its sequences one after another, and would wait for the memory each time.
    constexpr int kLines = 8;
    constexpr int kEntriesInLine = kLineBytes / sizeof(int);
    Crew::for_each(kLines * size_, [this](int index) {
      const Outline& own = outlines_[index / kLines];
      const int column = own.begin + index % kLines * kEntriesInLine;
      if (column < own.end) prefetch_to_l2(job_.pages.table.at(index / kLines, column));
    });
    Crew::for_each_by_warp(size_, [this](int place) {
      const int first = static_cast<int>(best_[place]);
      Outline& own = at(place);
      const Outline& leader = at(first);
      const int agreed = first == place ? own.end
                         : own.begin != leader.begin
                             ? 0
                             : first_difference(sequence_at(place), sequence_at(first), own.begin,
                                                min(own.end, leader.end));
      if (lane_index() == 0) own.agreed = agreed;
    });
    Crew::sort(order_, size_, [this](int place) {
      const Count shortfall = kMaxTokens - at(place).agreed;
      return best_[place] << kGroupShift | shortfall << kSequenceBits | sequence_at(place);
    });
  }

  /// Called by a warp, which keeps several loads in flight.
  __device__ int first_difference(int sequence, int other, int begin, int end) const {
    constexpr int kLoads = 8;
    const Array& table = job_.pages.table;
    const std::byte* own = table.at(sequence);
    const std::byte* theirs = table.at(other);
#pragma unroll 1
    for (int first = begin; first < end; first += kLoads * kWarpSize) {
      int reached = end;
#pragma unroll
      for (int load = kLoads - 1; load >= 0; --load) {
        const int column = min(first + load * kWarpSize + lane_index(), end - 1);
        const std::int64_t offset = column * table.strides[1];
        if (entry(own + offset) != entry(theirs + offset)) reached = column;
      }
      reached = -warp_max(-reached);
      if (reached < end) return reached;
    }
    return end;
  }

  __device__ int first_of(int place) const {
    return static_cast<int>(order_[place] >> kGroupShift);
  }

  /// A run that ends where a member parts spares the reads of all followers up to that member. More
  /// members count twice over, since a deeper run among fewer can still be had at the next level.
  __device__ void choose_depths() const {
    Crew::for_each(size_, [this](int place) { best_[place] = 0; });
    Crew::for_each(size_, [this](int place) {
      const Outline& own = at(place);
      const Count followers = place - first_of(place);
      const Count keys = max(own.agreed - own.begin, 0) * block_size_;
      if (keys < kShortestShare || followers * keys < kFewestSpared) return;
      const Count worth = __float_as_uint(static_cast<float>(followers * followers * keys));
      atomicMax(&best_[first_of(place)], worth << kSequenceBits | followers);
    });
  }

  /// The place of the last member of the run that this place's group shares; -1 if it is none.
  __device__ int last_member(int place) const {
    const int first = first_of(place);
    const int last = first + static_cast<int>(best_[first] % kMostPreparedSequences);
    return last != first && place <= last ? last : -1;
  }

  /// False if the partial results have no room for this level.
  __device__ bool share(int level) {
    // A sequence's first share also makes partial results of its own keys, on one side or both.
    rows_ += job_.heads * Crew::sum(size_, [&](int place) -> Count {
               if (last_member(place) < 0) return 0;
               const Outline& own = at(place);
               bool first = true;
               for (const Share& share : shares_[sequence_at(place)].levels)
                 first &= share.sharers.length == 0;
               return own.queries.length * (!first ? 1 : own.begin == 0 ? 2 : 3);
             });
    if (rows_ > static_cast<Count>(job_.sharing_rows)) return false;
    const Count added = Crew::running_sums(
        size_,
        [&](int place) -> Count { return last_member(place) < 0 ? 0 : at(place).queries.length; },
        [&](int place, Count before) {
          share_at(place, level).place = static_cast<int>(sharers_ + before);
        });
    sharers_ += added;
    Crew::for_each(size_, [&](int place) {
      Outline& own = at(place);
      const int last = last_member(place);
      if (last < 0) {
        if (own.agreed > own.probe) own.probe = own.agreed + shortest_ - 1;
        return;
      }
      const Outline& tail = at(last);
      const int start = share_at(first_of(place), level).place;
      Share& share = share_at(place, level);
      share.keys = {own.begin * block_size_, tail.agreed * block_size_};
      share.sharers = {start, share_at(last, level).place + tail.queries.length - start};
      own.begin = tail.agreed;
      own.probe = own.begin + shortest_ - 1;
    });
    return true;
  }

  const Preparation& job_;
  Outline* outlines_;
  Shares* shares_;
  Count* order_;
  Count* best_;
  int size_;
  int block_size_;
  int shortest_;  // In blocks.
  Count rows_ = 0;
  Count sharers_ = 0;  // Each has partial results, so `sharing_rows` bounds them too.
};

}  // namespace regard::gpu
