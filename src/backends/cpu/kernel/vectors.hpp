// Vectors of the target's width, and the few operations that need its own instructions.
#pragma once

namespace regard::cpu::REGARD_ISA {

inline constexpr int kLanes = REGARD_VECTOR_BITS / 32;

#if REGARD_VECTOR_BITS == 512 || defined(__aarch64__)
inline constexpr int kRegisters = 32;
#else
inline constexpr int kRegisters = 16;
#endif

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Words = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = std::uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = std::uint8_t __attribute__((vector_size(kLanes)));

template <class To, class From>
To bits_as(From from) {
  return __builtin_bit_cast(To, from);
}

template <class Vector = Floats>
Vector load(const void* address) {
  Vector vector;
  std::memcpy(&vector, address, sizeof vector);
  return vector;
}

template <class Vector>
void store(void* address, Vector vector) {
  std::memcpy(address, &vector, sizeof vector);
}

/// Subtracting zero, unlike adding it, changes no value, so the compiler drops it.
inline Floats splat(float value) { return value - Floats{}; }

inline Ints lane_numbers() {
  static constexpr std::int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kNumbers);
}

/// `b` where either is NaN.
inline Floats larger(Floats a, Floats b) { return a > b ? a : b; }

inline Floats magnitude(Floats x) { return bits_as<Floats>(bits_as<Words>(x) & 0x7fffffffU); }

inline Ints is_nan(Floats x) { return x != x; }  // NOLINT(misc-redundant-expression)

#if REGARD_VECTOR_BITS == 512

// The masked forms, since GCC 12 warns of an uninitialised value inside the plain ones.
inline constexpr __mmask16 kAllLanes = 0xffff;

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline bool any(Ints x) {
  return _mm512_test_epi32_mask(bits_as<__m512i>(x), bits_as<__m512i>(x)) != 0;
}
inline Halves widen(Bytes x) { return bits_as<Halves>(_mm256_cvtepu8_epi16(bits_as<__m128i>(x))); }
inline Words widen(Halves x) {
  return bits_as<Words>(_mm512_maskz_cvtepu16_epi32(kAllLanes, bits_as<__m256i>(x)));
}
inline Floats from_float16(Halves x) {
  return _mm512_maskz_cvtph_ps(kAllLanes, bits_as<__m256i>(x));
}
inline Halves to_float16(Floats x) {
  return bits_as<Halves>(_mm512_maskz_cvtps_ph(kAllLanes, x, _MM_FROUND_TO_NEAREST_INT));
}

