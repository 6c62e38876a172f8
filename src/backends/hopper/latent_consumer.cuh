// The two warpgroups of a latent tile. Its 64 rows of 512 channels are more than one warpgroup's
// registers, so each holds half of the channels. The first makes the weights, for both.
#pragma once

#include <bit>
#include <cstdint>

#include "backends/hopper/epilogue.cuh"
#include "backends/hopper/products.cuh"
#include "backends/hopper/queries.cuh"
#include "backends/hopper/scores.cuh"
#include "backends/hopper/storage.cuh"
#include "gpu/attention/softmax.cuh"

namespace regard::hopper {

template <class Element, TileShape kShape>
class LatentConsumer {
 public:
  using Shared = PackedStorage<kShape>;

  __device__ LatentConsumer(const Params& params, Shared& shared, int warp)
      : params_(params),
        shared_(shared),
        queries_(params, shared, warp),
        leads_(warp < 4),
        first_row_(queries_.first_row(warp % 4)) {}

  __device__ void run() {
    if (!leads_) gpu::barrier_arrive(kTaken, kBoth);
    for (std::uint32_t item = 0;; ++item) {
      if (leads_) queries_.wait_for_work(item);
      const PackedWork& work = shared_.wait_for_work(item);
      if (gpu::warp_uniform(work.key_tiles) == 0) break;
      if (leads_) {
        lead(work, item);
      } else {
        follow(work);
      }
      write_packed_rows<Element>(params_, work, first_row_, leads_ ? 0 : kShape.own_channels(),
                                 softmax_, output_);
      queries_.forget(item);
    }
    if (leads_) gpu::barrier_sync(kTaken, kBoth);
  }

 private:
  using Softmax = gpu::OnlineSoftmax<Element>;
  static_assert(sizeof(Softmax) == sizeof(float4));

  // Named barriers around the handover.
  static constexpr int kGiven = 1;
  static constexpr int kTaken = 2;
  static constexpr int kBoth = 2 * gpu::kWarpgroupSize;

  __device__ void lead(const PackedWork& work, std::uint32_t item) {
    const bool active = gpu::warp_uniform(work.rows) > first_row_;
    const int key_tiles = gpu::warp_uniform(work.key_tiles);
    const OptionScores options(params_, work, first_row_);
    softmax_.reset();
    int first_key = gpu::warp_uniform(work.first_key);
    queries_.land();
#pragma unroll 1
    for (int tile = 0; tile < key_tiles; ++tile, first_key += kShape.keys) {
      float scores[kShape.keys / 2];
      shared_.wait_for_keys(params_, step_);
      start_scores<Element, kShape>(scores, gpu::shared_address(&shared_.queries), 0, keys());
      gpu::barrier_sync(kTaken, kBoth);
      gpu::wgmma_wait<0>();
      gpu::pin(scores);
      if (active) {
        options.adjust(scores, first_key);
        softmax_.next_tile(scores, options.scale_log2(), weights_, output_,
                           tile == 0 || options.rising());
#pragma unroll
        for (int i = 0; i < kShape.keys / 4; i += 4) {
          shared_.values.weights[i / 4][twin()] = {weights_[i], weights_[i + 1], weights_[i + 2],
                                                   weights_[i + 3]};
        }
        shared_.values.softmax[twin()] = std::bit_cast<float4>(softmax_);
      }
      gpu::barrier_arrive(kGiven, kBoth);
      mix(keys(), tile != 0);
    }
    queries_.release(item);
  }

  __device__ void follow(const PackedWork& work) {
    constexpr int kLeadersBytes = kShape.own_channels() * kElementBytes * kShape.keys;
    const bool active = gpu::warp_uniform(work.rows) > first_row_;
    const int key_tiles = gpu::warp_uniform(work.key_tiles);
#pragma unroll 1
    for (int tile = 0; tile < key_tiles; ++tile) {
      shared_.wait_for_keys(params_, step_);
      gpu::barrier_sync(kGiven, kBoth);
      if (active) {
#pragma unroll
        for (int i = 0; i < kShape.keys / 4; i += 4) {
          const uint4 four = shared_.values.weights[i / 4][twin()];
          weights_[i] = four.x;
          weights_[i + 1] = four.y;
          weights_[i + 2] = four.z;
          weights_[i + 3] = four.w;
        }
        softmax_.follow(std::bit_cast<Softmax>(shared_.values.softmax[twin()]), output_);
      }
      gpu::barrier_arrive(kTaken, kBoth);
      mix(keys() + kLeadersBytes, tile != 0);
    }
  }

  __device__ void mix(SharedAddress values, bool accumulate) {
    start_output<Element, kShape>(output_, weights_, values, accumulate);
    gpu::wgmma_wait<0>();
    gpu::pin(output_);
    shared_.release(params_, shared_.key_pipe, step_++);
  }

  __device__ SharedAddress keys() const {
    return gpu::shared_address(&shared_.keys[shared_.key_pipe.stage(step_)]);
  }

  __device__ static int twin() { return static_cast<int>(threadIdx.x) % gpu::kWarpgroupSize; }

  const Params& params_;
  Shared& shared_;
  PackedQueries<kShape> queries_;  // Only the leaders fetch them.
  bool leads_;
  int first_row_;
  std::uint32_t step_ = 0;  // Key tiles finished.
  Softmax softmax_{};
  std::uint32_t weights_[kShape.keys / 4] = {};
  float output_[kShape.own_channels() / 2] = {};
};

}  // namespace regard::hopper
