// Letting a caller end long work on the CPU, as Ctrl-C does in Python.
#pragma once

#include <chrono>

namespace regard {

/// While it lives, long work on this thread calls `check` now and then, which throws to end it.
class Interruptible {
 public:
  explicit Interruptible(void (*check)());
  ~Interruptible();
  Interruptible(const Interruptible&) = delete;
  Interruptible& operator=(const Interruptible&) = delete;

  /// Cheap enough for each piece of work, on any thread. Most calls do nothing.
  static void poll();

  /// Whether this thread's work has gone on for long enough to have been checked.
  static bool is_long();

 private:
  void (*check_)();
  Interruptible* outer_;
  std::chrono::steady_clock::time_point due_{};  // Set by the first poll.
  bool checked_ = false;
};

}  // namespace regard
