#include "platform/cuda/fence.hpp"

#include <exception>

#include "gpu/host/runtime.hpp"

namespace regard::gpu {
namespace {

/// Whether `call` could be made in `context`, and succeeded. A caller's own context that is no
/// longer current may have been destroyed, and then its events must not be touched.
template <class Call>
bool succeeds_in(const Context& context, const Call& call) noexcept try {
  const CurrentDevice current(context.device);
  if (Context::current() != context) return false;
  const OutsideCapture outside;
  if (call() == cudaSuccess) return true;
  cudaGetLastError();
  return false;
} catch (const std::exception&) {
  return false;
}

std::shared_ptr<void> make_event(const Context& context) {
  const OutsideCapture outside;
  cudaEvent_t event = nullptr;
  check_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "cudaEventCreateWithFlags");
  return {event, [context](cudaEvent_t unused) {
            succeeds_in(context, [unused] { return cudaEventDestroy(unused); });
          }};
}

/// Expires when the graph that `stream` is captured into, and every instance of it, is gone.
std::weak_ptr<void> life_of_graph(cudaStream_t stream) {
  cudaStreamCaptureStatus status{};
  cudaGraph_t graph = nullptr;
  check_cuda(cudaStreamGetCaptureInfo(stream, &status, nullptr, &graph),
             "cudaStreamGetCaptureInfo");
  if (status != cudaStreamCaptureStatusActive) return {};  // A ruined capture never runs.

  using Token = std::shared_ptr<bool>;
  const Token token = std::make_shared<bool>();
  auto* const graphs_copy = new Token(token);
  cudaUserObject_t owner = nullptr;
  const cudaError_t created = cudaUserObjectCreate(
      &owner, graphs_copy, [](void* copy) { delete static_cast<Token*>(copy); }, 1,
      cudaUserObjectNoDestructorSync);
  if (created != cudaSuccess) delete graphs_copy;
  check_cuda(created, "cudaUserObjectCreate");
  check_cuda(cudaGraphRetainUserObject(graph, owner, 1, cudaGraphUserObjectMove),
             "cudaGraphRetainUserObject");
  return token;
}

}  // namespace

Queue Queue::of(int device, Stream stream) {
  if (stream == nullptr) return {device, stream};  // The default stream cannot be captured.
  const CurrentDevice current(device);
  return {device, stream, capture_of(static_cast<cudaStream_t>(stream))};
}

Fence::Fence(const Queue& queue) : queue_(queue) {
  const CurrentDevice current(queue.device);
  context_ = Context::current();
  if (queue.capture) {
    graph_ = life_of_graph(static_cast<cudaStream_t>(queue.stream));
  } else {
    event_ = make_event(context_);
    advance();
  }
}

void Fence::advance() {
  if (event_ == nullptr) return;
  const CurrentDevice current(context_);
  check_cuda(cudaEventRecord(static_cast<cudaEvent_t>(event_.get()),
                             static_cast<cudaStream_t>(queue_.stream)),
             "cudaEventRecord");
}

bool Fence::passed() const noexcept {
  if (event_ == nullptr) return graph_.expired();
  return succeeds_in(context_,
                     [this] { return cudaEventQuery(static_cast<cudaEvent_t>(event_.get())); });
}

}  // namespace regard::gpu
