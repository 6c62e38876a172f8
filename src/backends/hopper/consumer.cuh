// A warpgroup that computes attention for 64 queries of each tile that the producer sends.
#pragma once

#include <cstdint>

#include "backends/hopper/epilogue.cuh"
#include "backends/hopper/params.cuh"
#include "backends/hopper/products.cuh"
#include "device/softmax.cuh"

namespace regard::hopper {

/// Warpgroups start their products in rotation, so that while one has the tensor cores the others
/// are in their softmax.
template <int kWarpgroups>
class Turns {
 public:
  __device__ explicit Turns(int warpgroup) : warpgroup_(warpgroup) {
    if (warpgroup == kWarpgroups - 1) pass();
  }

  __device__ void take() const {
    if constexpr (kWarpgroups > 1) device::barrier_sync(1 + warpgroup_, kPair);
  }

  __device__ void pass() const {
    if constexpr (kWarpgroups > 1) {
      device::barrier_arrive(warpgroup_ == kWarpgroups - 1 ? 1 : 2 + warpgroup_, kPair);
    }
  }

  /// Takes the turn that the last warpgroup passed last.
  __device__ void close() const {
    if (warpgroup_ == 0) take();
  }

 private:
  static constexpr int kPair = 2 * device::kWarpgroupSize;

  int warpgroup_;
};

/// Each turn starts the scores of one key tile and the output product of the tile before it, even
/// where that one belongs to the previous query tile, so the tensor cores stay fed across tiles.
template <class Element, TileShape kShape>
class Consumer {
 public:
  using Shared = SharedStorage<kShape>;

  __device__ Consumer(const Params& params, Shared& shared, int warp)
      : params_(params), shared_(shared), warp_(warp), turns_(warpgroup()) {}

  __device__ void run() {
    bool unfinished = false;  // The previous query tile lacks its last product.
    for (;; ++item_) {
      shared_.query_pipe.wait_full(item_);
      const int key_tiles = device::warp_uniform(work(item_).key_tiles);
      const bool has_rows =
          device::warp_uniform(work(item_).rows) > warpgroup() * kRowsPerWarpgroup;
      if (has_rows && unfinished) {
        multiply<true, true>();
      } else if (has_rows) {
        multiply<true, false>();
      } else if (unfinished) {
        multiply<false, true>();
      } else {
        multiply<false, false>();
      }
      if (has_rows && key_tiles == 1) shared_.query_pipe.release(item_);
      if (unfinished) {
        write_rows<Element, kShape>(params_, work(item_ - 1), warp_,
                                    device::shared_address(shared_.staging[warp_]), softmax_,
                                    output_);
      }
      if (key_tiles == 0) break;
      if (has_rows) {
        attend(key_tiles);
      } else {
        stand_by(key_tiles);
      }
      unfinished = has_rows;
    }
    turns_.close();
    if (device::elect_one()) device::tma_store_wait_read();
  }

 private:
  __device__ int warpgroup() const { return kShape.warpgroups == 1 ? 0 : warp_ / 4; }

  __device__ const Work& work(std::uint32_t item) const {
    return shared_.work[item % Shared::kWorkSlots];
  }

  /// One turn: the scores of key tile `step_`, and the output product of the tile before it.
  template <bool kScores, bool kOutput>
  __device__ void multiply() {
    if constexpr (kScores) shared_.key_pipe.wait_full(step_);
    if constexpr (kOutput) shared_.value_pipe.wait_full(step_ - 1);
    turns_.take();
    if constexpr (kScores) {
      start_scores<Element, kShape>(
          scores_, device::shared_address(&shared_.queries[shared_.query_pipe.stage(item_)]),
          warpgroup(), device::shared_address(&shared_.keys[shared_.key_pipe.stage(step_)]));
    }
    if constexpr (kOutput) {
      start_output<Element, kShape>(
          output_, weights_,
          device::shared_address(&shared_.values[shared_.value_pipe.stage(step_ - 1)]),
          accumulate_);
    }
    turns_.pass();
    if constexpr (kScores) {
      device::wgmma_wait<kOutput ? 1 : 0>();
      shared_.key_pipe.release(step_);
    }
    if constexpr (kOutput) {
      device::wgmma_wait<0>();
      device::pin(output_);
      shared_.value_pipe.release(step_ - 1);
    }
    if constexpr (kScores) device::pin(scores_);
  }

  /// From the scores of a query tile's first keys to the weights of its last.
  __device__ void attend(int key_tiles) {
    int first_key = device::warp_uniform(work(item_).first_key);
    const int position = device::warp_uniform(work(item_).position) + warp_ * kRowsPerWarp;
    const int keys = device::warp_uniform(work(item_).keys);
    const device::KeyRange clear =
        params_.mask.seen_by_all(position, position + kRowsPerWarp - 1, keys);
    const auto adjust_scores = [&] {
      if (first_key >= clear.begin && first_key + kShape.keys <= clear.end && !params_.prescaled) {
        return;
      }
      if (params_.prescaled) {
#pragma unroll
        for (float& score : scores_) score *= params_.prescale;
      }
      const int lane_position = position + device::lane_index() / 4;
      params_.mask.apply(scores_, {lane_position, lane_position + 8}, clear, first_key, keys);
    };

    adjust_scores();
    softmax_.first_tile(scores_, params_.scale_log2, weights_);
    accumulate_ = false;
    ++step_;
#pragma unroll 1
    for (int left = key_tiles - 1; left > 0; --left) {
      multiply<true, true>();
      if (left == 1) shared_.query_pipe.release(item_);
      first_key += kShape.keys;
      adjust_scores();
      softmax_.next_tile(scores_, params_.scale_log2, weights_, output_);
      accumulate_ = true;
      ++step_;
    }
  }

  /// A sequence's last query tile may have no rows for this warpgroup, which then only keeps step.
  __device__ void stand_by(int key_tiles) {
    shared_.query_pipe.release(item_);
#pragma unroll 1
    for (int tile = 0; tile < key_tiles; ++tile, ++step_) {
      if (tile > 0) multiply<false, false>();
      shared_.key_pipe.wait_full(step_);
      shared_.key_pipe.release(step_);
      shared_.value_pipe.wait_full(step_);
      shared_.value_pipe.release(step_);
    }
  }

  const Params& params_;
  Shared& shared_;
  int warp_;
  Turns<kShape.warpgroups> turns_;
  std::uint32_t item_ = 0;   // Query tiles finished.
  std::uint32_t step_ = 0;   // Key tiles whose weights are made.
  bool accumulate_ = false;  // `output_` holds earlier key tiles of the same queries.
  device::OnlineSoftmax<Element> softmax_;
  float scores_[kShape.keys / 2];
  std::uint32_t weights_[kShape.keys / 4];
  float output_[kShape.head_size / 2];
};

}  // namespace regard::hopper
