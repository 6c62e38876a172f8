// The kernels, compiled once for each instruction set, and the choice among them.
#pragma once

#include <cstdint>
#include <string_view>

#include "backends/cpu/scratch.hpp"
#include "backends/cpu/task.hpp"

namespace regard::cpu {

struct Kernels {
  /// Writes the task's results or, if its sequence is split, its partial sums.
  void (*attend)(const Call& call, const Task& task, const Scratch& scratch);

  /// Writes one row of a split sequence from its partial sums.
  void (*merge)(const Call& call, const Sequence& sequence, int kv_head, std::int64_t row);
};

struct Isa {
  std::string_view name;
  const Kernels* kernels;
  bool supported;
};

/// The one that REGARD_CPU_ISA names, else the best that this processor has.
/// Throws `InvalidArgument` if the variable names one that is unknown or cannot run here.
const Isa& choose_isa();

namespace portable {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}
namespace avx512_bf16 {
extern const Kernels kKernels;
}
namespace amx_bf16 {
extern const Kernels kKernels;
}

}  // namespace regard::cpu
