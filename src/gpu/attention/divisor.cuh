// Division by a number that the host knows, as one multiplication.
#pragma once

#include <bit>
#include <cstdint>

namespace regard::gpu {

struct Divisor {
  int value = 1;
  std::uint32_t multiplier = 1;
  int shift = 0;

  /// The multiplier is 2^shift / value, rounded up; its error is too small to show below 2^31.
  static Divisor of(int value) {
    const int shift = 31 + static_cast<int>(std::bit_width(static_cast<unsigned>(value) - 1));
    return {value, static_cast<std::uint32_t>(((std::uint64_t{1} << shift) + value - 1) / value),
            shift};
  }

  /// For a `dividend` that is not negative.
  __device__ int divide(int dividend) const {
    return static_cast<int>(std::uint64_t{static_cast<std::uint32_t>(dividend)} * multiplier >>
                            shift);
  }
};

}  // namespace regard::gpu
