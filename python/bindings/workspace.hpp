// Scratch memory for one run of a plan.
#pragma once

#include <cstddef>

#include "call.hpp"
#include "regard/backend.hpp"
#include "torch_memory.hpp"

namespace regard::python {

/// Made and destroyed with the GIL held, which also guards the pool of host buffers.
class Workspace {
 public:
  /// Uses `given`, the caller's array, unless it is None.
  Workspace(Call& call, nb::handle given, std::size_t bytes);
  ~Workspace();
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;

  const Execution& execution() const { return execution_; }

  /// Refuses a caller's workspace that shares memory with `other`.
  void check_apart_from(const Array& other) const;

 private:
  Execution execution_;
  Array given_;
  Scratch scratch_{};
  Array borrowed_;
  Buffer buffer_;  // From the pool.
};

}  // namespace regard::python
