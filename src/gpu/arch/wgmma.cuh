// Hopper's warpgroup matrix product: D[64 × N] (+)= A[64 × 16] B[16 × N], asynchronously.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#include "gpu/arch/math.cuh"
#include "gpu/arch/memory.cuh"

namespace regard::gpu {

inline constexpr int kWarpgroupSize = 128;
inline constexpr int kWgmmaDepth = 16;

/// Locates an operand in shared memory whose swizzled rows are `kRowBytes` long. `kPanelBytes`
/// separates the panels of a transposed operand that is wider than one row.
template <int kRowBytes, int kPanelBytes = 16>
__device__ inline std::uint64_t matrix_descriptor(SharedAddress base, int offset) {
  static_assert(kRowBytes == 32 || kRowBytes == 64 || kRowBytes == 128);
  constexpr std::uint32_t kSwizzle = kRowBytes == 128 ? 1 : kRowBytes == 64 ? 2 : 3;
  constexpr std::uint32_t kEightRows = 8 * kRowBytes;
  constexpr std::uint64_t kHigh = kEightRows >> 4 | kSwizzle << 30;
  // Addresses count 16 bytes. Without the block's rank in its cluster they fit their 14 bits, so a
  // constant offset is one addition.
  const std::uint32_t low = (base >> 4 & 0x3fff) + ((offset >> 4) + (kPanelBytes >> 4 << 16));
  return kHigh << 32 | low;
}

/// Orders earlier register writes before the products that follow.
__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Returns once at most `kPending` committed groups are still running.
template <int kPending>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

__device__ inline void pin(float& element) { asm volatile("" : "+f"(element)::"memory"); }

/// Keeps the compiler from moving uses of an accumulator across a fence or a wait. As a loop, this
/// can inherit an enclosing one's `unroll 1`, which puts the accumulator in memory.
template <int kCount>
__device__ inline void pin(float (&accumulator)[kCount]) {
  [&]<int... kAll>(std::integer_sequence<int, kAll...>) {
    (pin(accumulator[kAll]), ...);
  }(std::make_integer_sequence<int, kCount>{});
}

// Inline assembly cannot loop over its operands, so each width spells its accumulator out.
// clang-format off
#define REGARD_FOUR(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define REGARD_NAMES_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define REGARD_NAMES_48 REGARD_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define REGARD_NAMES_64 REGARD_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define REGARD_NAMES_72 REGARD_NAMES_64 ", %32, %33, %34, %35"
#define REGARD_NAMES_80 REGARD_NAMES_72 ", %36, %37, %38, %39"
#define REGARD_NAMES_96 REGARD_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define REGARD_NAMES_128 REGARD_NAMES_96 \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define REGARD_NAMES_160 REGARD_NAMES_128 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define REGARD_NAMES_256 REGARD_NAMES_160 \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95" \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define REGARD_EIGHT(i) REGARD_FOUR(i), REGARD_FOUR((i) + 4)
#define REGARD_SIXTEEN(i) REGARD_EIGHT(i), REGARD_EIGHT((i) + 8)
#define REGARD_VALUES_32 REGARD_SIXTEEN(0)
#define REGARD_VALUES_48 REGARD_VALUES_32, REGARD_EIGHT(16)
#define REGARD_VALUES_64 REGARD_VALUES_48, REGARD_EIGHT(24)
#define REGARD_VALUES_72 REGARD_VALUES_64, REGARD_FOUR(32)
#define REGARD_VALUES_80 REGARD_VALUES_72, REGARD_FOUR(36)
#define REGARD_VALUES_96 REGARD_VALUES_80, REGARD_EIGHT(40)
#define REGARD_VALUES_128 REGARD_VALUES_96, REGARD_SIXTEEN(48)
#define REGARD_VALUES_160 REGARD_VALUES_128, REGARD_SIXTEEN(64)
#define REGARD_VALUES_256 REGARD_VALUES_160, \
  REGARD_SIXTEEN(80), REGARD_SIXTEEN(96), REGARD_SIXTEEN(112)

#define REGARD_WGMMA_ASM(N, TYPE, ACCUMULATE, OPERANDS, ...)                         \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %" #ACCUMULATE ", 0;\n"                \
               "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE       \
               " {" REGARD_NAMES_##N "}, " OPERANDS ";}"                             \
               : REGARD_VALUES_##N : "r"(static_cast<int>(accumulate)), __VA_ARGS__)

#define REGARD_WGMMA_TYPED(N, ...)                                                   \
  if constexpr (std::is_same_v<Element, __half>) {                                   \
    REGARD_WGMMA_ASM(N, "f16", __VA_ARGS__);                                         \
  } else {                                                                           \
    REGARD_WGMMA_ASM(N, "bf16", __VA_ARGS__);                                        \
  }

// For a width N, and the six operand numbers that follow its accumulator's:
//   wgmma_shared     takes A and B from shared memory, each with its depth along the rows;
//   wgmma_registers  takes A from registers, and B with its N along the rows.
#define REGARD_WGMMA(N, I0, I1, I2, I3, I4, I5)                                      \
  template <class Element>                                                           \
  __device__ inline void wgmma_shared(float (&d)[(N) / 2], std::uint64_t a,          \
                                      std::uint64_t b, bool accumulate) {            \
    REGARD_WGMMA_TYPED(N, I0, "%" #I1 ", %" #I2 ", p, 1, 1, 0, 0", "l"(a), "l"(b))   \
  }                                                                                  \
  template <class Element>                                                           \
  __device__ inline void wgmma_registers(float (&d)[(N) / 2], const std::uint32_t* a, \
                                         std::uint64_t b, bool accumulate) {         \
    REGARD_WGMMA_TYPED(N, I0,                                                        \
        "{%" #I1 ", %" #I2 ", %" #I3 ", %" #I4 "}, %" #I5 ", p, 1, 1, 1",            \
        "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))                          \
  }

REGARD_WGMMA(32, 16, 17, 18, 19, 20, 21)
REGARD_WGMMA(48, 24, 25, 26, 27, 28, 29)
REGARD_WGMMA(64, 32, 33, 34, 35, 36, 37)
REGARD_WGMMA(72, 36, 37, 38, 39, 40, 41)
REGARD_WGMMA(80, 40, 41, 42, 43, 44, 45)
REGARD_WGMMA(96, 48, 49, 50, 51, 52, 53)
REGARD_WGMMA(128, 64, 65, 66, 67, 68, 69)
REGARD_WGMMA(160, 80, 81, 82, 83, 84, 85)
REGARD_WGMMA(256, 128, 129, 130, 131, 132, 133)
// clang-format on

}  // namespace regard::gpu
