// The kernels for AVX2 with FMA and F16C.
#ifdef __x86_64__
#define REGARD_ISA avx2
#define REGARD_VECTOR_BITS 256
#include "backends/cpu/kernel/target.hpp"

REGARD_BEGIN_TARGET("avx2,fma,f16c")
#include "backends/cpu/kernel/attend.hpp"
REGARD_END_TARGET

const regard::cpu::Kernels regard::cpu::avx2::kKernels{attend<FloatProducts>, merge};
#endif
