// The kernels on 128-bit vectors, for whatever the compiler targets: SSE2 or NEON.
#define REGARD_ISA portable
#define REGARD_VECTOR_BITS 128
#include "backends/cpu/kernel/target.hpp"

#include "backends/cpu/kernel/attend.hpp"

const regard::cpu::Kernels regard::cpu::portable::kKernels{attend<FloatProducts>, merge};
