// A warpgroup that computes attention for 64 rows of each tile that the producer sends.
#pragma once

#include <cstdint>

#include "backends/hopper/epilogue.cuh"
#include "backends/hopper/products.cuh"
#include "backends/hopper/queries.cuh"
#include "backends/hopper/scores.cuh"
#include "backends/hopper/storage.cuh"
#include "backends/hopper/widener.cuh"
#include "gpu/attention/softmax.cuh"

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
    if constexpr (kWarpgroups > 1) gpu::barrier_sync(1 + warpgroup_, kPair);
  }

  __device__ void pass() const {
    if constexpr (kWarpgroups > 1) {
      gpu::barrier_arrive(warpgroup_ == kWarpgroups - 1 ? 1 : 2 + warpgroup_, kPair);
    }
  }

  /// Takes the turn that the last warpgroup passed last.
  __device__ void close() const {
    if (warpgroup_ == 0) take();
  }

 private:
  static constexpr int kPair = 2 * gpu::kWarpgroupSize;

  int warpgroup_;
};

/// Each turn starts the scores of one key tile and the output product of the tile before it, even
/// where that one belongs to the previous query tile, so the tensor cores stay fed across tiles.
template <class Element, TileShape kShape>
class Consumer {
 public:
  using Shared = SharedStorage<kShape>;

  __device__ Consumer(const Params& params, Shared& shared, int warp)
      : params_(params),
        shared_(shared),
        warp_(warp),
        turns_(warpgroup()),
        queries_(params, shared, warp) {}

  __device__ __forceinline__ void run() {
    bool unfinished = false;  // The previous query tile lacks its last product.
    for (;; ++item_) {
      queries_.wait_for_work(item_);
      const int key_tiles = gpu::warp_uniform(work(item_).key_tiles);
      const bool has_rows =
          gpu::warp_uniform(work(item_).rows) >
          Team<kShape>(params_).rank() * kShape.rows() + warpgroup() * kRowsPerWarpgroup;
      if (has_rows) queries_.land();
      if (has_rows && unfinished) {
        multiply<true, true>();
      } else if (has_rows) {
        multiply<true, false>();
      } else if (unfinished) {
        multiply<false, true>();
      } else {
        multiply<false, false>();
      }
      if (has_rows && key_tiles == 1) queries_.release(item_);
      if (unfinished) write_rows(work(item_ - 1));
      if (key_tiles == 0) break;
      if (item_ != 0) queries_.forget(item_ - 1);
      if (has_rows) {
        attend(work(item_), key_tiles);
      } else {
        stand_by(key_tiles);
      }
      unfinished = has_rows;
    }
    turns_.close();
    if (kShape.plain() && gpu::elect_one()) gpu::tma_store_wait_read();
  }

 private:
  __device__ int warpgroup() const { return kShape.warpgroups == 1 ? 0 : warp_ / 4; }

  __device__ int first_row() const { return queries_.first_row(warp_); }
  __device__ const auto& work(std::uint32_t item) const { return queries_.work(item); }

  /// The columns of the warp's own KV head.
  template <int kCount>
  __device__ void pick(float (&own)[kCount], const float (&both)[2 * kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) own[i] = queries_.kv_head() == 0 ? both[i] : both[kCount + i];
  }

  __device__ void write_rows(const Work& done) {
    write_plain_rows<Element, kShape>(
        params_, done, warp_, gpu::shared_address(shared_.staging[warp_]), softmax_, output_);
  }

  __device__ void write_rows(const PackedWork& done) {
    if constexpr (kShape.kv_heads == 1) {
      write_packed_rows<Element>(params_, done, first_row(), 0, softmax_, output_);
    } else {
      float own[kShape.value_size / 2];
      pick(own, output_);
      write_packed_rows<Element>(params_, done, first_row(), 0, softmax_, own);
    }
  }

  /// One turn: the scores of key tile `step_`, and the output product of the tile before it.
  template <bool kScores, bool kOutput>
  __device__ void multiply() {
    take_turn<kScores, kOutput>();
    if constexpr (kOutput) finish_output();
    if constexpr (kScores) take_scores();
  }

  __device__ void take_scores() {
    gpu::pin(product());
    if constexpr (kShape.kv_heads > 1) pick(scores_, both_heads_);
  }

  __device__ auto& product() {
    if constexpr (kShape.kv_heads == 1) {
      return scores_;
    } else {
      return both_heads_;
    }
  }

  __device__ void help_to_widen(std::uint32_t step) {
    if constexpr (kShape.thin() && kShape.kv_heads == 1) {
      if (params_.fp8) widen_values<Element>(params_, shared_, step, warp_, Shared::kConsumerWarps);
    }
  }

