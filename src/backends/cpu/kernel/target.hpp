// Compiling the kernels for one instruction set. A file in ../isa defines REGARD_ISA, the namespace
// for its copy, and REGARD_VECTOR_BITS, and includes this before any other header in this folder.
//
// With -mavx512f, a file's copy of a shared inline function such as std::sort could be the one that
// the linker keeps for every caller. So wider instructions are enabled by a pragma, after all that
// is shared has been declared here. The other headers in this folder include only each other.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <numbers>
#include <type_traits>
#include <utility>

#if REGARD_VECTOR_BITS > 128
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "backends/cpu/isa.hpp"
#include "backends/cpu/scratch.hpp"
#include "backends/cpu/task.hpp"
#include "core/scalar.hpp"
#include "core/score_terms.hpp"

#define REGARD_PRAGMA(text) _Pragma(#text)

#ifdef __clang__
#define REGARD_BEGIN_TARGET(features) \
  REGARD_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define REGARD_END_TARGET REGARD_PRAGMA(clang attribute pop)
#else
#define REGARD_BEGIN_TARGET(features) \
  REGARD_PRAGMA(GCC push_options) REGARD_PRAGMA(GCC target(features))
#define REGARD_END_TARGET REGARD_PRAGMA(GCC pop_options)
#endif

/// For loops over arrays of vectors, which stay in registers only if every index is a constant.
#define REGARD_UNROLL REGARD_PRAGMA(GCC unroll 16)
