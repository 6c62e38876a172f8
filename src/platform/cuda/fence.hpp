// Learning, without a wait, that a GPU has no more use for the memory that queued work reads.
#pragma once

#include <memory>
#include <optional>

#include "gpu/host/context.hpp"
#include "regard/tensor.hpp"

namespace regard::gpu {

/// Where launches go: to a stream or, while that is being captured, into a graph.
struct Queue {
  int device = 0;
  Stream stream = nullptr;
  std::optional<unsigned long long> capture{};

  static Queue of(int device, Stream stream);

  bool operator==(const Queue&) const = default;
};

/// Stands behind the work that a queue has been given. It makes no later use of the stream, which
/// may be destroyed. One thread at a time may use it.
class Fence {
 public:
  explicit Fence(const Queue& queue);

  const Queue& queue() const { return queue_; }

  /// Moves it behind the work that has been added since.
  void advance();

  /// Whether that work is over for good. A graph's is once the graph and all its instances have
  /// been destroyed and have run their last.
  bool passed() const noexcept;

 private:
  Queue queue_;
  Context context_{};
  std::shared_ptr<void> event_;  // Null for a graph.
  std::weak_ptr<void> graph_;    // The graph holds the only strong reference.
};

}  // namespace regard::gpu
