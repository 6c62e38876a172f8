// The main loop of a direct tile, for steps so short that a kernel's own instructions set their
// time: a lone warp takes some nanoseconds for each one that it meets for the first time.
//
// An item's rows make one, two or four strips of 16. The warps that share a strip take different
// keys with `mma.sync`, and join their results in shared memory. With a 16-bit cache, more than one
// strip goes to `wgmma` instead.
#pragma once

#include <cstdint>

#include "backends/hopper/direct_products.cuh"
#include "backends/hopper/direct_strip.cuh"
#include "backends/hopper/products.cuh"
#include "gpu/attention/scores.cuh"
#include "gpu/attention/softmax.cuh"
#include "gpu/schedule/joining.cuh"

namespace regard::hopper {

template <class Element, TileShape kShape>
class DirectLoop {
 public:
  using Shared = DirectStorage<kShape>;

  __device__ DirectLoop(const Params& params, Shared& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  __device__ void run() const {
#pragma unroll 1
    for (std::uint32_t item = 0;; ++item) {
      const Work& work = shared_.wait_for_work(item);
      if (warp_uniform(work.key_tiles) == 0) return;
      const int rows = warp_uniform(work.rows);
      if (kUsesWgmma && rows > kFragmentRows) {
        if constexpr (kUsesWgmma) attend_together(work, item);
      } else if constexpr (kShape.halved()) {
        attend_halved_strip<Element, kShape>(params_, shared_, work, item, warp_);
      } else {
        const int strips = kUsesWgmma || rows <= kFragmentRows ? 1
                           : rows <= 2 * kFragmentRows         ? 2
                                                               : 4;
        const float scale_log2 = attend(work, item, strips);
        meet();
        finish(work, strips, scale_log2);
      }
      __syncwarp();
      shared_.work_pipe.release(item);
      meet();
    }
  }

 private:
  using Stream = DirectStream<kShape>;
  using Products = DirectProducts<Element, kShape>;
  using Softmax = OnlineSoftmax<typename Products::Weight, kStepKeys>;

  static constexpr int kWarps = Shared::kConsumerWarps;
  static constexpr bool kUsesWgmma = Shared::kUsesWgmma;
  static constexpr Tile kTile = kTileOf<kShape>;
  static constexpr Tile kStepTile = [] {
    Tile step = kTile;
    step.keys = kStepKeys;
    return step;
  }();

  __device__ static void meet() { meet_consumers<kShape>(); }

  /// Each warp has a strip. A latent tile's two warpgroups make the same weights, each for its half
  /// of the channels.
  __device__ void attend_together(const Work& work, std::uint32_t item) const {
    DirectStream<kShape, Shared::kWgmmaStages> stream(params_, shared_, work, warp_,
                                                      Stream::whole_tiles(work));
    const int warpgroup = kShape.latent() ? warp_ / 4 : 0;
    const int first_row = (warp_ - 4 * warpgroup) * kFragmentRows;
    const int first_channel = warpgroup * kShape.own_channels();
    const std::byte* own = work.address<kTile>(params_, params_.q, first_row + lane_index_here());
#pragma unroll 1
    for (int row = 0; row < kFragmentRows / kShape.warpgroups; row += kGatheredRows) {
      gather_rows<kShape.wide_panels(), kDirectPanelBytes>(
          shared_.queries() + first_row * kWideBytes, own, row + warpgroup * kGatheredRows,
          params_.head_size * kElementBytes, lane_index_here());
    }
    const ScoreRules<kTile> rules(params_, work, first_row);
    OnlineSoftmax<Element, kShape.keys> softmax;
    softmax.reset();
    Fragment<kShape.own_channels()> output{};
    copy_async_wait_all();
    stream.template for_each_whole_tile<true>(
        item, [&](SharedAddress tile, int first_key, auto refill) {
          Fragment<kShape.keys> scores;
          PackedFragment<Element, kShape.keys> weights;
          start_scores<Element, kShape>(scores, queries_address<kShape>(shared_), 0, tile);
          refill();
          wgmma_wait<0>();
          pin(scores.elements);
          rules.apply(scores, first_row, {first_key, kSeen}, NoMaskRows{});
          softmax.next_tile(scores, rules.scale_log2(), weights, output,
                            !softmax.settled() || rules.rising());
          const int panel = kShape.latent() ? first_channel / kWideChannels : kShape.wide_panels();
          start_output<Element, kShape>(output, weights, tile + panel * kDirectPanelBytes, true);
          wgmma_wait<0>();
          pin(output.elements);
        });
    write_rows<Element, kTile>(params_, work, first_row, first_channel, softmax, output);
  }

  /// Leaves each warp's results in shared memory, and returns the scale of their maxima.
  __device__ float attend(const Work& work, std::uint32_t item, int strips) const {
    const int end = warp_uniform(work.run.end);
    Stream stream(params_, shared_, work, warp_, end);
    const int first_row = (warp_ & (strips - 1)) * kFragmentRows;
    const int first_step = warp_ & -strips;
    const auto rows = [&] { return warp_uniform(work.rows) - first_row; };
    const Products products(params_, shared_, work, first_row);
    const ScoreRules<kStepTile> rules(params_, work, first_row);
    Softmax softmax;
    softmax.reset();
    typename Products::Output output{};
    stream.for_each_tile(item, strips == 1, [&](SharedAddress tile, int first_key) {
#pragma unroll 1
      for (int step = first_step; step < first_step + strips; ++step) {
        const KeyTile keys{first_key + step * kStepKeys, kSeen};
        if (keys.first_key >= end) break;
        const SharedAddress own_keys = tile + step * kStepKeys * kWideBytes;
        typename Softmax::Scores scores;
        typename Softmax::Weights weights;
        products.score(scores, own_keys);
        rules.apply(scores, first_row, keys, NoMaskRows{});
        softmax.next_tile(scores, rules.scale_log2(), weights, output,
                          !softmax.settled() || rules.rising());
        Products::mix(output, weights.block(0), own_keys);
      }
    });

    meet();  // The results take the keys' place.
    for_each_half([&](int half) {
      if (lane_row(half, 0) >= rows()) return;
      const int row = warp_ * kFragmentRows + lane_row(half);
      shared_.results.sums[row] = softmax.sum(half);
      Products::store(shared_.results.out[row], output, half);
    });
    return rules.scale_log2();
  }

  /// Each row has an equal share of the threads, which join its warps' results four channels at a
  /// time.
  __device__ void finish(const Work& work, int strips, float scale_log2) const {
    const int shift = 3 - strips / 2;
    const int index = static_cast<int>(threadIdx.x) >> shift;
    const int first_channel = 4 * (static_cast<int>(threadIdx.x) - (index << shift));
    if (index >= work.rows) return;
    const auto for_each_warp = [&](auto visit) {
#pragma unroll
      for (int n = 0; n < kWarps; ++n) {
        if (n * strips < kWarps) visit(n, index + n * strips * kFragmentRows);
      }
    };
    PartialSum all{scale_log2};
    float weights[kWarps];
    for_each_warp(
        [&](int, int row) { all.sum.max = fmaxf(all.sum.max, shared_.results.sums[row].max); });
    for_each_warp([&](int n, int row) {
      weights[n] = all.weight(shared_.results.sums[row].max);
      all.sum.total += weights[n] * shared_.results.sums[row].total;
    });

    const Partials& partials = params_.partials;
    const Row row = work.row<kTile>(params_, index);
    const bool split = work.cut.splits > 1;
    float factor = Softmax::kUnit;
    std::byte* to = nullptr;
    if (split) {
      const std::int64_t place = work.partial_row<kTile>(params_, row);
      if (place >= partials.rows) return;
      if (first_channel == 0) partials.sums[place] = all.sum;
      to = reinterpret_cast<std::byte*>(partials.out + place * partials.pitch);
    } else {
      const RowPlace place{work.sequence, work.queries.start + row.query, row.head, work.kv_head};
      factor *= finish_row<kTile.support>(params_, place, all.sum, first_channel == 0);
      to = params_.out.at(place.sequence, place.token, place.head);
    }
#pragma unroll 1
    for (int channel = first_channel; channel < params_.value_size; channel += 4 << shift) {
      float4 sum{};
      for_each_warp([&](int n, int own) {
        const auto [x, y, z, w] =
            reinterpret_cast<const float4&>(shared_.results.out[own][channel]);
        sum = {sum.x + weights[n] * x, sum.y + weights[n] * y, sum.z + weights[n] * z,
               sum.w + weights[n] * w};
      });
      sum = {sum.x * factor, sum.y * factor, sum.z * factor, sum.w * factor};
      if (split) {
        reinterpret_cast<float4*>(to)[channel / 4] = sum;
      } else {
        reinterpret_cast<uint2*>(to)[channel / 4] = {pack<Element>(sum.x, sum.y),
                                                     pack<Element>(sum.z, sum.w)};
      }
    }
  }

  const Params& params_;
  Shared& shared_;
  int warp_;
};

}  // namespace regard::hopper
