// From a ticket to an item. Tickets must rise, and all here is called by whole warps.
#pragma once

#include <cstdint>

#include "gpu/schedule/item.cuh"

namespace regard::gpu {

/// Which sequences a queue of tickets holds.
enum Intake : std::uint8_t { kWide, kThin, kAll };

/// For any batch. It walks 32 sequences at a time, a lane for each.
///
/// Within those 32, sequences with more keys come first, so that the grid finishes on small items,
/// and equals keep their order in memory. Within a sequence the tiles of one part are neighbours,
/// so that they find its keys and values in L2. Split sequences get their rows among the partial
/// results in the batch's order, and one that finds no room is not split.
///
/// It has no initialisers, so that a kernel short of registers can keep it in shared memory.
template <Tile kTile>
struct BatchPlanner {
  struct Common {
    Splitter<kTile> splitter;
    Intake queue;
    int group;  // The first of the 32 sequences in hand.
    std::uint32_t group_end;
    std::uint32_t partial_rows;  // Given out so far.
  } common;

  struct Own {
    Sequence<kTile> spans;
    Cut cut;
    std::uint32_t first_ticket;
  } own;

  __device__ static BatchPlanner start(const Splitter<kTile>& splitter, Intake queue = kAll) {
    return {{splitter, queue, -kWarpSize}};
  }

  __device__ bool splits_any() const { return kTile.packed && common.splitter.splits_any; }

  __device__ Item<kTile> find(const Job& job, std::uint32_t ticket) {
    if (ticket >= common.group_end) {
      std::uint32_t group_begin = 0;
      do {
        if (!next_group(job)) return {};
        group_begin = common.group_end;
        common.group_end += warp_sum(items(job));
      } while (ticket >= common.group_end);
      own.first_ticket = group_begin + items_ahead(job);
    }
    const int owner = first_lane(ticket - own.first_ticket < items(job));
    if (owner < 0) return {};  // Garbage lengths have overflowed the count.
    const auto theirs = [owner](auto value) { return from_lane(value, owner); };
    const auto [queries, keys] = own.spans;
    Item<kTile> item{.sequence = common.group + owner};
    item.spans = {{theirs(queries.start), theirs(queries.length)},
                  {theirs(keys.start), theirs(keys.length)}};
    item.cut = splits_any() ? Cut{theirs(own.cut.splits), theirs(own.cut.first_row)} : Cut{1, 0};
    item.stretch = all_keys(item.cut);
    item.take(job, ticket - theirs(own.first_ticket));
    return item;
  }

  /// Writes down every sequence's cut, for the joining.
  __device__ void record(const Job& job) const {
#pragma unroll 1
    for (BatchPlanner again = start(common.splitter); again.next_group(job);) {
      const int sequence = again.common.group + lane_index();
      if (sequence < job.batch.size) job.partials.cuts[sequence] = again.own.cut;
    }
    __syncwarp();
  }

 private:
  __device__ bool next_group(const Job& job) {
    common.group += kWarpSize;
    if (common.group >= job.batch.size) return false;
    const int sequence = common.group + lane_index();
    own.spans = {};
    if (sequence < job.batch.size) own.spans = Sequence<kTile>::read(job, sequence);
    __syncwarp();
    own.cut = {1, 0};
    if (!splits_any()) return true;

    const std::uint32_t too_many = job.partials.rows + 1;
    const int splits = common.splitter.splits(job, own.spans);
    const std::int64_t rows = std::int64_t{own.spans.queries.length} * job.heads * splits;
    const std::uint32_t wanted = splits > 1 ? min(rows, std::int64_t{too_many}) : 0;
    const std::uint32_t through = common.partial_rows + warp_running_sum(wanted);
    if (wanted != 0 && through < too_many) own.cut = {splits, static_cast<int>(through - wanted)};
    common.partial_rows = min(from_lane(through, kWarpSize - 1), too_many);
    return true;
  }

