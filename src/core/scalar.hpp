// Reading and writing single elements of any dtype on the host, at any alignment.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>

#include "regard/request.hpp"
#include "regard/tensor.hpp"

namespace regard {

template <class T>
T load_as(const std::byte* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <class T>
void store_as(std::byte* address, T value) {
  std::memcpy(address, &value, sizeof value);
}

/// A binary floating-point format narrower than float32.
template <class Bits, int kMantissaBits, bool kHasInfinity, bool kSaturates>
struct SmallFloat {
  static constexpr int kExponentBits = 8 * sizeof(Bits) - 1 - kMantissaBits;
  static constexpr int kLeastExponent = 2 - (1 << (kExponentBits - 1));
  static constexpr unsigned kSign = 1U << (8 * sizeof(Bits) - 1);
  static constexpr unsigned kNan = kSign - 1;
  static constexpr unsigned kImplicitOne = 1U << kMantissaBits;
  static constexpr unsigned kLargest = (kHasInfinity ? kSign - kImplicitOne : kNan) - 1;

  static double decode(Bits bits) {
    const unsigned magnitude = bits & kNan;
    double value = std::numeric_limits<double>::quiet_NaN();
    if (magnitude <= kLargest) {
      const unsigned binade = std::max(magnitude >> kMantissaBits, 1U) - 1;
      const unsigned units = magnitude - (binade << kMantissaBits);
      value = units * power_of_two(static_cast<int>(binade) + kLeastExponent - kMantissaBits);
    } else if (kHasInfinity && magnitude == kLargest + 1) {
      value = std::numeric_limits<double>::infinity();
    }
    return (bits & kSign) != 0 ? -value : value;
  }

  /// Rounds to nearest, ties to even.
  static Bits encode(double value) {
    const unsigned sign = std::signbit(value) ? kSign : 0;
    if (std::isnan(value)) return static_cast<Bits>(sign | kNan);
    const double magnitude = std::min(std::abs(value), power_of_two(1 << kExponentBits));
    const int exponent = std::max(exponent_of(magnitude), kLeastExponent);
    const auto units =
        static_cast<unsigned>(std::rint(magnitude * power_of_two(kMantissaBits - exponent)));
    const unsigned bits =
        (static_cast<unsigned>(exponent - kLeastExponent) << kMantissaBits) + units;
    return static_cast<Bits>(sign | std::min(bits, kSaturates ? kLargest : kLargest + 1));
  }

 private:
  static constexpr int kDoubleBias = 1023;
  static constexpr int kDoubleMantissaBits = 52;

  static double power_of_two(int exponent) {
    return std::bit_cast<double>(std::int64_t{exponent + kDoubleBias} << kDoubleMantissaBits);
  }

  static int exponent_of(double magnitude) {
    return static_cast<int>(std::bit_cast<std::int64_t>(magnitude) >> kDoubleMantissaBits) -
           kDoubleBias;
  }
};

using Float16 = SmallFloat<std::uint16_t, 10, true, false>;
using BFloat16 = SmallFloat<std::uint16_t, 7, true, false>;
using Float8E4M3 = SmallFloat<std::uint8_t, 3, false, true>;
using Float8E5M2 = SmallFloat<std::uint8_t, 2, true, true>;

/// `dtype` is a floating-point type.
inline double load_real(const std::byte* address, DType dtype) {
  switch (dtype) {
    case DType::float64:
      return load_as<double>(address);
    case DType::float16:
      return Float16::decode(load_as<std::uint16_t>(address));
    case DType::bfloat16:
      return BFloat16::decode(load_as<std::uint16_t>(address));
    case DType::float8_e4m3:
      return Float8E4M3::decode(load_as<std::uint8_t>(address));
    case DType::float8_e5m2:
      return Float8E5M2::decode(load_as<std::uint8_t>(address));
    default:
      return load_as<float>(address);
  }
}

inline void store_real(std::byte* address, DType dtype, double value) {
  switch (dtype) {
    case DType::float64:
      return store_as(address, value);
    case DType::float16:
      return store_as(address, Float16::encode(value));
    case DType::bfloat16:
      return store_as(address, BFloat16::encode(value));
    case DType::float8_e4m3:
      return store_as(address, Float8E4M3::encode(value));
    case DType::float8_e5m2:
      return store_as(address, Float8E5M2::encode(value));
    default:
      return store_as(address, static_cast<float>(value));
  }
}

template <class... Indices>
double real_at(const TensorView& tensor, Indices... indices) {
  return load_real(tensor.at(indices...), tensor.dtype);
}

/// An element of an int32 or int64 array.
template <class... Indices>
std::int64_t index_at(const TensorView& tensor, Indices... indices) {
  const std::byte* address = tensor.at(indices...);
  return tensor.dtype == DType::int32 ? load_as<std::int32_t>(address)
                                      : load_as<std::int64_t>(address);
}

inline double scale_at(const KvScale& scale, std::int64_t kv_head) {
  return scale.value * (scale.per_head ? real_at(scale.per_head, kv_head) : 1.0);
}

}  // namespace regard
