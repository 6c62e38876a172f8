#include "core/parallel.hpp"

#include <dlfcn.h>
#include <pthread.h>

#include <chrono>
#include <thread>

#include "core/interrupt.hpp"

namespace regard {
namespace {

/// GCC's runtime would wait in a child for the threads that its parent had. It starts new ones, in
/// both, when they are next needed. The function is looked up, since Regard would not load beside a
/// runtime that lacks it, such as PyTorch 2.6's.
bool end_threads_before_fork() noexcept {
  static const auto kPause = reinterpret_cast<decltype(&omp_pause_resource_all)>(
      dlsym(RTLD_DEFAULT, "omp_pause_resource_all"));
  return kPause != nullptr && pthread_atfork([] { kPause(omp_pause_soft); }, nullptr, nullptr) == 0;
}

[[maybe_unused]] const bool kEndsThreadsBeforeFork = end_threads_before_fork();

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
