#include "core/parallel.hpp"

#include <pthread.h>

#include <chrono>
#include <thread>

#include "core/interrupt.hpp"

namespace regard {
namespace {

/// GCC's runtime would wait in a child for the threads that its parent had. It starts new ones, in
/// both, when they are next needed.
[[maybe_unused]] const int kEndsThreadsBeforeFork =
    pthread_atfork([] { omp_pause_resource_all(omp_pause_soft); }, nullptr, nullptr);

}  // namespace

bool FirstFailure::should_stop() noexcept {
  attempt(Interruptible::poll);
  return failed_;
}

void FirstFailure::watch(const std::atomic<int>& working) noexcept {
  if (omp_get_thread_num() != 0) return;
  while (working != 0 && !should_stop() && Interruptible::is_long())
    std::this_thread::sleep_for(std::chrono::microseconds(200));
}

}  // namespace regard
