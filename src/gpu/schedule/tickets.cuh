// Handing out the numbers 0, 1, 2, ... once each over a persistent grid.
#pragma once

#include <cstdint>

#include "gpu/arch/memory.cuh"
#include "gpu/arch/warp.cuh"

namespace regard::gpu {

/// Zero before and after each launch.
struct TicketCounter {
  /// A kernel may keep two. The low half counts the tickets drawn, and the high half, if the kernel
  /// settles them, those whose work is done.
  unsigned long long queues[2];
  unsigned left;  // Blocks that have no more use for the counter.
};

/// Used by one whole warp a block. Without a counter, blocks take turns in a fixed order.
class TicketQueue {
 public:
  /// The queue's first `given` tickets are known without drawing, and `ticket` is this block's.
  __device__ explicit TicketQueue(TicketCounter* counter, std::uint32_t ticket = blockIdx.x,
                                  std::uint32_t given = gridDim.x, int queue = 0)
      : counter_(counter), queue_(queue), next_(ticket), given_(given) {}

  /// Starts fetching the next ticket, so that the round trip hides behind other work.
  __device__ void draw() {
    if (counter_ == nullptr) {
      next_ += given_;
    } else if (lane_index() == 0) {
      next_ = given_ + static_cast<std::uint32_t>(atomicAdd(&counter_->queues[queue_], 1ULL));
    }
  }

  __device__ std::uint32_t ticket() const { return from_lane(next_, 0); }
  __device__ bool given() const { return given_ != 0; }
  __device__ int queue() const { return queue_; }
  __device__ int change_queue() { return queue_ ^= 1; }

  /// For a grid that was given no tickets. A block calls it with the number that it drew, once
  /// it has finished them and seen that none is left; it returns when all blocks' work is visible.
  /// A block that has not started holds no ticket, so this never waits for one to find an SM.
  __device__ void settle(unsigned long long tickets) const {
    if (lane_index() == 0) {
      add_releasing(&counter_->queues[queue_], tickets << 32U);
      for (bool done = false; !done;) {
        const unsigned long long counts = load_acquiring(&counter_->queues[queue_]);
        done = counts >> 32U == static_cast<std::uint32_t>(counts);
      }
    }
    __syncwarp();
  }

  /// The last block to leave resets the counter for the stream's next launch.
  __device__ void leave(unsigned blocks = gridDim.x) const {
    if (counter_ == nullptr || lane_index() != 0) return;
    __threadfence();
    if (atomicInc(&counter_->left, blocks - 1) == blocks - 1)
      counter_->queues[0] = counter_->queues[1] = 0;
  }

 private:
  TicketCounter* counter_;
  int queue_;
  std::uint32_t next_;
  std::uint32_t given_;
};

}  // namespace regard::gpu
