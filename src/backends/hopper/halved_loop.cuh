// The main loop of a wide or latent tile. Its 64 rows of 512 channels are more than one warpgroup's
// registers, so each of two holds half of the channels. The first makes the weights, for both.
#pragma once

#include <bit>
#include <cstdint>

#include "backends/hopper/products.cuh"
#include "backends/hopper/queries.cuh"
#include "backends/hopper/widener.cuh"
#include "gpu/attention/finish.cuh"
#include "gpu/attention/scores.cuh"
#include "gpu/attention/softmax.cuh"

namespace regard::hopper {

template <class Element, TileShape kShape>
class HalvedLoop {
 public:
  using Shared = PackedStorage<kShape>;

  __device__ HalvedLoop(const Params& params, Shared& shared, int warp)
      : params_(params),
        shared_(shared),
        queries_(params, shared, warp),
        warp_(warp),
        leads_(warp < 4),
        first_row_(queries_.first_row(warp % 4)) {}

  __device__ void run() {
    if (!leads_) barrier_arrive(kTaken, kBoth);
    for (std::uint32_t item = 0;; ++item) {
      if (leads_) queries_.wait_for_work(item);
      const Work& work = shared_.wait_for_work(item);
      const int key_tiles = warp_uniform(work.key_tiles);
      if (key_tiles == 0) break;
      const bool has_rows = warp_uniform(work.rows) > first_row_;
      if (kShape.latent() && params_.fp8) share_ = share_of<kShape>(params_, work, warp_);
      if (leads_) {
        if constexpr (kShape.latent()) {
          lead(work, key_tiles, has_rows);
        } else {
          lead_ahead(work, key_tiles, has_rows);
        }
        queries_.release(item);
      } else {
        follow(work, key_tiles, has_rows);
      }
      write_rows<Element, kTileOf<kShape>>(params_, work, first_row_,
                                           leads_ ? 0 : kShape.own_channels(), softmax_, output_);
      queries_.forget(item);
    }
    if (leads_) barrier_sync(kTaken, kBoth);
  }

 private:
  using Softmax = OnlineSoftmax<Element, kShape.keys>;

  // Named barriers around the handover.
  static constexpr int kGiven = 1;
  static constexpr int kTaken = 2;
  static constexpr int kBoth = 2 * kWarpgroupSize;

  /// A latent tile's values hold its keys' stage, so each tile is finished before the next begins.
  __device__ void lead(const Work& work, int key_tiles, bool has_rows) {
    const ScoreRules<kTileOf<kShape>> rules(params_, work, first_row_);
    softmax_.reset();
    int first_key = warp_uniform(work.first_key);
    queries_.land();
#pragma unroll 1
    for (int tile = 0; tile < key_tiles; ++tile, first_key += kShape.keys) {
      typename Softmax::Scores scores;
      wait_for_keys();
      start_scores<Element, kShape>(scores, shared_address(&shared_.queries), 0, keys());
      barrier_sync(kTaken, kBoth);
      wgmma_wait<0>();
      pin(scores.elements);
      if (has_rows) {
        rules.apply(scores, first_row_, {first_key, kSeen}, NoMaskRows{});
        softmax_.next_tile(scores, rules.scale_log2(), weights_, output_,
                           !softmax_.settled() || rules.rising());
        hand_over();
      }
      barrier_arrive(kGiven, kBoth);
      mix(0, tile != 0);
    }
  }