#elif REGARD_VECTOR_BITS == 256

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline bool any(Ints x) {
  return _mm256_testz_si256(bits_as<__m256i>(x), bits_as<__m256i>(x)) == 0;
}
inline Halves widen(Bytes x) {
  return bits_as<Halves>(_mm_cvtepu8_epi16(_mm_cvtsi64_si128(bits_as<std::int64_t>(x))));
}
inline Words widen(Halves x) { return bits_as<Words>(_mm256_cvtepu16_epi32(bits_as<__m128i>(x))); }
inline Floats from_float16(Halves x) { return _mm256_cvtph_ps(bits_as<__m128i>(x)); }
inline Halves to_float16(Floats x) {
  return bits_as<Halves>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

#else

inline Floats multiply_add(Floats a, Floats b, Floats c) {
#ifdef __aarch64__
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}
inline bool any(Ints x) { return (x[0] | x[1] | x[2] | x[3]) != 0; }
inline Halves widen(Bytes x) { return __builtin_convertvector(x, Halves); }
inline Words widen(Halves x) { return __builtin_convertvector(x, Words); }

inline Floats from_float16(Halves x) {
  constexpr int kLeastNormal = 0x0400;
  constexpr int kLeastSpecial = 0x7c00;
  constexpr int kExtraBias = (127 - 15) << 23;
  const Words bits = widen(x);
  const auto size = bits_as<Ints>(bits & 0x7fffU);
  const Ints normal = (size << 13) + kExtraBias + ((size >= kLeastSpecial) & kExtraBias);
  const auto subnormal = bits_as<Ints>(__builtin_convertvector(size, Floats) * 0x1p-24F);
  return bits_as<Floats>(bits_as<Words>(size < kLeastNormal ? subnormal : normal) | (bits & 0x8000U)
                                                                                        << 16);
}

inline Halves to_float16(Floats x) {
  return Halves{Float16::encode(x[0]), Float16::encode(x[1]), Float16::encode(x[2]),
                Float16::encode(x[3])};
}

#endif

/// Sees `a` and `b` as blocks of `kBlock` lanes, and interleaves their even (0) or odd (1) blocks.
template <int kBlock, int kParity, int... kLane>
Floats interleave(Floats a, Floats b, std::integer_sequence<int, kLane...> /*lanes*/) {
#ifdef __clang__
  return __builtin_shufflevector(
      a, b, ((kLane & kBlock) != 0 ? kLanes - kBlock : 0) + kLane + kParity * kBlock...);
#else
  return __builtin_shuffle(
      a, b, Ints{((kLane & kBlock) != 0 ? kLanes - kBlock : 0) + kLane + kParity * kBlock...});
#endif
}

template <int kBlock, int kParity>
Floats interleave(Floats a, Floats b) {
  return interleave<kBlock, kParity>(a, b, std::make_integer_sequence<int, kLanes>());
}

template <int kBlock = kLanes / 2>
[[gnu::always_inline]] inline void transpose(Floats (&square)[kLanes]) {
  REGARD_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if ((i & kBlock) != 0) continue;
    const Floats upper = square[i];
    square[i] = interleave<kBlock, 0>(upper, square[i + kBlock]);
    square[i + kBlock] = interleave<kBlock, 1>(upper, square[i + kBlock]);
  }
  if constexpr (kBlock > 1) transpose<kBlock / 2>(square);
}

/// Copies a matrix of 32-bit words, turned over, in whole squares of `kLanes`.
inline void transpose(const float* from, std::ptrdiff_t from_pitch, int rows, int columns,
                      float* to, std::ptrdiff_t to_pitch) {
  for (int row = 0; row < rows; row += kLanes) {
    for (int column = 0; column < columns; column += kLanes) {
      Floats square[kLanes];
      REGARD_UNROLL
      for (int i = 0; i < kLanes; ++i) square[i] = load(from + (row + i) * from_pitch + column);
      transpose(square);
      REGARD_UNROLL
      for (int i = 0; i < kLanes; ++i) store(to + (column + i) * to_pitch + row, square[i]);
    }
  }
}

/// Lane i of the result is the sum of the lanes of `vectors[i]`. Overwrites them.
template <int kBlock = kLanes / 2>
[[gnu::always_inline]] inline Floats sum_each(Floats (&vectors)[kLanes]) {
  REGARD_UNROLL
  for (int i = 0; i < kBlock; ++i) {
    vectors[i] = interleave<kBlock, 0>(vectors[i], vectors[i + kBlock]) +
                 interleave<kBlock, 1>(vectors[i], vectors[i + kBlock]);
  }
  if constexpr (kBlock > 1) return sum_each<kBlock / 2>(vectors);
  return vectors[0];
}

template <int kBlock = kLanes / 2>
float sum_of_lanes(Floats x) {
  x += interleave<kBlock, 1>(x, x);
  if constexpr (kBlock > 1) return sum_of_lanes<kBlock / 2>(x);
  return x[0];
}

template <int kBlock = kLanes / 2>
float largest_lane(Floats x) {
  x = larger(x, interleave<kBlock, 1>(x, x));
  if constexpr (kBlock > 1) return largest_lane<kBlock / 2>(x);
  return x[0];
}

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

/// Covers `first` to `count` by calls of `visit(Constant<size>, start)`: blocks of `kSize` while
/// they fit, then of each smaller power of two.
template <int kSize, class Visit>
[[gnu::always_inline]] inline void for_each_block(int count, Visit visit, int first = 0) {
  for (; first + kSize <= count; first += kSize) visit(Constant<kSize>(), first);
  if constexpr (kSize > 1) {
    for_each_block<std::bit_ceil(unsigned{kSize}) / 2>(count, visit, first);
  }
}

}  // namespace regard::cpu::REGARD_ISA
