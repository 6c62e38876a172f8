// The forecast by which `prepare` cuts a batch, on made-up paces.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "gpu/schedule/forecast.hpp"

namespace regard::gpu {
namespace {

constexpr float kTeams = 100;

constexpr Paces kPaces{.teams = kTeams,
                       .blocks_per_sm = 1,
                       .item = 3000,
                       .key_tile = 2000,
                       .resting = 1,
                       .alone = 1,
                       .tail = 0.3F,
                       .loads = 0,
                       .staged_loads = 0,
                       .thinnest = 0,
                       .memory = 0,
                       .reread = 0,
                       .joining = 2000,
                       .partial_row = 2};

/// Into how many runs the best cutting divides each of some alike sequences of 64 rows.
float best_splits(float sequences, float key_tiles) {
  float best = 0;
  float least = INFINITY;
  for (int n = 0; n < Cutting::kTried; ++n) {
    const auto run = static_cast<float>(Cutting::nth(n, sequences * key_tiles / kTeams, false).run);
    const float splits = std::ceil(key_tiles / run);
    const float items = sequences * splits;
    const float time =
        kPaces.time({.items = items,
                     .total = items * kPaces.item + sequences * key_tiles * kPaces.key_tile,
                     .longest = kPaces.item + std::ceil(key_tiles / splits) * kPaces.key_tile,
                     .partial_rows = splits > 1 ? 64 * items : 0});
    if (time < least) least = time, best = splits;
  }
  return best;
}

TEST(Forecast, RunsFillWholeWaves) {
  for (const float sequences : {7.F, 19.F, 29.F, 45.F, 60.F, 110.F}) {
    const float waves = sequences * best_splits(sequences, 500) / kTeams;
    EXPECT_GT(waves / std::ceil(waves), 0.85) << sequences;
  }
}

TEST(Forecast, KeysStayWholeWhereJoiningCostsMoreThanItSaves) {
  EXPECT_EQ(best_splits(60, 4), 1);
  EXPECT_EQ(best_splits(95, 500), 1);
  EXPECT_EQ(best_splits(300, 500), 1);
}

TEST(Forecast, NoGridOutrunsItsMemory) {
  const Demand demand{.items = kTeams, .total = kTeams * 1e4F, .longest = 1e4F, .memory = 1e6F};
  EXPECT_NEAR(kPaces.time(demand), 1e6, 1);
}

/// A schedule has room for the slots of runs that are an eighth of a share.
TEST(Forecast, RunsRiseFromAnEighthOfAShareToWholeKeys) {
  for (const float share : {0.01F, 3.F, 700.F, 1e12F}) {
    std::vector<int> runs(Cutting::kTried);
    for (int n = 0; n < Cutting::kTried; ++n) runs[n] = Cutting::nth(n, share, false).run;
    EXPECT_TRUE(std::ranges::is_sorted(runs)) << share;
    EXPECT_GE(runs.front(), std::clamp<float>(share / 8, 1, Cutting::kWhole)) << share;
    EXPECT_EQ(runs.back(), Cutting::kWhole) << share;
  }
}

}  // namespace
}  // namespace regard::gpu
