// The kernels for AVX-512 with its bfloat16 dot product.
#ifdef __x86_64__
#define REGARD_ISA avx512_bf16
#define REGARD_VECTOR_BITS 512
#include "backends/cpu/kernel/target.hpp"

REGARD_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")
#include "backends/cpu/kernel/attend.hpp"
#include "backends/cpu/kernel/pair_products.hpp"
REGARD_END_TARGET

const regard::cpu::Kernels regard::cpu::avx512_bf16::kKernels{attend<PairProducts>, merge};
#endif
