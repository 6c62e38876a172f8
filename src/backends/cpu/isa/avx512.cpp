// The kernels for AVX-512.
#ifdef __x86_64__
#define REGARD_ISA avx512
#define REGARD_VECTOR_BITS 512
#include "backends/cpu/kernel/target.hpp"

REGARD_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
#include "backends/cpu/kernel/attend.hpp"
REGARD_END_TARGET

const regard::cpu::Kernels regard::cpu::avx512::kKernels{attend<FloatProducts>, merge};
#endif