  __device__ std::uint32_t items(const Job& job) const {
    if (kTile.can_pair && common.queue == (own.spans.thin(job) ? kWide : kThin)) return 0;
    return static_cast<std::uint32_t>(own.spans.tiles(job)) * job.parts *
           (kTile.packed ? own.cut.splits : 1);
  }

  /// Of those sequences in the group that come before this lane's.
  __device__ std::uint32_t items_ahead(const Job& job) const {
    const std::uint32_t key_tiles = ceil_div(own.spans.keys.length, kTile.keys);
    const std::uint32_t rank = key_tiles * kWarpSize + (kWarpSize - 1 - lane_index());
    const std::uint32_t count = items(job);
    const int members = min(job.batch.size - common.group, kWarpSize);
    std::uint32_t ahead = 0;
#pragma unroll 4
    for (int other = 0; other < members; ++other) {
      const std::uint32_t theirs = from_lane(count, other);
      if (from_lane(rank, other) > rank) ahead += theirs;
    }
    return ahead;
  }
};

/// For a job with `fixed_splits`: its sequences each fit one tile, and it is not split or has only
/// one. This reads one length where the other walks the batch, which is microseconds sooner.
template <Tile kTile>
class FixedPlanner {
 public:
  __device__ explicit FixedPlanner(const Job& job) {
    if (job.fixed_splits == 1) return;
    spans_ = Sequence<kTile>::read(job, 0);
    constexpr Tile kCopy = kTile;
    splits_ = min(job.fixed_splits,
                  ceil_div(spans_.key_tiles(job), shortest_run(kCopy, spans_.rows(job))));
  }

  __device__ bool splits_any() const { return splits_ > 1; }

  __device__ Item<kTile> find(const Job& job, std::uint32_t ticket) {
    const unsigned parts = job.parts * splits_;
    if (ticket >= job.batch.size * parts) return {};
    int sequence = 0;
    if (job.fixed_splits == 1) {
      sequence = static_cast<int>(ticket / parts);
      spans_ = Sequence<kTile>::read(job, sequence);
    }
    const Cut cut{spans_.queries.length == 0 ? 0 : splits_, 0};
    return {sequence, 0, static_cast<int>(ticket - sequence * parts), spans_, cut, all_keys(cut)};
  }

  __device__ void record(const Job& job) const {
    if (lane_index() == 0) job.partials.cuts[0] = {splits_, 0};
    __syncwarp();
  }

 private:
  Sequence<kTile> spans_;
  int splits_ = 1;
};

/// For a prepared plan: a ticket is one read away from its item.
class ScheduleReader {
 public:
  __device__ explicit ScheduleReader(const Job& job, Intake queue = kAll)
      : summary_(*job.schedule.summary), queue_(queue) {}

  __device__ bool splits_any() const { return summary_.splits_any != 0; }
  __device__ bool mixed() const {
    return summary_.wide_slots != 0 && summary_.wide_slots != summary_.slots;
  }

  /// `prepare` has written down the cuts.
  __device__ void record(const Job& /*job*/) const {}

 protected:
  struct Place {
    std::uint32_t slot;  // Can be read, even if the ticket is past the last.
    std::uint32_t part;
    bool real;
  };

  __device__ Place place_of(const Job& job, std::uint32_t ticket) const {
    const std::uint32_t most = job.schedule.most_slots;
    const std::uint32_t nth = job.each_slot.divide(static_cast<int>(ticket));
    const std::uint32_t index = nth + (queue_ == kThin ? summary_.wide_slots : 0);
    const std::uint32_t end = queue_ == kWide ? summary_.wide_slots : summary_.slots;
    return {min(index, most - 1), ticket - nth * job.parts, index < min(end, most)};
  }

  // Whether following an entry keeps every access in bounds.

  __device__ static bool below(std::uint32_t value, std::uint32_t end) { return value < end; }

