// Letting go of the GIL and taking it, on any thread and at any time.
#pragma once

#include <cxxabi.h>
#include <nanobind/nanobind.h>
#include <unistd.h>

#include "core/interrupt.hpp"

namespace regard::python {

/// For anything that may take the GIL. Once the interpreter is ending, Python before 3.14 answers a
/// daemon thread by unwinding its stack, which aborts in C++. The thread sleeps instead, as
/// in 3.14.
template <class Work>
decltype(auto) unless_ending(const Work& work) {
  try {
    return work();
  } catch (const abi::__forced_unwind&) {
    for (;;) pause();
  }
}

class Locked {
 public:
  Locked() = default;
  ~Locked() { PyGILState_Release(state_); }
  Locked(const Locked&) = delete;
  Locked& operator=(const Locked&) = delete;

 private:
  PyGILState_STATE state_ = unless_ending(PyGILState_Ensure);
};

/// Meanwhile, long work on the CPU still runs Python's signal handlers, and ends if one raises.
class Unlocked {
 public:
  Unlocked() = default;
  ~Unlocked() {
    unless_ending([this] { PyEval_RestoreThread(state_); });
  }
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;

 private:
  static void handle_signals() {
    const Locked locked;
    if (unless_ending(PyErr_CheckSignals) != 0) throw nanobind::python_error();
  }

  PyThreadState* state_ = PyEval_SaveThread();
  Interruptible interruptible_{handle_signals};
};

}  // namespace regard::python
