// The parts of the DLPack 1.x ABI that nanobind does not declare.
#pragma once

#include <nanobind/ndarray.h>

#include <array>
#include <cstdint>
#include <utility>

#include "platform/platforms.hpp"
#include "regard/tensor.hpp"

namespace regard::python::dlpack {

using Code = nanobind::dlpack::dtype_code;
using Tensor = nanobind::dlpack::dltensor;

inline constexpr std::uint32_t kMajorVersion = 1;

/// What a "dltensor_versioned" capsule points to.
struct VersionedTensor {
  static constexpr std::uint64_t kReadOnly = 1;
  static constexpr std::uint64_t kCopied = 2;

  std::uint32_t major;
  std::uint32_t minor;
  void* context;
  void (*deleter)(VersionedTensor*);
  std::uint64_t flags;
  Tensor tensor;
};

/// What the capsule `__dlpack_c_exchange_api__` of an array type points to.
struct ExchangeApi {
  std::uint32_t major;
  std::uint32_t minor;
  const ExchangeApi* older;
  void* allocate;
  void* export_owned;
  void* import_owned;
  int (*view)(void* object, Tensor* tensor);  // Optional. Sets a Python error and returns -1.
  void* current_stream;
};

inline constexpr std::array<std::pair<DType, Code>, 9> kCodes{{
    {DType::float16, Code::Float},
    {DType::bfloat16, Code::Bfloat},
    {DType::float32, Code::Float},
    {DType::int32, Code::Int},
    {DType::int64, Code::Int},
    {DType::boolean, Code::Bool},
    {DType::float64, Code::Float},
    {DType::float8_e4m3, Code::Float8_E4M3FN},
    {DType::float8_e5m2, Code::Float8_E5M2},
}};

constexpr nanobind::dlpack::dtype element(Code code, int bytes) {
  return {static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(8 * bytes), 1};
}

constexpr nanobind::dlpack::dtype element(DType dtype) {
  for (const auto& [known, code] : kCodes) {
    if (known == dtype) return element(code, size_of(dtype));
  }
  return {};
}

inline int device_code(DeviceType type) {
  if (type == DeviceType::cpu) return nanobind::device::cpu::value;
  if (type == DeviceType::cuda) return nanobind::device::cuda::value;
  return added_family(type)->dlpack_type;
}

}  // namespace regard::python::dlpack
