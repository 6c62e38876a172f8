// The main loop of a direct tile, for steps so short that a kernel's own instructions set their
// time: a lone warp takes some nanoseconds for each one that it meets for the first time.
//
// Four warps load their own keys. An item's rows make one, two or four strips of 16. The warps that
// share a strip take different keys with `mma.sync`, and join their results in shared memory. With
// a 16-bit cache, more than one strip goes to `wgmma` instead.
#pragma once

#include <cstdint>

#include "backends/hopper/direct_keys.cuh"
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
  using Products = DirectProducts<Element, kShape>;
  using Softmax = OnlineSoftmax<typename Products::Weight, kStepKeys>;

  static constexpr int kWarps = Shared::kConsumerWarps;
  static constexpr bool kUsesWgmma = !Products::kFp8;
  static constexpr Tile kTile = kTileOf<kShape>;
  static constexpr Tile kStepTile = [] {
    Tile step = kTile;
    step.keys = kStepKeys;
    return step;
  }();

  __device__ static void meet() { barrier_sync(kWarpgroupMeets, kWarpgroupSize); }

  __device__ SharedAddress keys_of(int stage, int warp) const {
    return shared_address(shared_.stages[stage]) + warp * kStepKeys * kWideBytes;
  }

  /// Fills the stages, with keys up to `end`.
  __device__ DirectLoader<kShape> start_loads(const Work& work, int end) const {
    DirectLoader<kShape> loader(params_, work, warp_);
#pragma unroll 1
    for (int stage = 0; stage < kShape.stages; ++stage) loader.send(keys_of(stage, warp_), end);
    return loader;
  }

  /// Calls `use(stage, first_key)` for each key tile. If `apart`, a warp reads only its own loads.
  template <class Use>
  __device__ void for_each_tile(const Work& work, std::uint32_t item, DirectLoader<kShape>& loader,
                                int end, bool apart, Use use) const {
    int first_key = warp_uniform(work.first_key);
#pragma unroll 1
    for (int left = warp_uniform(work.key_tiles), stage = 0; left > 0;
         --left, first_key += kShape.keys) {
      if (warp_ == 0 && left == min(warp_uniform(work.key_tiles), kDrawAhead<kShape>))
        shared_.demand.publish(item);
      copy_async_wait<kShape.stages - 1>();
      if (kUsesWgmma && !apart) fence_async_proxy();
      apart ? __syncwarp() : meet();
      use(stage, first_key);
      apart ? __syncwarp() : meet();
      loader.send(keys_of(stage, warp_), end);
      stage = stage + 1 == kShape.stages ? 0 : stage + 1;
    }
  }

  /// Each warp has a strip.
  __device__ void attend_together(const Work& work, std::uint32_t item) const {
    const int end = warp_uniform(work.first_key + work.key_tiles * kShape.keys);
    DirectLoader<kShape> loader = start_loads(work, end);
    const int first_row = warp_ * kFragmentRows;
    const SharedAddress queries = shared_address(shared_.queries);
    const std::byte* own = work.address<kTile>(params_, params_.q, first_row + lane_index_here());
#pragma unroll 1
    for (int row = 0; row < kFragmentRows; row += kGatheredRows) {
      gather_rows<kShape.wide_panels(), kDirectPanelBytes>(queries + first_row * kWideBytes, own,
                                                           row, params_.head_size * kElementBytes,
                                                           lane_index_here());
    }
    const ScoreRules<kTile> rules(params_, work, first_row);
    OnlineSoftmax<Element, kShape.keys> softmax;
    softmax.reset();
    Fragment<kShape.value_size> output{};
    copy_async_wait_all();
    for_each_tile(work, item, loader, end, false, [&](int stage, int first_key) {
      Fragment<kShape.keys> scores;
      PackedFragment<Element, kShape.keys> weights;
      start_scores<Element, kShape>(scores, queries, 0, keys_of(stage, 0));
      wgmma_wait<0>();
      pin(scores.elements);
      rules.apply(scores, first_row, {first_key, kSeen}, NoMaskRows{});
      softmax.next_tile(scores, rules.scale_log2(), weights, output,
                        !softmax.settled() || rules.rising());
      start_output<Element, kShape>(
          output, weights, keys_of(stage, 0) + kShape.wide_panels() * kDirectPanelBytes, true);
      wgmma_wait<0>();
      pin(output.elements);
    });
    write_rows<Element, kTile>(params_, work, first_row, 0, softmax, output);
  }

  /// Leaves each warp's results in shared memory, and returns the scale of their maxima.
  __device__ float attend(const Work& work, std::uint32_t item, int strips) const {
    const int end = warp_uniform(work.run.end);
    DirectLoader<kShape> loader = start_loads(work, end);
    const int first_row = (warp_ & (strips - 1)) * kFragmentRows;
    const int first_step = warp_ & -strips;
    const auto rows = [&] { return warp_uniform(work.rows) - first_row; };
    const Products products(params_, work, first_row);
    const ScoreRules<kStepTile> rules(params_, work, first_row);
    Softmax softmax;
    softmax.reset();
    typename Products::Output output{};
    for_each_tile(work, item, loader, end, strips == 1, [&](int stage, int first_key) {
#pragma unroll 1
      for (int step = first_step; step < first_step + strips; ++step) {
        const KeyTile keys{first_key + step * kStepKeys, kSeen};
        if (keys.first_key >= end) break;
        typename Softmax::Scores scores;
        typename Softmax::Weights weights;
        products.score(scores, keys_of(stage, step));
        rules.apply(scores, first_row, keys, NoMaskRows{});
        softmax.next_tile(scores, rules.scale_log2(), weights, output,
                          !softmax.settled() || rules.rising());
        Products::mix(output, weights, keys_of(stage, step));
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
