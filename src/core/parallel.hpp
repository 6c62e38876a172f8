// Memory and failures inside OpenMP regions, where an exception that escapes ends the process.
#pragma once

#include <omp.h>

#include <atomic>
#include <cstddef>
#include <exception>
#include <span>
#include <vector>

namespace regard {

/// An array for each thread of the next region, allocated before it starts.
template <class Element>
class PerThread {
 public:
  explicit PerThread(std::size_t count)
      : count_(count), elements_(omp_get_max_threads() * (count + kGap)) {}

  std::span<Element> own() {
    return std::span(elements_).subspan(omp_get_thread_num() * (count_ + kGap), count_);
  }

 private:
  static constexpr std::size_t kGap = 128 / sizeof(Element);  // No cache line is shared.

  std::size_t count_;
  std::vector<Element> elements_;
};

/// Carries the first exception of a region's threads out of it. Later work is skipped.
class FirstFailure {
 public:
  template <class Work>
  void attempt(const Work& work) noexcept {
    if (failed_) return;
    try {
      work();
    } catch (...) {
      if (!failed_.exchange(true)) exception_ = std::current_exception();
    }
  }

  bool failed() const { return failed_; }

  /// Whether some thread has failed, or the caller has interrupted the work.
  bool should_stop() noexcept;

  /// For a thread that has run out of work. Only the caller's can be interrupted, so in a long call
  /// it goes on asking until the others have finished too.
  void watch(const std::atomic<int>& working) noexcept;

  void rethrow() const {
    if (failed_) std::rethrow_exception(exception_);
  }

 private:
  std::atomic<bool> failed_ = false;
  std::exception_ptr exception_;
};

}  // namespace regard
