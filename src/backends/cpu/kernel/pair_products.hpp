// The products of products.hpp by AVX512-BF16, whose words are pairs of bfloat16: two channels of a
// query or key, or one channel of two keys' values. Sums are float32.
#pragma once

#include "backends/cpu/kernel/products.hpp"

namespace regard::cpu::REGARD_ISA {

struct PairProducts : InRegisters<PairProducts> {
  static constexpr int kDepth = 2;

  static bool serves(const Config& config) { return config.kv_cache_dtype == DType::bfloat16; }

  static void pack_rows(Rows rows, int first_row, int count, float* to, std::ptrdiff_t pitch) {
    for (int i = first_row; i < first_row + count; ++i, to += pitch) {
      const std::byte* row = rows.next(i);
      for (int first = 0; first < rows.size; first += kElements) {
        store(to + first / kDepth, read(row, rows.stride, first, rows.size));
      }
    }
  }

  static void pack_values(Rows rows, float* to, std::ptrdiff_t pitch) {
    for (int i = 0; i < rows.count; i += kDepth, to += pitch) {
      const std::byte* even_row = rows.next(i);
      const std::byte* odd_row = rows.next(i + 1);
      for (int first = 0; first < rows.size; first += kElements) {
        const __m512i even = read(even_row, rows.stride, first, rows.size);
        const __m512i odd = read(odd_row, rows.stride, first, rows.size);
        store(to + first, _mm512_permutex2var_epi16(even, zip(0, kElements), odd));
        store(to + first + kLanes,
              _mm512_permutex2var_epi16(even, zip(kLanes, kElements + kLanes), odd));
      }
    }
  }

  static void pack_weights(float* weights, int keys, int rows) {
    const float* from = weights;
    for (int key = 0; key < keys; key += kDepth, from += kDepth * rows, weights += rows) {
      for (int row = 0; row < rows; row += kLanes) {
        const __m512bh both = _mm512_cvtne2ps_pbh(load(from + rows + row), load(from + row));
        store(weights + row, _mm512_permutexvar_epi16(zip(0, kLanes), bits_as<__m512i>(both)));
      }
    }
  }

  static Floats accumulate(Floats sum, Floats a, Floats b) {
    return _mm512_dpbf16_ps(sum, bits_as<__m512bh>(a), bits_as<__m512bh>(b));
  }

  static Floats where_weighted(Floats a, Floats weights) {
    const auto bits = bits_as<__m512i>(weights);
    return bits_as<Floats>(
        _mm512_maskz_mov_epi16(_mm512_test_epi16_mask(bits, bits), bits_as<__m512i>(a)));
  }

 private:
  static constexpr int kElements = kDepth * kLanes;
  static constexpr std::ptrdiff_t kBytes = size_of(DType::bfloat16);

  /// The permutation that pairs element `low + i` with element `high + i` in word i.
  static __m512i zip(int low, int high) {
    return bits_as<__m512i>((lane_numbers() + low) | (lane_numbers() + high) << 16);
  }

  /// A vector of a row's elements from `first` on, with zeros past `size`.
  static __m512i read(const std::byte* row, std::ptrdiff_t stride, int first, int size) {
    const int count = std::min(kElements, size - first);
    if (stride == 1) {
      return _mm512_maskz_loadu_epi16(~0U >> (kElements - count), row + first * kBytes);
    }
    std::uint16_t packed[kElements]{};
    for (int i = 0; i < count; ++i) {
      packed[i] = load<std::uint16_t>(row + (first + i) * stride * kBytes);
    }
    return _mm512_loadu_si512(packed);
  }
};

}  // namespace regard::cpu::REGARD_ISA
