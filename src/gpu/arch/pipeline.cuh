// A ring of shared-memory stages, filled by the copy engine and drained by warps.
#pragma once

#include <cstdint>

#include "gpu/arch/cluster.cuh"
#include "gpu/arch/ptx.cuh"

namespace regard::gpu {

/// Lives in shared memory. Each side counts the tiles that it has handled, and that count, its
/// `step`, gives the stage and the barrier's phase.
template <int kStages>
class Pipeline {
 public:
  __device__ static int stage(std::uint32_t step) { return static_cast<int>(step % kStages); }

  __device__ void init(int consumer_warps, int producer_warps = 1) {
    for (int i = 0; i < kStages; ++i) {
      mbarrier_init(shared_address(&full_[i]), producer_warps);
      mbarrier_init(shared_address(&empty_[i]), consumer_warps);
    }
  }

  // The producer's side.

  /// A new barrier counts the phase before its first as complete, so the first lap never waits.
  __device__ void wait_empty(std::uint32_t step) {
    mbarrier_wait(shared_address(&empty_[stage(step)]), lap(step) ^ 1U);
  }

  __device__ SharedAddress full(std::uint32_t step) { return shared_address(&full_[stage(step)]); }

  /// Called by one thread. Returns the barrier that the copies of `bytes` must complete on.
  __device__ SharedAddress expect(std::uint32_t step, int bytes) {
    mbarrier_arrive_expecting(full(step), bytes);
    return full(step);
  }

  /// Both of those, called by a whole warp.
  __device__ SharedAddress acquire(std::uint32_t step, int bytes) {
    wait_empty(step);
    if (elect_one()) expect(step, bytes);
    return full(step);
  }

  /// For a stage that a whole warp fills itself, with stores or with `copy_async`.
  __device__ void publish(std::uint32_t step) {
    __syncwarp();
    if (elect_one()) mbarrier_arrive(full(step));
  }

  __device__ void publish_copies(std::uint32_t step) {
    mbarrier_track_copies(full(step));
    publish(step);
  }

  // The consumers' side, called by whole warps.

  __device__ void wait_full(std::uint32_t step) { mbarrier_wait(full(step), lap(step)); }

  __device__ void release(std::uint32_t step) {
    if (elect_one()) mbarrier_arrive(shared_address(&empty_[stage(step)]));
  }

  /// Tells the producers in the first `blocks` of the cluster.
  __device__ void release_to(int blocks, std::uint32_t step) {
    mbarrier_arrive_in_blocks(shared_address(&empty_[stage(step)]), blocks);
  }

 private:
  __device__ static std::uint32_t lap(std::uint32_t step) { return step / kStages % 2; }

  std::uint64_t full_[kStages];
  std::uint64_t empty_[kStages];
};

}  // namespace regard::gpu
