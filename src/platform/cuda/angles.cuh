// Turning a few pairs of a head, in words as wide as its layout allows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "core/strides.hpp"
#include "gpu/attention/array.cuh"

namespace regard::gpu {

/// Half a 16-bit head of 72 is no multiple of 16 bytes.
inline constexpr int kVectorBytes = 8;

inline bool has_vector_rows(const TensorView& view) {
  if (view.elements() == 0) return true;
  for (int axis = 0; axis < 3; ++axis) {
    const std::int64_t stride = view.strides[axis] * size_of(view.dtype);
    if (view.shape[axis] > 1 && stride % kVectorBytes != 0) return false;
  }
  return view.strides[3] == 1 && address_of(view) % kVectorBytes == 0;
}

/// What one load brings: `kWidth` elements, which are a whole vector or a single one.
template <class T, int kWidth>
using Word = std::conditional_t<sizeof(T) * kWidth == kVectorBytes, uint2, T>;

template <class T, int kWidth>
struct Angles {
  using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;

  Real cos[kWidth];
  Real sin[kWidth];

  /// From the tables' elements at `cosine` and `sine` on, along their axis `axis`.
  __device__ void read(const Array& cosines, const std::byte* cosine, const Array& sines,
                       const std::byte* sine, int axis) {
    cosines.with_type([&]<class Table>() {
      if constexpr (sizeof(Table) > 1) {
        using Wide = std::conditional_t<std::is_same_v<Table, double>, double, float>;
        const auto value = [](const std::byte* element) {
          return static_cast<Real>(static_cast<Wide>(*reinterpret_cast<const Table*>(element)));
        };
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          cos[i] = value(cosine + i * cosines.strides[axis]);
          sin[i] = value(sine + i * sines.strides[axis]);
        }
      }
    });
  }

  __device__ void turn(int i, T& first, T& second) const {
    const auto x = static_cast<Real>(first);
    const auto y = static_cast<Real>(second);
    first = T(x * cos[i] - y * sin[i]);
    second = T(y * cos[i] + x * sin[i]);
  }

  /// The two words hold `kWidth` pairs: side by side, or one member in each word.
  __device__ void turn(Word<T, kWidth> (&words)[2], bool interleaved) const {
    T elements[2 * kWidth];
    memcpy(elements, words, sizeof elements);
    if (interleaved) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) turn(i, elements[2 * i], elements[2 * i + 1]);
    } else {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) turn(i, elements[i], elements[kWidth + i]);
    }
    memcpy(words, elements, sizeof elements);
  }
};

template <class Word>
__device__ Word& word_at(std::byte* address) {
  return *reinterpret_cast<Word*>(address);
}

}  // namespace regard::gpu
