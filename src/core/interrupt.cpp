#include "core/interrupt.hpp"

#include <utility>

namespace regard {
namespace {

thread_local Interruptible* innermost = nullptr;

}  // namespace

Interruptible::Interruptible(void (*check)())
    : check_(check), outer_(std::exchange(innermost, this)) {}

Interruptible::~Interruptible() { innermost = outer_; }

void Interruptible::poll() {
  constexpr std::chrono::milliseconds kInterval{100};
  Interruptible* own = innermost;
  if (own == nullptr) return;
  const auto now = std::chrono::steady_clock::now();
  if (now < own->due_) return;
  if (std::exchange(own->due_, now + kInterval) == std::chrono::steady_clock::time_point{}) return;
  own->checked_ = true;
  own->check_();
}

bool Interruptible::is_long() { return innermost != nullptr && innermost->checked_; }

}  // namespace regard
