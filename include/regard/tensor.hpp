// Views of arrays that the caller owns.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <string_view>

namespace regard {

enum class DType : std::uint8_t {
  float64,
  float32,
  float16,
  bfloat16,
  float8_e4m3,  // The "fn" variant: no infinities, largest value 448.
  float8_e5m2,
  int32,
  int64,
  boolean,
};

constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::float64:
    case DType::int64:
      return 8;
    case DType::float32:
    case DType::int32:
      return 4;
    case DType::float16:
    case DType::bfloat16:
      return 2;
    default:
      return 1;
  }
}

constexpr bool is_fp8(DType dtype) {
  return dtype == DType::float8_e4m3 || dtype == DType::float8_e5m2;
}

std::string_view name_of(DType dtype);
std::ostream& operator<<(std::ostream& stream, DType dtype);

/// Takes the names of `name_of` and their usual aliases, such as "bf16" and "float8_e4m3fn".
/// `argument` is what an error calls the value.
DType parse_dtype(std::string_view name, std::string_view argument = "dtype");

/// A plugin's platform has a value beyond these: take it from `Platform::info`.
enum class DeviceType : std::uint8_t { cpu, cuda };

struct Device {
  DeviceType type = DeviceType::cpu;
  int index = 0;

  bool operator==(const Device&) const = default;
};

std::string_view name_of(DeviceType type);
std::ostream& operator<<(std::ostream& stream, Device device);

/// A queue of device work: a `cudaStream_t` on a GPU, unused on the CPU.
using Stream = void*;

/// A strided array at any alignment. A default-made view stands for an argument left out.
struct TensorView {
  static constexpr int kMaxRank = 4;
  static constexpr int kAbsent = -1;
  using Extents = std::array<std::int64_t, kMaxRank>;

  void* data = nullptr;
  DType dtype = DType::float32;
  Device device{};
  int rank = kAbsent;
  Extents shape{};
  Extents strides{};  // In elements; zero and negative strides are allowed.

  /// A row-major view. Regard writes only through the arguments that it documents as outputs.
  static TensorView contiguous(const void* data, DType dtype,
                               std::initializer_list<std::int64_t> shape, Device device = {});

  explicit operator bool() const { return rank != kAbsent; }

  /// Saturates, since broadcast axes can multiply to any number.
  std::int64_t elements() const;

  /// The same shape and dtype, row-major, at another address on the same device.
  TensorView contiguous_at(void* address) const;

  std::byte* at(std::int64_t i, std::int64_t j = 0, std::int64_t k = 0, std::int64_t l = 0) const {
    const std::int64_t offset = i * strides[0] + j * strides[1] + k * strides[2] + l * strides[3];
    return static_cast<std::byte*>(data) + offset * size_of(dtype);
  }
};

}  // namespace regard