  /// Returns once the scores are ready.
  template <bool kScores, bool kOutput>
  __device__ void take_turn() {
    if constexpr (kOutput) help_to_widen(step_ - 1);
    if constexpr (kScores) shared_.wait_for_keys(params_, step_);
    if constexpr (kOutput) shared_.wait_for_values(params_, step_ - 1);
    const SharedAddress queries = queries_.address(item_);
    turns_.take();
    if constexpr (kScores) {
      start_scores<Element, kShape>(
          product(), queries, warpgroup(),
          gpu::shared_address(&shared_.keys[shared_.key_pipe.stage(step_)]));
    }
    if constexpr (kOutput) {
      start_output<Element, kShape>(
          output_, weights_,
          gpu::shared_address(&shared_.values[shared_.value_pipe.stage(step_ - 1)]), accumulate_);
    }
    turns_.pass();
    if constexpr (kScores) {
      gpu::wgmma_wait<kOutput ? 1 : 0>();
      shared_.release(params_, shared_.key_pipe, step_);
    }
  }

  __device__ void finish_output() {
    gpu::wgmma_wait<0>();
    gpu::pin(output_);
    shared_.release(params_, shared_.value_pipe, step_ - 1);
  }

  // From the scores of a query tile's first keys to the weights of its last.

  __device__ void attend(const Work& tile, int key_tiles) {
    int first_key = gpu::warp_uniform(tile.first_key);
    const BandScores band(params_, tile, warp_ * kRowsPerWarp);
    band.adjust(scores_, first_key);
    softmax_.first_tile(scores_, params_.scale_log2, weights_);
    accumulate_ = false;
    ++step_;
#pragma unroll 1
    for (int left = key_tiles - 1; left > 0; --left) {
      multiply<true, true>();
      if (left == 1) queries_.release(item_);
      first_key += kShape.keys;
      band.adjust(scores_, first_key);
      softmax_.next_tile(scores_, params_.scale_log2, weights_, output_);
      accumulate_ = true;
      ++step_;
    }
  }

  /// Most key tiles need no adjusting, and begin their softmax while the output product runs. The
  /// options make much code, so all other tiles share one copy of it.
  __device__ void attend(const PackedWork& tile, int key_tiles) {
    int first_key = gpu::warp_uniform(tile.first_key);
    const OptionScores options(params_, tile, first_row());
    // In decoding most warps have no rows, and only take part in the products.
    const int rows = gpu::warp_uniform(tile.rows) - first_row();
    softmax_.reset();
    accumulate_ = false;
    bool expect_larger = true;
    bool weighed = false;
#pragma unroll 1
    for (int left = key_tiles;;) {
      if (!weighed && rows > 0) {
        options.adjust(scores_, first_key);
        softmax_.next_tile(scores_, options.scale_log2(), weights_, output_,
                           expect_larger || options.rising(), accumulate_);
      }
      ++step_;
      if (--left == 0) return;
      first_key += kShape.keys;
      take_turn<true, true>();
      take_scores();
      accumulate_ = true;
      weighed = expect_larger = left > 1 && rows > 0 && options.leaves(first_key, kShape.keys);
      if (!weighed) {
        if (left == 1) queries_.release(item_);
        finish_output();
      } else if (kShape.thin() && rows <= kRowsPerWarp / 2) {
        weighed = weigh_early<1>(options.scale_log2());
      } else {
        weighed = weigh_early<2>(options.scale_log2());
      }
    }
  }

  /// For the first `kRows` of each lane's two.
  template <int kRows>
  __device__ bool weigh_early(float scale_log2) {
    // As many as the spare registers hold.
    constexpr int kEarly = kShape.warpgroups > 2 ? 2 : kShape.own_channels() > 128 ? 6 : 12;
    return softmax_.template try_tile<kEarly, kRows>(scores_, scale_log2, weights_, [this] {
      // This returns at once, but as a loop it keeps ptxas from moving the next wait up.
      shared_.value_pipe.wait_full(step_ - 1);
      finish_output();
    });
  }

  /// A sequence's last query tile may have no rows for this warpgroup, which then only keeps step.
  __device__ void stand_by(int key_tiles) {
    if constexpr (kShape.plain()) queries_.release(item_);
#pragma unroll 1
    for (int tile = 0; tile < key_tiles; ++tile, ++step_) {
      if (tile > 0) multiply<false, false>();
      shared_.wait_for_keys(params_, step_);
      shared_.release(params_, shared_.key_pipe, step_);
      help_to_widen(step_);
      shared_.wait_for_values(params_, step_);
      shared_.release(params_, shared_.value_pipe, step_);
    }
    // The next packed work is not drawn until this one's keys are nearly through.
    if constexpr (!kShape.plain()) queries_.release(item_);
  }

  const Params& params_;
  Shared& shared_;
  int warp_;
  Turns<kShape.warpgroups> turns_;
  Queries<kShape> queries_;
  std::uint32_t item_ = 0;   // Query tiles finished.
  std::uint32_t step_ = 0;   // Key tiles whose weights are made.
  bool accumulate_ = false;  // `output_` holds earlier key tiles of the same queries.
  gpu::OnlineSoftmax<Element> softmax_;
  float scores_[kShape.keys / 2];
  float both_heads_[kShape.kv_heads == 1 ? 1 : kShape.keys];
  std::uint32_t weights_[kShape.keys / 4];
  float output_[kShape.own_channels() / 2];
};

}  // namespace regard::hopper
