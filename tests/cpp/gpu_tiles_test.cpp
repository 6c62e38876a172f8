// The GPU backends' choices of tile and split, which are made on the host.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>

#include "backends/cuda/tiles.hpp"
#include "backends/hopper/splitting.hpp"
#include "backends/hopper/tiles.hpp"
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

hopper::TileShape hopper_tile(const Request& request) {
  return hopper::kTiles.at(hopper::choose_tile(request, kMultiprocessors)).shape;
}

cuda::TileShape cuda_tile(const Request& request) {
  return cuda::kTiles.at(cuda::choose_tile(request));
}

TEST(HopperTiles, HeadSizesRunOnTheNextLargerKernel) {
  for (const auto& [size, kernel] :
       {std::pair{8, 32}, {32, 32}, {40, 64}, {64, 64}, {72, 72}, {80, 80}, {88, 96}, {104, 128}}) {
    EXPECT_EQ(hopper_tile(dense({.queries = 500, .size = size})).head_size, kernel);
  }
}

TEST(HopperTiles, GrowWithTheLength) {
  for (const int size : {64, 72, 80, 96, 128}) {
    EXPECT_EQ(hopper_tile(dense({.batch = 500, .queries = 40, .size = size})).rows(), 64);
    EXPECT_GE(hopper_tile(dense({.batch = 8, .queries = 6000, .size = size})).rows(), 128);
  }
}

TEST(HopperTiles, ANarrowWindowCountsAsShort) {
  EXPECT_EQ(hopper_tile(dense({.batch = 8, .queries = 6000}, {.window = {32, 32}})).rows(), 64);
}

TEST(HopperTiles, OneLongSequenceAmongShortOnesDecides) {
  const TensorView rows = unread(DType::bfloat16, {16000 + 999 * 20, 16, 80});
  Options options{.cu_seqlens_q = unread(DType::int32, {1001})};
  EXPECT_EQ(hopper_tile(make_request({rows, rows, rows}, options)).rows(), 64);
  options.max_seqlen_q = options.max_seqlen_k = 16000;
  EXPECT_GE(hopper_tile(make_request({rows, rows, rows}, options)).rows(), 128);
}

TEST(HopperTiles, CoverEveryPagedHeadSize) {
  for (int size = 8; size <= hopper::kLargestHead; size += 8) {
    const hopper::TileShape decode = hopper_tile(paged({.queries = 1, .keys = 512, .size = size}));
    const hopper::TileShape prefill = hopper_tile(paged({.queries = 512, .size = size}));
    for (const hopper::TileShape& tile : {decode, prefill}) {
      EXPECT_EQ(tile.kind, hopper::Kind::packed) << size;
      EXPECT_GE(tile.head_size, size);
      EXPECT_GE(tile.value_size, size);
    }
    EXPECT_TRUE(decode.thin()) << size;
    EXPECT_GE(prefill.rows(), 128) << size;
  }
}

TEST(HopperTiles, CoverEveryLatentSize) {
  for (int size = 16; size <= hopper::kLatentTile.head_size; size += 8) {
    for (const int value_size : {8, std::min(size - 8, hopper::kLatentTile.value_size)}) {
      const hopper::TileShape tile =
          hopper_tile(paged({.keys = 512, .size = size, .kv_heads = 1}, {}, value_size));
      EXPECT_EQ(tile.latent(), size > hopper::kLargestHead) << size;
      EXPECT_GE(tile.head_size, size);
      EXPECT_GE(tile.value_size, value_size);
    }
  }
}

TEST(HopperTiles, OptionsAndUnpagedDecodingGetPackedTiles) {
  EXPECT_TRUE(hopper_tile(dense({.queries = 500})).plain());
  EXPECT_FALSE(hopper_tile(dense({.queries = 500}, {.softcap = 30})).plain());
  EXPECT_FALSE(hopper_tile(dense({.queries = 1, .keys = 9000})).plain());
  EXPECT_FALSE(hopper_tile(dense({.queries = 1, .keys = 100, .kv_heads = 4})).plain());
}

TEST(HopperTiles, SmallKvHeadsDecodeTwoAtATime) {
  const auto together = [](std::int64_t size, std::int64_t heads, std::int64_t kv_heads) {
    return hopper_tile(paged({.keys = 512, .size = size, .heads = heads, .kv_heads = kv_heads}))
        .kv_heads;
  };
  EXPECT_EQ(together(64, 32, 8), 2);
  EXPECT_EQ(together(64, 12, 3), 1);
  EXPECT_EQ(together(64, 96, 2), 1);
}

TEST(HopperTiles, LongDecodingTakesOneBlockAnSm) {
  const auto blocks = [](std::int64_t keys, const Options& options = {}) {
    const Request request = paged({.batch = 64, .keys = keys, .size = 128}, options);
    return hopper::blocks_per_sm(request, hopper_tile(request));
  };
  EXPECT_EQ(blocks(4096), 1);
  EXPECT_EQ(blocks(128), 2);
  EXPECT_EQ(blocks(4096, {.window = {100, 0}}), 2);
}