  template <class Entry>
  __device__ static bool has_sound_spans(const Job& job, const Entry& entry) {
    const auto fits = [](Span span, int tokens) {
      return below(span.start, tokens + 1) && below(span.length, tokens - span.start + 1);
    };
    return below(entry.sequence, job.batch.size) &&
           fits(entry.queries,
                entry.cut.shared() ? job.schedule.most_sharers : job.batch.queries.tokens) &&
           fits(entry.keys, job.batch.keys.tokens) && (!job.pages.table || entry.keys.start == 0);
  }

 private:
  Summary summary_;
  Intake queue_;
};

template <Tile kTile>
class PreparedPlanner : public ScheduleReader {
 public:
  using ScheduleReader::ScheduleReader;

  __device__ Item<kTile> find(const Job& job, std::uint32_t ticket) const {
    const auto [index, part, real] = place_of(job, ticket);
    const Slot slot = job.schedule.slots[index];
    Item<kTile> item = Item<kTile>::of(slot);
    if (!real || !sound(job, slot, item.spans.tiles(job))) return {};
    item.take(job, slot.nth * job.parts + part);
    return item;
  }

 private:
  __device__ static bool sound(const Job& job, const Slot& slot, std::uint32_t tiles) {
    return has_sound_spans(job, slot) && below(slot.stretch.keys.begin, kMaxTokens + 1) &&
           below(slot.stretch.keys.end, kMaxTokens + 1) &&
           below(slot.stretch.splits - 1U, job.schedule.most_slots) &&
           below(slot.nth, job.schedule.most_slots) &&
           static_cast<std::uint32_t>(slot.nth) < std::uint64_t{tiles} * slot.stretch.splits;
  }
};

struct ResolvedItem {
  Work found;
  bool real;

  __device__ explicit operator bool() const { return real; }
  __device__ static bool idle() { return false; }
  __device__ const Work& work(const Job& /*job*/) const { return found; }
};

template <Tile kTile>
class ResolvedPlanner : public ScheduleReader {
 public:
  using ScheduleReader::ScheduleReader;

  __device__ ResolvedItem find(const Job& job, std::uint32_t ticket) const {
    static_assert(kTile.kv_heads == 1 && !kTile.slices_values);
    const auto [index, part, real] = place_of(job, ticket);
    Work work = job.schedule.works[index];
    work.kv_head = static_cast<int>(part);
    work.head = work.kv_head * job.group;
    if (work.cut.shared()) work.cut = Cut::shared_run();
    return {work, real && sound(job, work)};
  }

 private:
  __device__ static bool sound(const Job& job, const Work& work) {
    const std::uint32_t rows = work.queries.length * job.group;
    const std::uint32_t keys = work.keys.length;
    return has_sound_spans(job, work) && below(work.rows - 1U, Team<kTile>(job).rows()) &&
           below(work.first_row, rows) && below(work.rows, rows - work.first_row + 1) &&
           below(work.first_key, kMaxTokens + 2 * kTile.keys) &&
           below(work.run.begin, kMaxTokens + 2 * kTile.keys) && below(work.run.end, keys + 1) &&
           below(work.key_tiles - 1U, keys / kTile.keys + 2);
  }
};

/// Calls `serve(intake, tickets)` for each queue that a team takes part in. In a `mixed` batch,
/// half of the blocks begin on the wide sequences and half on the thin ones, so that the tensor
/// cores and the memory are busy at once. Each then helps the other half.
template <Tile kTile, class Serve>
__device__ void serve_queues(const Job& job, bool mixed, Serve serve) {
  const Team<kTile> team(job);
  const bool two = kTile.rows > kThinRows && mixed && !team.paired && job.counter != nullptr;
  const int own = static_cast<int>(blockIdx.x % 2);
  TicketQueue tickets(job.counter, team.index(), two ? 0 : team.count(), two ? own : 0);
#pragma unroll 1
  do {
    if (!tickets.given()) tickets.draw();
    serve(tickets.given() ? kAll : static_cast<Intake>(tickets.queue()), tickets);
  } while (!tickets.given() && tickets.change_queue() != own);
}

}  // namespace regard::gpu
