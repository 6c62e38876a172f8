// The kernels for AVX-512 with AMX's bfloat16 tiles.
#ifdef __x86_64__
#define REGARD_ISA amx_bf16
#define REGARD_VECTOR_BITS 512
#include "backends/cpu/kernel/target.hpp"

REGARD_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")
#include "backends/cpu/kernel/attend.hpp"
#include "backends/cpu/kernel/tile_products.hpp"

namespace regard::cpu::amx_bf16 {
namespace {

void attend_on_tiles(const Call& call, const Task& task, const Scratch& scratch) {
  const amx::Session session;
  attend<TileProducts>(call, task, scratch);
}

}  // namespace
}  // namespace regard::cpu::amx_bf16
REGARD_END_TARGET

const regard::cpu::Kernels regard::cpu::amx_bf16::kKernels{attend_on_tiles, merge};
#endif
