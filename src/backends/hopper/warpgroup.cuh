// A warpgroup that owns 64 rows of each item, and takes turns with the others on the tensor cores.
#pragma once

#include <cstdint>

#include "backends/hopper/products.cuh"
#include "backends/hopper/queries.cuh"
#include "backends/hopper/storage.cuh"
#include "backends/hopper/widener.cuh"
#include "gpu/attention/scores.cuh"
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
    if constexpr (kWarpgroups > 1) barrier_sync(1 + warpgroup_, kPair);
  }

  __device__ void pass() const {
    if constexpr (kWarpgroups > 1)
      barrier_arrive(warpgroup_ == kWarpgroups - 1 ? 1 : 2 + warpgroup_, kPair);
  }

  /// Takes the turn that the last warpgroup passed last.
  __device__ void close() const {
    if (warpgroup_ == 0) take();
  }

 private:
  static constexpr int kPair = 2 * kWarpgroupSize;

  int warpgroup_;
};

/// Each turn starts the scores of one key tile and the output product of the tile before it, even
/// where that one belongs to the previous item, so the tensor cores stay fed across items.
template <class Element, TileShape kShape>
class Warpgroup {
 public:
  using Shared = SharedStorage<kShape>;
  using Softmax = OnlineSoftmax<Element, kShape.keys>;

  Softmax softmax;
  typename Softmax::Scores scores;
  typename Softmax::Weights weights;
  Fragment<kShape.own_channels()> output;
  int has_output = false;  // It holds earlier key tiles of the same item.

  __device__ Warpgroup(const Params& params, Shared& shared, int warp)
      : params_(params),
        shared_(shared),
        warp_(warp),
        turns_(index()),
        queries_(params, shared, warp) {}

  __device__ KeyTile first_tile(const Work& work) const {
    return seen_tile<kTileOf<kShape>>(params_, work, warp_uniform(work.first_key));
  }

  __device__ KeyTile tile_after(const Work& work, KeyTile tile) const {
    return seen_tile<kTileOf<kShape>>(params_, work, tile.first_key + kShape.keys);
  }

  /// To the `scores` of `tile`.
  __device__ void apply(const ScoreRules<kTileOf<kShape>>& rules, KeyTile tile) {
    if (tile.has(kMasked)) {
      copy_async_wait_all();
      __syncwarp();
    }
    rules.apply(scores, first_row(), tile, mask());
  }

  /// Once the tile before `next` needs no more rules, starts fetching its mask, and returns it.
  __device__ KeyTile turn_to(const Work& work, KeyTile next) {
    if (kShape.masks && next.has(kMasked) && next.first_key < warp_uniform(work.run.end))
      mask().fetch(params_, work, first_row(), next);
    return next;
  }

  /// `attend(work, key_tiles)` goes from the scores of an item's first key tile to the weights of
  /// its last. `write(work)` follows once the next turn has added those to `output`.
  template <class Attend, class Write>
  __device__ __forceinline__ void for_each_item(Attend attend, Write write) {
    bool unfinished = false;  // The previous item lacks its last product.
    for (;; ++item_) {
      queries_.wait_for_work(item_);
      const int key_tiles = warp_uniform(queries_.work(item_).key_tiles);
      const bool has_rows =
          warp_uniform(queries_.work(item_).rows) >
          TeamOf<kShape>(params_).rank() * kShape.rows() + index() * kRowsPerWarpgroup;
      if (has_rows) queries_.land();
      if (kShape.masks && has_rows && warp_uniform(queries_.work(item_).rows) > first_row())
        mask().fetch(params_, queries_.work(item_), first_row(), first_tile(queries_.work(item_)));
      if (has_rows && unfinished) {
        multiply<true, true>();
      } else if (has_rows) {
        multiply<true, false>();
      } else if (unfinished) {
        multiply<false, true>();
      } else {
        multiply<false, false>();
      }
      if (has_rows && key_tiles == 1) release_queries();
      if (unfinished) write(queries_.work(item_ - 1));
      if (key_tiles == 0) break;
      if (item_ != 0) queries_.forget(item_ - 1);
      if (has_rows) {
        has_output = false;
        attend(queries_.work(item_), key_tiles);
        ++step_;
      } else {
        stand_by(key_tiles);
      }
      unfinished = has_rows;
    }
    turns_.close();
  }

  /// Moves on to the next key tile, and returns once its `scores` are ready. `output` and `weights`
  /// are in use until `finish_output`.
  __device__ void next_scores() {
    ++step_;
    take_turn<true, true>();
    take_scores();
    has_output = true;
  }

