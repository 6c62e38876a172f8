// Keeping memory alive for GPU work that its allocator does not know of.
//
// An allocator such as PyTorch's hands freed memory at once to later work on the stream that it
// was allocated on. That is safe for work on that stream, but not for work on another, nor for a
// graph. The GIL guards everything here.
#pragma once

#include <memory>
#include <vector>

#include "platform/cuda/fence.hpp"

namespace regard::python {

inline constexpr bool kWithCuda = REGARD_WITH_CUDA != 0;

/// The queues that may still use some memory.
class InFlight {
 public:
  /// Call it after each launch.
  void add(const gpu::Queue& queue);

  /// Lets go of `owner` once the work that was added is over: now if it is, and otherwise in a
  /// later call of this function, by any `InFlight`. It never waits.
  void release(std::shared_ptr<void> owner) &&;

 private:
  bool is_over();

  std::vector<gpu::Fence> fences_;
};

}  // namespace regard::python
