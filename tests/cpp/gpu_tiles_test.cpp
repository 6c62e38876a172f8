// The GPU backends' choices of tile and split, which are made on the host.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <utility>

#include "backends/cuda/backend.hpp"
#include "backends/hopper/backend.hpp"
#include "gpu/host/bounds.hpp"
#include "shapes.hpp"

namespace regard::test {
namespace {

constexpr int kMultiprocessors = 132;

/// A paged step, with room for `shape.keys` in each sequence. A `value_size` makes it latent.
Request paged(const Shape& shape, Options options = {}, std::int64_t value_size = 0) {
  constexpr std::int64_t kBlock = 16;
  const std::int64_t blocks = shape.keys / kBlock;
  const TensorView keys =
      unread(DType::bfloat16, {shape.batch * blocks, kBlock, shape.kv_heads, shape.size});
  TensorView values = keys;
  if (value_size != 0) values.shape[3] = value_size;
  const TensorView queries =
      unread(DType::bfloat16, {shape.batch, shape.queries, shape.heads, shape.size});
  options.block_table = unread(DType::int32, {shape.batch, blocks});
  options.seq_lens = unread(DType::int32, {shape.batch});
  return make_request({.q = queries, .k = keys, .v = values}, options);
}

DeviceInfo h100() { return {.compute_capability = 90, .cores = kMultiprocessors}; }

gpu::Tile hopper_tile(const Request& request) {
  return gpu::choose(hopper::menu(), request, h100()).variant->tile;
}

/// Each test runs on both menus.
class Chooser : public testing::TestWithParam<const gpu::Menu*> {
 protected:
  static const gpu::Menu& menu() { return *GetParam(); }
  static gpu::Candidate choose(const Request& request) {
    return gpu::choose(menu(), request, h100());
  }
  static gpu::Tile tile(const Request& request) { return choose(request).variant->tile; }

