// The counters that persistent grids draw their tickets from.
#include <cstddef>
#include <map>
#include <mutex>
#include <optional>
#include <utility>

#include "gpu/host/passes.cuh"

namespace regard::gpu {
namespace {

constexpr std::size_t kPoolSize = 1 << 15;

// Static storage starts as zeros and needs no allocation, which a graph capture would forbid.
__device__ TicketCounter pool[kPoolSize];

/// A capture's id, if any, and a stream.
using User = std::pair<std::optional<unsigned long long>, unsigned long long>;

struct Pool {
  TicketCounter* counters = nullptr;
  std::map<User, std::size_t> taken;
};

}  // namespace

TicketCounter* ticket_counter(const Context& context, cudaStream_t stream) {
  const auto capture = capture_of(stream);
  // A capturing stream may not be asked its id, but its handle tells it from the capture's others.
  auto id = reinterpret_cast<unsigned long long>(stream);
  if (!capture) check_cuda(cudaStreamGetId(stream, &id), "cudaStreamGetId");
  const User user{capture, id};

  static std::mutex mutex;
  static auto* const pools = new std::map<std::uint64_t, Pool>;
  const std::scoped_lock lock(mutex);
  auto& [counters, taken] = (*pools)[context.id];
  if (counters == nullptr) {
    check_cuda(cudaGetSymbolAddress(reinterpret_cast<void**>(&counters), pool),
               "cudaGetSymbolAddress");
  }
  if (taken.size() == kPoolSize && !taken.contains(user)) return nullptr;
  return counters + taken.try_emplace(user, taken.size()).first->second;
}

}  // namespace regard::gpu