  /// Each tile's scores go to the tensor cores before both output products of the tile before it,
  /// which then run during its softmax.
  __device__ void lead_ahead(const Work& work, int key_tiles, bool has_rows) {
    const ScoreRules<kTileOf<kShape>> rules(params_, work, first_row_);
    softmax_.reset();
    int first_key = warp_uniform(work.first_key);
    queries_.land();
    typename Softmax::Scores scores;
    const auto start = [&] {
      wait_for_keys();
      start_scores<Element, kShape>(scores, shared_address(&shared_.queries), 0, keys());
    };
    start();
    wgmma_wait<0>();
#pragma unroll 1
    for (int tile = 0;; ++tile, first_key += kShape.keys) {
      pin(scores.elements);
      shared_.release(params_, shared_.key_pipe, step_);
      if (has_rows) rules.apply(scores, first_row_, {first_key, kSeen}, NoMaskRows{});
      const bool done =
          softmax_.template try_tile<kShape.keys / 4, 2>(scores, rules.scale_log2(), weights_, [&] {
            // It returns at once, but as a loop it keeps ptxas from moving the next wait up.
            if (tile != 0) shared_.value_pipe.wait_full(step_ - 1);
            wgmma_wait<0>();
            pin(output_.elements);
            if (tile != 0) shared_.release(params_, shared_.value_pipe, step_ - 1);
          });
      if (has_rows && !done)
        softmax_.next_tile(scores, rules.scale_log2(), weights_, output_, true);
      barrier_sync(kTaken, kBoth);
      if (has_rows) hand_over();
      if (tile + 1 == key_tiles) break;
      const SharedAddress values = wait_for_values();
      ++step_;
      start();
      barrier_arrive(kGiven, kBoth);
      start_output<Element, kShape>(output_, weights_, values, tile != 0);
      wgmma_wait<1>();
    }
    barrier_arrive(kGiven, kBoth);
    mix(0, key_tiles != 1);
  }

  __device__ void hand_over() {
    for_each_handed(
        [](uint4& handed, std::uint32_t* own) { handed = {own[0], own[1], own[2], own[3]}; });
    shared_.handover.softmax[twin()] = std::bit_cast<float4>(softmax_.state());
  }

  __device__ void follow(const Work& work, int key_tiles, bool has_rows) {
    constexpr int kLeadersBytes = kShape.own_channels() * kElementBytes * kShape.keys;
    const float scale_log2 = params_.scores.scaling_of<kFinishingSupport>(work.kv_head).last_log2;
#pragma unroll 1
    for (int tile = 0; tile < key_tiles; ++tile) {
      if constexpr (kShape.latent()) wait_for_keys();
      barrier_sync(kGiven, kBoth);
      if (has_rows) {
        for_each_handed([](uint4 handed, std::uint32_t* own) {
          own[0] = handed.x, own[1] = handed.y, own[2] = handed.z, own[3] = handed.w;
        });
        softmax_.follow(std::bit_cast<typename Softmax::State>(shared_.handover.softmax[twin()]),
                        scale_log2, output_);
      }
      barrier_arrive(kTaken, kBoth);
      mix(kLeadersBytes, tile != 0);
    }
  }

  __device__ void wait_for_keys() {
    if (kShape.latent() && params_.fp8)
      widen_keys<Element>(params_, shared_, step_, share_, Shared::kConsumerWarps);
    shared_.wait_for_keys(params_, step_);
  }

  __device__ SharedAddress wait_for_values() {
    if constexpr (kShape.latent()) return keys();
    shared_.wait_for_values(params_, step_);
    return shared_address(&shared_.values[shared_.value_pipe.stage(step_)]);
  }

  /// The weights in shared memory and in registers, four pairs at a time.
  template <class Visit>
  __device__ void for_each_handed(Visit visit) {
#pragma unroll
    for (int n = 0; n < kShape.keys / 16; ++n)
      visit(shared_.handover.weights[n][twin()], &weights_.pairs[4 * n]);
  }

  /// This warpgroup's channels begin `offset` bytes into the tile of values.
  __device__ void mix(int offset, bool has_output) {
    auto& pipe = kShape.latent() ? shared_.key_pipe : shared_.value_pipe;
    start_output<Element, kShape>(output_, weights_, wait_for_values() + offset, has_output);
    wgmma_wait<0>();
    pin(output_.elements);
    shared_.release(params_, pipe, step_++);
  }

  __device__ SharedAddress keys() const {
    return shared_address(&shared_.keys[shared_.key_pipe.stage(step_)]);
  }

  __device__ static int twin() { return static_cast<int>(threadIdx.x) % kWarpgroupSize; }

  const Params& params_;
  Shared& shared_;
  PackedQueries<kShape> queries_;  // Only the leaders fetch them.
  int warp_;
  int share_ = 0;  // Of the widening.
  bool leads_;
  int first_row_;
  std::uint32_t step_ = 0;  // Key tiles finished.
  Softmax softmax_{};
  typename Softmax::Weights weights_{};
  Fragment<kShape.own_channels()> output_{};
};

}  // namespace regard::hopper
