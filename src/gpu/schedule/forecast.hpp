// How long a grid takes over a batch that is cut one way or another. `prepare` asks this of the
// real lengths, to cut them, and the host of its guess, to choose a tile. Times are in nanoseconds.
#pragma once

#include <cmath>

#include "core/anywhere.hpp"
#include "gpu/schedule/runs.hpp"

namespace regard::gpu {

/// A way to cut a prepared batch into items.
struct Cutting {
  static constexpr int kWhole = 1 << 30;
  static constexpr int kTried = 32;  // Lengths of runs.

  int run = kWhole;     // The most key tiles in an item, unless `shortest_run` is more.
  bool strips = false;  // Its rows are the tile's `strip_rows`.

  /// `share` is the batch's key tiles over the number of teams. Runs begin at an eighth of that, or
  /// a half for strips, and grow by an eighth each time. The last leaves all keys whole.
  REGARD_ANYWHERE static Cutting nth(int n, float share, bool strips) {
    constexpr float kStep = 1.F / 6;
    const float least = fmaxf(share * (strips ? 4 : 1) * kFewestRows / kPartialRowsPerBlock, 1);
    const float run = fminf(ceilf(least * exp2f(static_cast<float>(n) * kStep)), kWhole);
    return {n + 1 == kTried ? kWhole : static_cast<int>(run), strips};
  }

  /// Strips are more work in all, so they can gain only where whole items leave teams idle.
  static constexpr bool tries_strips(const Tile& tile, float waves) {
    return tile.strip_rows != 0 && waves < 1;
  }
};

/// What a batch asks of the grid. Items are timed as if every SM were full.
struct Demand {
  float items = 0;
  float total = 0;
  float longest = 0;
  float memory = 0;  // For the whole device to move its bytes.
  float partial_rows = 0;

  /// If not, its items are so many and so short that no other cutting can gain.
  constexpr bool may_end_unevenly(float teams) const { return 3 * longest * teams > total; }
};

/// A tile's fitted costs, for one request on one device.
struct Paces {
  float teams;
  float blocks_per_sm;
  float item;
  float key_tile;
  float resting;  // These three are as in `TileCosts` and `BackendCosts`.
  float alone;
  float tail;
  float loads;         // More for each key tile,
  float staged_loads;  // and for a sequence with `kFewestStagedRows`.
  float thinnest;      // A thin item's key tile waits this long for its loads.
  float memory;        // For the whole device to read one key tile of one part,
  float reread;        // and the share of that which a second tile of rows adds.
  float joining;
  float partial_row;

  /// One key tile of an item with `rows`, whose sequence has `all_rows`.
  REGARD_ANYWHERE float step(float busy, float rows, float all_rows) const {
    const float own = key_tile * (resting + (1 - resting) * busy) +
                      (all_rows >= kFewestStagedRows ? staged_loads : loads);
    return rows <= kThinRows ? fmaxf(own, thinnest) : own;
  }

  /// `overhang` is the least that the grid's last item outlasts the others.
  REGARD_ANYWHERE float time(const Demand& demand, float overhang = 0) const {
    const float waves = demand.items / teams;
    const float neighbours = fminf(ceilf(waves * blocks_per_sm), blocks_per_sm) - 1;
    const float pace = alone + (1 - alone) * neighbours / fmaxf(blocks_per_sm - 1, 1);
    // Alike items end in whole waves. Others are dealt out as blocks come free, and leave a tail.
    const float mean = demand.total / demand.items;
    const float spread = fminf(2 * (1 - mean / demand.longest), 1);
    const float end = (1 - spread) * (ceilf(waves) - waves) * mean + spread * tail * demand.longest;
    const float arithmetic = pace * fmaxf(waves * mean + fmaxf(end, overhang), demand.longest);
    // The longer of the two, and a little more where they are close.
    const float longer = fmaxf(arithmetic, demand.memory);
    const float ratio = fminf(arithmetic, demand.memory) / longer;
    const float joined = demand.partial_rows == 0 ? 0 : joining + partial_row * demand.partial_rows;
    return longer * cbrtf(1 + ratio * ratio * ratio) + joined;
  }
};

/// The share of a tile's warps that work on so many rows.
REGARD_ANYWHERE inline float busy_share(const Tile& tile, float rows) {
  const auto step = static_cast<float>(rows <= tile.strip_rows ? tile.strip_rows : tile.row_step);
  return fminf(ceilf(rows / step) * step / static_cast<float>(tile.rows), 1);
}

}  // namespace regard::gpu