  __device__ void finish_output() {
    wgmma_wait<0>();
    pin(output.elements);
    shared_.release(params_, shared_.value_pipe, step_ - 1);
  }

  /// The same if it is `running`. ptxas must see the wait on every path.
  __device__ void finish_output(bool running) {
    wgmma_wait<0>();
    pin(output.elements);
    if (running) shared_.release(params_, shared_.value_pipe, step_ - 1);
  }

  /// Both of those. `meanwhile` costs nothing, since the warps only wait for their products.
  template <class Meanwhile>
  __device__ void next_scores_and_output(Meanwhile meanwhile) {
    ++step_;
    take_turn<true, true>(meanwhile);
    finish_output();
    take_scores();
    has_output = true;
  }

  /// For a caller that has work to do first. The wait returns at once, but as a loop it keeps ptxas
  /// from moving the next one up.
  __device__ void finish_output_here() {
    shared_.value_pipe.wait_full(step_ - 1);
    finish_output();
  }

  /// The item's last scores are made.
  __device__ void release_queries() { queries_.release(item_); }

  /// This warp's, among its item's rows.
  __device__ int first_row() const { return queries_.first_row(warp_); }

  /// Of a product over two KV heads, the columns of the warp's own.
  template <int kColumns>
  __device__ void pick(Fragment<kColumns>& own, const Fragment<2 * kColumns>& both) const {
    own.for_each([&](float& element, int half, int column) {
      element = queries_.kv_head() == 0 ? both.at(half, column) : both.at(half, kColumns + column);
    });
  }

 private:
  __device__ auto& mask() const { return shared_.masks.template of<Element>(warp_); }

  __device__ int index() const { return kShape.warpgroups == 1 ? 0 : warp_ / 4; }

  /// One turn: the scores of key tile `step_`, and the output product of the tile before it.
  template <bool kScores, bool kOutput>
  __device__ void multiply() {
    take_turn<kScores, kOutput>();
    if constexpr (kOutput) finish_output();
    if constexpr (kScores) take_scores();
  }

  __device__ void take_scores() {
    pin(product().elements);
    if constexpr (kShape.kv_heads > 1) pick(scores, both_heads_);
  }

  __device__ auto& product() {
    if constexpr (kShape.kv_heads == 1) {
      return scores;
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
  template <bool kScores, bool kOutput, class... Meanwhile>
  __device__ void take_turn(Meanwhile... meanwhile) {
    if constexpr (kOutput) help_to_widen(step_ - 1);
    if constexpr (kScores) shared_.wait_for_keys(params_, step_);
    if constexpr (kOutput) shared_.wait_for_values(params_, step_ - 1);
    const SharedAddress queries = queries_.address(item_);
    turns_.take();
    if constexpr (kScores) {
      start_scores<Element, kShape>(product(), queries, index(),
                                    shared_address(&shared_.keys[shared_.key_pipe.stage(step_)]));
    }
    if constexpr (kOutput) {
      start_output<Element, kShape>(
          output, weights, shared_address(&shared_.values[shared_.value_pipe.stage(step_ - 1)]),
          has_output);
    }
    turns_.pass();
    (meanwhile(), ...);
    if constexpr (kScores) {
      wgmma_wait<kOutput ? 1 : 0>();
      shared_.release(params_, shared_.key_pipe, step_);
    }
  }

  /// A sequence's last query tile may have no rows for this warpgroup, which then only keeps step.
  __device__ void stand_by(int key_tiles) {
    if constexpr (kShape.plain()) release_queries();
#pragma unroll 1
    for (int tile = 0; tile < key_tiles; ++tile, ++step_) {
      if (tile > 0) multiply<false, false>();
      shared_.wait_for_keys(params_, step_);
      shared_.release(params_, shared_.key_pipe, step_);
      help_to_widen(step_);
      shared_.wait_for_values(params_, step_);
      shared_.release(params_, shared_.value_pipe, step_);
    }
    // The next packed item is not drawn until this one's keys are nearly through.
    if constexpr (!kShape.plain()) release_queries();
  }

  const Params& params_;
  Shared& shared_;
  int warp_;
  Turns<kShape.warpgroups> turns_;
  Queries<kShape> queries_;
  std::uint32_t item_ = 0;  // Items finished.
  std::uint32_t step_ = 0;  // The key tile whose scores were started last, over all items.
  Fragment<kShape.kv_heads == 1 ? 2 : 2 * kShape.keys> both_heads_;
};

}  // namespace regard::hopper
