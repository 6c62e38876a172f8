// A warp's 16 rows of a matrix, in registers, as the tensor cores lay them out.
//
// Four neighbouring lanes share two rows, one in each `half` of the 16, and each holds two
// neighbouring columns in every eight. A `column` here counts from the lane's first, so it is the
// same constant in all lanes: 0, 1, 8, 9, 16 and so on.
#pragma once

#include <cstdint>
#include <type_traits>

#include "gpu/arch/math.cuh"
#include "gpu/arch/warp.cuh"

namespace regard::gpu {

inline constexpr int kFragmentRows = 16;

__device__ inline int lane_row(int half, int lane = lane_index()) { return lane / 4 + 8 * half; }
__device__ inline int lane_column(int lane = lane_index()) { return 2 * (lane % 4); }

/// Joins the values of the lanes that share a row.
template <class Join>
__device__ float row_reduce(float own, Join join) {
  return warp_reduce<4>(own, join);
}

template <class Visit>
__device__ void for_each_half(Visit visit) {
  visit(0);
  visit(1);
}

/// An accumulator.
template <int kColumns>
struct Fragment {
  float elements[kColumns / 2];

  __device__ float& at(int half, int column) { return elements[index(half, column)]; }
  __device__ float at(int half, int column) const { return elements[index(half, column)]; }

  /// An even column and the next.
  __device__ float2 pair(int half, int column, float factor = 1) const {
    return {at(half, column) * factor, at(half, column + 1) * factor};
  }

  template <class Element>
  __device__ std::uint32_t packed(int half, int column, float factor = 1) const {
    const auto [low, high] = pair(half, column, factor);
    return pack<Element>(low, high);
  }

  __device__ void set(int half, int column, float2 two) {
    at(half, column) = two.x;
    at(half, column + 1) = two.y;
  }

  /// The eight columns from `column` on, as one product's accumulator.
  __device__ float* block(int column) { return &at(0, column); }

  /// Calls `visit(element, half, column)`.
  template <class Visit>
  __device__ void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) visit(elements[i], i / 2 % 2, i / 4 * 8 + i % 2);
  }

  /// Replaces each element `x` by `change(x)`.
  template <class Change>
  __device__ void map(Change change) {
#pragma unroll
    for (float& element : elements) element = change(element);
  }

  __device__ void scale_rows(const float (&factors)[2]) {
    for_each([&](float& element, int half, int /*column*/) { element *= factors[half]; });
  }

  __device__ float row_max(int half) const {
    float even = at(half, 0);
    float odd = at(half, 1);
#pragma unroll
    for (int column = 8; column < kColumns; column += 8) {
      even = fmaxf(even, at(half, column));
      odd = fmaxf(odd, at(half, column + 1));
    }
    return row_reduce(fmaxf(even, odd), [](float a, float b) { return fmaxf(a, b); });
  }

 private:
  static constexpr int index(int half, int column) {
    return column / 8 * 4 + 2 * half + column % 2;
  }
};

/// The same rows in 16 bits, as a product's left operand.
template <class Element, int kColumns>
struct PackedFragment {
  std::uint32_t pairs[kColumns / 4];

  __device__ void set(int half, int column, float2 two) {
    pairs[column / 4 + half] = pack<Element>(two.x, two.y);
  }

  /// The 16 columns from `column` on, in four registers.
  __device__ const std::uint32_t* block(int column) const { return &pairs[column / 4]; }
};

template <class Element, int kColumns>
using Operand = std::conditional_t<std::is_same_v<Element, float>, Fragment<kColumns>,
                                   PackedFragment<Element, kColumns>>;

}  // namespace regard::gpu
