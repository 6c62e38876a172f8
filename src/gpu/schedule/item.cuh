// What a ticket stands for, and the work that follows from it.
#pragma once

#include <cstdint>

#include "gpu/attention/work.cuh"
#include "gpu/schedule/splitting.cuh"

namespace regard::gpu {

__device__ inline Stretch all_keys(Cut cut) { return {{0, kMaxTokens}, 0, cut.splits}; }

template <Tile kTile>
struct Item {
  int sequence = -1;  // The ticket is past the last.
  int tile;           // Among the sequence's.
  int part;           // Counts heads, then slices of the values, then runs of keys.
  Sequence<kTile> spans;
  Cut cut;  // No splits at all: there is nothing to do.
  Stretch stretch;
  bool prepared = false;  // Otherwise its stretch is all of its keys.

  /// Before it is told which of the slot's it is.
  __device__ static Item of(const Slot& slot) {
    const Cut cut = slot.cut.shared() ? Cut::shared_run() : slot.cut;
    return {slot.sequence, 0, 0, {slot.queries, slot.keys}, cut, slot.stretch, true};
  }

  __device__ explicit operator bool() const { return sequence >= 0; }
  __device__ bool idle() const { return cut.splits == 0; }

  /// Becomes number `index` of its stretch's items.
  ///
  /// Under a causal mask a sequence's last rows have the most keys, so they come first. A prompt's
  /// last few parts also go abreast, tile by tile, so that their long tiles all start early. Two
  /// waves of them are enough to end evenly, and their keys still fit L2.
  __device__ void take(const Job& job, std::uint32_t index) {
    const std::uint32_t tiles = spans.tiles(job);
    std::uint32_t nth = index / tiles;
    std::uint32_t place = index % tiles;
    if (kTile.rows > kThinRows && job.visibility.band.right == 0 &&
        spans.keys.length / 2 <= spans.queries.length) {
      const std::uint32_t abreast = min(ceil_div(2 * Team<kTile>(job).count(), tiles), job.parts);
      const std::uint32_t first = job.parts * stretch.splits - abreast;
      if (nth >= first) {
        place = (index - first * tiles) / abreast;
        nth = first + (index - first * tiles) % abreast;
      }
    }
    part = static_cast<int>(nth);
    tile = static_cast<int>(tiles - 1 - place);
  }

  __device__ Work work(const Job& job) const {
    Work work{.first_row = tile * Team<kTile>(job).rows(),
              .queries = spans.queries,
              .keys = spans.keys,
              .sequence = sequence,
              .cut = cut};
    work.rows = min(spans.rows(job) - work.first_row, Team<kTile>(job).rows());
    place_part(job, work);
    KeyRange all{0, spans.keys.length};
    if (job.lists_keys<kTile>()) {
      const int query = job.rows_per_token.divide(work.first_row);
      work.rows = min(query * job.rows_per_token.value + job.group - work.first_row, work.rows);
      all.end = job.lists.counts[work.listed_token<kTile>(job)];
    } else if (!prepared || !cut.shared()) {
      all = job.seen_by_any<kTile>(sequence, work.position<kTile>(job, 0),
                                   work.position<kTile>(job, work.rows - 1), spans.keys.length);
    }
    if (prepared) all = {max(all.begin, stretch.keys.begin), min(all.end, stretch.keys.end)};
    place_run(job, work, all);
    work.split += stretch.first_split;
    return work;
  }

 private:
  /// Then the divisions, which are slow, are not needed.
  __device__ bool whole() const { return !kTile.packed || stretch.splits == 1; }

  __device__ void place_part(const Job& job, Work& work) const {
    work.split = whole() ? 0 : static_cast<int>(static_cast<unsigned>(part) / job.parts);
    int head_part = part - work.split * job.parts;
    if (kTile.slices_values && head_part >= job.head_parts) {
      work.first_channel = head_part / job.head_parts * kTile.value_size;
      head_part %= job.head_parts;
    }
    work.kv_head = kTile.packed ? head_part * kTile.kv_heads : head_part / job.group;
    work.head = kTile.packed ? work.kv_head * job.group : head_part;
    if (job.marked<kTile>()) work.first_mark = job.marks.first_of(sequence, head_part, tile);
  }

  /// Runs are whole key tiles, so only the true ends of `all` need a mask.
  __device__ void place_run(const Job& job, Work& work, KeyRange all) const {
    const int aligned = all.begin & -job.key_alignment;
    const bool aligns = kTile.support.paged && all.end > aligned + job.key_alignment;
    int origin = aligns ? aligned : all.begin;
    // A run that lies within one marked tile may begin anywhere.
    if (const int marked = all.begin / kTile.keys * kTile.keys;
        job.marked<kTile>() && all.end > marked + kTile.keys) {
      origin = marked;
    }
    const unsigned tiles = ceil_div(max(all.end - origin, 0), kTile.keys);
    const unsigned each = whole() ? tiles : tiles / stretch.splits;
    const unsigned longer = whole() ? 0 : tiles - each * stretch.splits;
    const unsigned split = work.split;
    const int own = static_cast<int>(each + (split < longer ? 1 : 0));
    work.first_key = origin + static_cast<int>(split * each + min(split, longer)) * kTile.keys;
    work.run = whole() ? all
                       : KeyRange{max(work.first_key, all.begin),
                                  min(work.first_key + own * kTile.keys, all.end)};
    work.key_tiles = max(own, 1);
  }
};

}  // namespace regard::gpu
