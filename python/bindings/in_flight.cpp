#include "in_flight.hpp"

#include <algorithm>
#include <deque>
#include <utility>

namespace regard::python {
namespace {

struct Waiting {
  InFlight work;
  std::shared_ptr<void> owner;
};

/// Never destroyed: its objects need the interpreter.
std::deque<Waiting>& waiting() {
  static auto* const list = new std::deque<Waiting>;
  return *list;
}

}  // namespace

void InFlight::add(const gpu::Queue& queue) {
  if constexpr (kWithCuda) {
    const auto known = std::ranges::find(fences_, queue, &gpu::Fence::queue);
    if (known != fences_.end()) return known->advance();
    // Each capture is a new queue, so those of graphs that are gone would pile up.
    std::erase_if(fences_,
                  [](const gpu::Fence& old) { return old.queue().capture && old.passed(); });
    fences_.emplace_back(queue);
  }
}

bool InFlight::is_over() {
  if constexpr (kWithCuda) {
    while (!fences_.empty() && fences_.back().passed()) fences_.pop_back();
  }
  return fences_.empty();
}

void InFlight::release(std::shared_ptr<void> owner) && {
  std::deque<Waiting>& list = waiting();
  // The list is asked in turns, so that a long one does not make a call slow.
  constexpr std::size_t kMostStillWaiting = 8;
  for (std::size_t still = 0; still < std::min(kMostStillWaiting, list.size());) {
    // Taken out first: letting go of a Python object can run any code, this function too.
    Waiting oldest = std::move(list.front());
    list.pop_front();
    if (oldest.work.is_over()) continue;
    list.push_back(std::move(oldest));
    ++still;
  }
  if (!is_over()) list.push_back({std::move(*this), std::move(owner)});
}

}  // namespace regard::python