  static std::int64_t partial_rows(const Request& request) {
    const auto [variant, slow_loads, split, cutting] = choose(request);
    const gpu::Tile& tile = variant->tile;
    return gpu::partial_rows(request, tile, split ? gpu::most_splits(request, tile) : 1,
                             kMultiprocessors * tile.blocks_per_sm);
  }
};

INSTANTIATE_TEST_SUITE_P(Gpu, Chooser, testing::Values(&hopper::menu(), &cuda::menu()),
                         [](const auto& info) { return std::string(info.param->name); });

TEST_P(Chooser, EveryVariantHasFittedCostsAndNoneIsLeftOver) {
  for (const gpu::Variant& variant : menu().variants)
    EXPECT_EQ(std::ranges::count(menu().fitted, variant.name, &gpu::NamedCosts::first), 1)
        << variant.name;
  EXPECT_EQ(menu().fitted.size(), menu().variants.size());
}

TEST_P(Chooser, AnOptionThatNoTileDeclaresIsRefused) {
  gpu::Menu fewer = menu();
  std::erase_if(fewer.variants, [](const gpu::Variant& variant) {
    return variant.tile.support.has(Feature::softcap);
  });
  EXPECT_NO_THROW(gpu::choose(fewer, dense({.queries = 500}), h100()));
  EXPECT_THROW(gpu::choose(fewer, dense({.queries = 500}, {.softcap = 30}), h100()), Declined);
}

TEST_P(Chooser, AnOptionSlowsATileByItsOwnFactorAlone) {
  const Shape shape{.batch = 8, .queries = 1024, .size = 128};
  const Request capped = paged(shape, {.softcap = 30});
  const Request sloped = paged(shape, {.alibi_slopes = unread(DType::float32, {shape.heads})});
  gpu::Variant variant = *choose(capped).variant;
  const auto time = [&](const Request& request) {
    return gpu::estimate(request, gpu::guess_lengths(request), {&variant, false, false},
                         menu().costs, kMultiprocessors);
  };
  variant.costs.capped = variant.costs.sloped = 1;
  const double bare = time(paged(shape));
  variant.costs.capped = 2;
  EXPECT_GT(time(capped), 1.3 * bare);
  EXPECT_EQ(time(sloped), bare);
  std::swap(variant.costs.capped, variant.costs.sloped);
  EXPECT_EQ(time(capped), bare);
  EXPECT_GT(time(sloped), 1.3 * bare);
  EXPECT_EQ(time(paged(shape)), bare);
}

TEST_P(Chooser, EveryHeadSizeHasATileWithAndWithoutOptions) {
  for (int size = 8; menu().capabilities.head_sizes.contains(size); size += 8) {
    for (const int queries : {1, 50, 4000}) {
      const Shape shape{.queries = queries, .keys = 4096, .size = size};
      EXPECT_GE(tile(dense(shape)).head_size, size);
      EXPECT_TRUE(tile(paged(shape)).support.paged) << size;
      EXPECT_TRUE(tile(dense(shape, {.softcap = 30})).support.has(Feature::softcap)) << size;
    }
  }
}

TEST_P(Chooser, EveryLatentSizeHasATile) {
  for (int size = 16; size <= 576; size += 8) {
    for (const int value_size : {8, std::min(size - 8, 512)}) {
      const Request request = paged({.keys = 512, .size = size, .kv_heads = 1}, {}, value_size);
      EXPECT_TRUE(tile(request).support.has(Feature::mla)) << size;
      EXPECT_GE(tile(request).head_size, size);
    }
  }
}

TEST_P(Chooser, TilesGrowWithTheLength) {
  for (const int size : {64, 72, 80, 128}) {
    EXPECT_LE(tile(dense({.batch = 500, .queries = 40, .size = size})).rows, 64) << size;
    EXPECT_GE(tile(dense({.batch = 8, .queries = 6000, .size = size})).rows, 128) << size;
  }
}

TEST_P(Chooser, OneLongSequenceAmongShortOnesDecides) {
  const TensorView rows = unread(DType::bfloat16, {16000 + 999 * 20, 16, 80});
  Options options{.cu_seqlens_q = unread(DType::int32, {1001})};
  EXPECT_LE(tile(make_request({rows, rows, rows}, options)).rows, 64);
  options.max_seqlen_q = options.max_seqlen_k = 16000;
  EXPECT_GE(tile(make_request({rows, rows, rows}, options)).rows, 128);
}

TEST_P(Chooser, AStepThatMayHaveOneLongSequenceCanSplitIt) {
  for (const int batch : {1, 8, 256, 4000}) {
    const Request request = paged({.batch = batch, .keys = 32768, .size = 128, .kv_heads = 4});
    EXPECT_TRUE(choose(request).split) << batch;
    EXPECT_LE(tile(request).rows, gpu::kThinRows) << batch;
  }
}

TEST_P(Chooser, SoCanAStepOfFewSequencesThatHasAPrompt) {
  for (const int size : {64, 128, 256}) {
    const TensorView keys = unread(DType::bfloat16, {4000, 16, 2, size});
    const TensorView queries = unread(DType::bfloat16, {602, 16, size});
    const Options options{.cu_seqlens_q = unread(DType::int32, {4}),
                          .seq_lens = unread(DType::int32, {3}),
                          .block_table = unread(DType::int32, {3, 2048}),
                          .max_seqlen_q = 600};
    EXPECT_TRUE(choose(make_request({queries, keys, keys}, options)).split) << size;
  }
}

TEST_P(Chooser, ADecodingStepsTileCanSharePrefixes) {
  for (const int batch : {2, 8, 256}) {
    for (const int size : {64, 128, 256}) {
      const Request step = paged({.batch = batch, .keys = 32768, .size = size, .kv_heads = 4});
      EXPECT_GT(gpu::sharing_rows(step, tile(step), tile(step).rows), 0) << batch << ' ' << size;
      EXPECT_TRUE(tile(step).scheduled) << batch << ' ' << size;
    }
  }
}

/// Else `prepare` would leave a few long sequences whole, and most of the GPU idle.
TEST_P(Chooser, NoLoneBlockIsTakenToOutrunItsLoads) {
  constexpr double kMostBytesInANanosecond = 60;
  for (const int size : {64, 128, 256, 576}) {
    const Shape shape{.batch = 8, .keys = 32768, .size = size, .heads = 8, .kv_heads = 1};
    const Request step = paged(shape, {}, size == 576 ? 512 : 0);
    const gpu::Candidate chosen = choose(step);
    const double bytes = 2.0 * (size == 576 ? size : 2 * size) * chosen.variant->tile.keys;
    const gpu::Paces paces = gpu::paces_of(step.config, chosen, menu().costs, kMultiprocessors);
    const float step_time = paces.step(gpu::busy_share(chosen.variant->tile, 8), 8, 8);
    EXPECT_LT(bytes / (paces.alone * step_time), kMostBytesInANanosecond) << chosen.name();
  }
}

TEST_P(Chooser, WholePromptsAndShortCachesNeedNoWorkspace) {
  EXPECT_EQ(partial_rows(paged({.batch = 4, .queries = 4096})), 0);
  EXPECT_EQ(partial_rows(paged({.batch = 4, .queries = 1, .keys = 64})), 0);
}

TEST_P(Chooser, TheWorkspaceStopsGrowingWithTheBatchAndTheKeys) {
  const auto rows = [](std::int64_t batch, std::int64_t keys) {
    return partial_rows(paged({.batch = batch, .keys = keys, .size = 128, .kv_heads = 4}));
  };
  EXPECT_GT(rows(640, 32768), 0);
  EXPECT_EQ(rows(640, 32768), rows(640, 262144));
  EXPECT_LE(rows(6400, 32768), 2 * rows(640, 32768));  // Its tile may run two blocks on each SM.
  EXPECT_EQ(rows(6400, 32768), rows(64000, 32768));
  EXPECT_EQ(rows(6400, 32768), rows(6400, 262144));
}

TEST_P(Chooser, AnInvariantPlansTileIgnoresTheBatch) {
  const Options invariant{.batch_invariant = true};
  const gpu::Variant* alone = choose(dense({.keys = 9000}, invariant)).variant;
  EXPECT_EQ(alone, choose(dense({.batch = 300, .queries = 700, .keys = 9000}, invariant)).variant);
  EXPECT_EQ(alone, choose(dense({.batch = 5, .keys = 20}, invariant)).variant);
  EXPECT_FALSE(alone->paired);
}

TEST_P(Chooser, AnInvariantPlanHasRoomOnlyForWhatItMaySplit) {
  const auto rows = [](std::int64_t heads) {
    const Shape shape{.batch = 256, .keys = 16384, .size = 576, .heads = heads, .kv_heads = 1};
    return partial_rows(paged(shape, {.batch_invariant = true}, 512));
  };
  EXPECT_EQ(rows(16), 256 * 16 * gpu::kInvariantSplits);
  EXPECT_EQ(rows(128), 0);
}

TEST_P(Chooser, AForcedCandidateIsTakenOrDeclined) {
  const Request request = paged({.batch = 8, .keys = 4096});
  for (const gpu::Candidate& candidate : gpu::list_candidates(menu(), request, h100())) {
    gpu::force_candidate(candidate.name());
    EXPECT_EQ(choose(request).name(), candidate.name());
  }
  gpu::force_candidate("no-such-tile");
  EXPECT_THROW(choose(request), Declined);
  gpu::force_candidate("");
}

TEST(CudaMenu, AppliesEveryFeature) {
  EXPECT_EQ(cuda::menu().capabilities.features.bits(), known_features().bits());
}

TEST(CudaMenu, HasOnlyTheTileForFloatsBeforeSm80) {
  const DeviceInfo t4{.compute_capability = 75, .cores = 40};
  EXPECT_EQ(gpu::choose(cuda::menu(), dense({.queries = 500}), t4).variant,
            &cuda::menu().variants.back());
}

TEST(HopperMenu, LongEncodersRunOnThePlainTileOfTheirSize) {
  for (const auto& [size, kernel] : {std::pair{40, 64}, {64, 64}, {72, 72}, {80, 80}, {88, 96}}) {
    const gpu::Tile tile =
        hopper_tile(dense({.batch = 8, .queries = 4000, .size = size}, {.causal = false}));
    EXPECT_EQ(tile.head_size, kernel);
    EXPECT_FALSE(tile.packed);
  }
}

TEST(HopperMenu, ANarrowWindowCountsAsShort) {
  const Options narrow{.causal = false, .window = {32, 32}};
  EXPECT_EQ(hopper_tile(dense({.batch = 8, .queries = 6000}, narrow)).rows, 64);
}

/// A plan cannot know that they are long, and the direct tile starts sooner.
TEST(HopperMenu, SmallKvHeadsAreFastestTwoAtATimeOnLongKeys) {
  const auto together = [](std::int64_t heads, std::int64_t kv_heads) {
    const Request step = paged({.batch = 64, .keys = 4096, .heads = heads, .kv_heads = kv_heads});
    const std::array known{gpu::Guess{{64, 1, 4096}}};
    const auto time = [&](const gpu::Candidate& candidate) {
      return gpu::estimate(step, known, candidate, hopper::menu().costs, kMultiprocessors);
    };
    return std::ranges::min(gpu::list_candidates(hopper::menu(), step, h100()), {}, time)
        .variant->tile.kv_heads;
  };
  EXPECT_EQ(together(32, 8), 2);
  EXPECT_EQ(together(12, 3), 1);
}

TEST(HopperMenu, ABlockHasItsSmAloneOnlyInAStepOfFewItems) {
  const auto blocks = [](std::int64_t batch) {
    return hopper_tile(
               paged({.batch = batch, .keys = 32768, .size = 128, .heads = 32, .kv_heads = 8}))
        .blocks_per_sm;
  };
  EXPECT_EQ(blocks(1), 1);
  EXPECT_EQ(blocks(9), 2);
}

TEST(HopperMenu, AWideHeadDecodesFromFp8OnADirectTile) {
  const TensorView keys = unread(DType::float8_e4m3, {4000, 16, 2, 512});
  const Options options{.seq_lens = unread(DType::int32, {8}),
                        .block_table = unread(DType::int32, {8, 2048})};
  const Request step =
      make_request({unread(DType::bfloat16, {8, 1, 16, 512}), keys, keys}, options);
  EXPECT_EQ(gpu::choose(hopper::menu(), step, h100()).name(), "fp8-direct-512-16x64+split");
}

TEST(HopperMenu, ALatentStepOfOneStripKeepsRoomForSharers) {
  for (const int batch : {2, 8, 256}) {
    const Shape shape{.batch = batch, .keys = 32768, .size = 576, .heads = 16, .kv_heads = 1};
    EXPECT_EQ(hopper_tile(paged(shape, {}, 512)).rows, 64) << batch;
  }
}

TEST(HopperMenu, OnlyBlocksThatShareKeysArePaired) {
  const auto paired = [](std::int64_t heads) {
    const Shape shape{.batch = 64, .keys = 4096, .size = 576, .heads = heads, .kv_heads = 1};
    return gpu::choose(hopper::menu(), paged(shape, {}, 512), h100()).variant->paired;
  };
  EXPECT_TRUE(paired(128));
  EXPECT_FALSE(paired(16));
}

TEST(HopperMenu, TheHostSchedulesOnlyStepsThatNeedNoBalancing) {
  const auto fixed = [](std::int64_t batch, std::int64_t keys, std::int64_t splits) {
    const Request request = paged({.batch = batch, .keys = keys, .size = 128, .kv_heads = 4});
    return gpu::fixed_splits(request, hopper_tile(request), splits, kMultiprocessors);
  };
  EXPECT_EQ(fixed(1, 65536, 500), kMultiprocessors / 4);
  EXPECT_EQ(fixed(8, 512, 1), 1);
  EXPECT_EQ(fixed(8, 16384, 128), 0);
  EXPECT_EQ(fixed(800, 512, 1), 0);
}

}  // namespace
}  // namespace regard::test
