// The main loop of a direct tile, for steps so short that a kernel's own instructions set their
// time: a lone warp takes some nanoseconds for each one that it meets for the first time.
//
// Four warps load their own keys and multiply with `mma.sync`, so nothing is handed from warp to
// warp before the end. An item's rows make one, two or four strips of 16. The warps that share a
// strip take different keys, and join their results in shared memory.
#pragma once

#include <cstdint>

#include "backends/hopper/direct_keys.cuh"
#include "gpu/arch/wgmma.cuh"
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
      const int strips = rows <= kFragmentRows ? 1 : rows <= 2 * kFragmentRows ? 2 : 4;
      const float scale_log2 = attend(work, item, strips);
      meet();
      finish(work, strips, scale_log2);
      __syncwarp();
      shared_.work_pipe.release(item);
      meet();
    }
  }

 private:
  using Products = DirectProducts<Element, kShape>;
  using Softmax = OnlineSoftmax<typename Products::Weight, kStepKeys>;

  static constexpr int kWarps = Shared::kConsumerWarps;
  static constexpr Tile kTile = kTileOf<kShape>;
  static constexpr Tile kStepTile = [] {
    Tile step = kTile;
    step.keys = kStepKeys;
    return step;
  }();

  __device__ static void meet() { barrier_sync(kWarpgroupMeets, kWarpgroupSize); }

  /// With one strip, a warp reads only the keys that it loaded.
  __device__ static void meet_readers(int strips) { strips == 1 ? __syncwarp() : meet(); }

  __device__ SharedAddress keys_of(int stage, int warp) const {
    return shared_address(shared_.stages[stage][warp * kStepKeys]);
  }

  /// Leaves each warp's results in shared memory, and returns the scale of their maxima.
  __device__ float attend(const Work& work, std::uint32_t item, int strips) const {
    DirectLoader<kShape> loader(params_, work, warp_);
#pragma unroll 1
    for (int stage = 0; stage < kShape.stages; ++stage) loader.send(keys_of(stage, warp_));

    const int first_row = (warp_ & (strips - 1)) * kFragmentRows;
    const int first_step = warp_ & -strips;
    const auto rows = [&] { return warp_uniform(work.rows) - first_row; };
    const Products products(params_, work, first_row);
    const ScoreRules<kStepTile> rules(params_, work, first_row);
    Softmax softmax;
    softmax.reset();
    typename Products::Output output{};
    const int end = rows() > 0 ? warp_uniform(work.run.end) : 0;
    int first_key = warp_uniform(work.first_key);
#pragma unroll 1
    for (int left = warp_uniform(work.key_tiles), stage = 0; left > 0;
         --left, first_key += kShape.keys) {
      if (warp_ == 0 && left == min(warp_uniform(work.key_tiles), kDrawAhead<kShape>))
        shared_.demand.publish(item);
      copy_async_wait<kShape.stages - 1>();
      meet_readers(strips);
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
      meet_readers(strips);
      loader.send(keys_of(stage, warp_));
      stage = stage + 1 == kShape.stages ? 0 : stage + 1;
    }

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