TEST(HopperTiles, OnlyLongRunsOfSharedKeysArePaired) {
  const auto paired = [](std::int64_t queries, std::int64_t keys, const Options& options = {}) {
    const Request request = paged(
        {.batch = 2, .queries = queries, .keys = keys, .size = 128, .heads = 8, .kv_heads = 2},
        options);
    return hopper::prefers_pairs(request, hopper_tile(request));
  };
  EXPECT_TRUE(paired(4096, 4096));
  EXPECT_FALSE(paired(512, 512));
  EXPECT_FALSE(paired(1, 4096));
  EXPECT_FALSE(paired(4096, 4096, {.window = {100, 0}}));
  EXPECT_FALSE(paired(4096, 4096, {.batch_invariant = true}));
}

std::int64_t hopper_splits(const Request& request) {
  return hopper::most_splits(request, hopper_tile(request), kMultiprocessors);
}

std::int64_t hopper_partial_rows(const Request& request) {
  return hopper::partial_rows(request, hopper_tile(request), hopper_splits(request),
                              kMultiprocessors);
}

int hopper_fixed_splits(const Request& request) {
  return hopper::fixed_splits(request, hopper_tile(request), hopper_splits(request),
                              kMultiprocessors);
}

TEST(HopperSplitting, OneLongDecodeCanFillTheDevice) {
  const Request request = paged({.keys = 65536, .size = 128, .heads = 4, .kv_heads = 1});
  EXPECT_EQ(hopper_fixed_splits(request), kMultiprocessors);
  EXPECT_GE(hopper_partial_rows(request), 4 * kMultiprocessors);
}

TEST(HopperSplitting, TheHostSchedulesOnlyStepsThatNeedNoBalancing) {
  const auto fixed = [](std::int64_t batch, std::int64_t keys) {
    return hopper_fixed_splits(paged({.batch = batch, .keys = keys, .size = 128, .kv_heads = 4}));
  };
  EXPECT_EQ(fixed(8, 512), 1);
  EXPECT_EQ(fixed(8, 16384), 0);
  EXPECT_EQ(fixed(800, 512), 0);
}

TEST(HopperSplitting, WholePromptsAndShortCachesNeedNoWorkspace) {
  EXPECT_EQ(hopper_partial_rows(paged({.batch = 4, .queries = 4096})), 0);
  EXPECT_EQ(hopper_partial_rows(paged({.batch = 4, .queries = 1, .keys = 256})), 0);
}

TEST(HopperSplitting, AnInvariantPlanHasRoomOnlyForWhatItMaySplit) {
  const auto rows = [](std::int64_t heads) {
    const Shape shape{.batch = 256, .keys = 16384, .size = 576, .heads = heads, .kv_heads = 1};
    return hopper_partial_rows(paged(shape, {.batch_invariant = true}, 512));
  };
  EXPECT_EQ(rows(16), 256 * 16 * hopper::kInvariantSplits);
  EXPECT_EQ(rows(128), 0);
}

TEST(HopperSplitting, TheWorkspaceStopsGrowingWithTheBatchAndTheKeys) {
  const auto rows = [](std::int64_t batch, std::int64_t keys) {
    return hopper_partial_rows(paged({.batch = batch, .keys = keys, .size = 128, .kv_heads = 4}));
  };
  EXPECT_EQ(rows(640, 4096), rows(6400, 4096));
  EXPECT_EQ(rows(640, 4096), rows(640, 262144));
}

TEST(CudaTiles, CoverEveryHeadSizeAndOption) {
  for (int size = 8; size <= kMaxHeadSize; size += 8) {
    for (const int queries : {1, 50, 4000}) {
      EXPECT_GE(cuda_tile(dense({.queries = queries, .size = size})).head_size, size);
      const cuda::TileShape capped =
          cuda_tile(dense({.queries = queries, .size = size}, {.softcap = 30}));
      EXPECT_GE(capped.head_size, size);
      EXPECT_TRUE(capped.general);
    }
  }
}

TEST(CudaTiles, OneLongDecodeFillsTheDevice) {
  constexpr int kBlocks = 1000;
  const Request request = dense({.keys = 100000, .size = 128, .heads = 8, .kv_heads = 2});
  const cuda::TileShape tile = cuda_tile(request);
  EXPECT_EQ(tile.rows(), 16);
  EXPECT_EQ(cuda::most_items(request, tile) * cuda::choose_splitting(request, tile, kBlocks).most,
            kBlocks);
}

TEST(CudaTiles, ALargePrefillIsNotSplit) {
  const Request request = dense({.batch = 4, .queries = 4000, .size = 128});
  EXPECT_EQ(cuda_tile(request).rows(), 128);
  EXPECT_EQ(cuda::choose_splitting(request, cuda_tile(request), 264).most, 1);
}

TEST(GpuTiles, IgnoreTheBatchWhenAskedTo) {
  const Options invariant{.batch_invariant = true};
  const Request alone = dense({.keys = 9000}, invariant);
  const Request among_others = dense({.batch = 300, .queries = 700, .keys = 9000}, invariant);
  EXPECT_EQ(hopper::choose_tile(alone, kMultiprocessors),
            hopper::choose_tile(among_others, kMultiprocessors));
  EXPECT_EQ(cuda::choose_tile(alone), cuda::choose_tile(among_others));
  EXPECT_EQ(cuda::choose_splitting(alone, cuda_tile(alone), 1000).most, 1);
}

}  // namespace
}  // namespace regard::test
