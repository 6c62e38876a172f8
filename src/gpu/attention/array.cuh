// Strided arrays whose dtype is known only at run time: for options, and for rare layouts.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/arch/math.cuh"
#include "regard/request.hpp"
#include "regard/tensor.hpp"

namespace regard::gpu {

struct Array {
  std::byte* data = nullptr;                        // Null if absent.
  std::int64_t strides[TensorView::kMaxRank] = {};  // In bytes.
  DType dtype = DType::float32;

  static Array of(const TensorView& view) {
    Array array{static_cast<std::byte*>(view ? view.data : nullptr), {}, view.dtype};
    for (int axis = 0; axis < view.rank; ++axis) {
      array.strides[axis] = view.strides[axis] * size_of(view.dtype);
    }
    return array;
  }

  __device__ explicit operator bool() const { return data != nullptr; }

  __device__ std::byte* at(std::int64_t i, std::int64_t j = 0, std::int64_t k = 0,
                           std::int64_t l = 0) const {
    return data + i * strides[0] + j * strides[1] + k * strides[2] + l * strides[3];
  }

  /// Reads an element of a floating-point array.
  __device__ float real(const std::byte* element) const {
    switch (dtype) {
      case DType::float64:
        return saturated(as<double>(element));
      case DType::float16:
        return as<__half>(element);
      case DType::bfloat16:
        return as<__nv_bfloat16>(element);
      case DType::float8_e4m3:
        return static_cast<float>(as<__nv_fp8_e4m3>(element));
      case DType::float8_e5m2:
        return static_cast<float>(as<__nv_fp8_e5m2>(element));
      default:
        return as<float>(element);
    }
  }

  /// Reads an element of an int32 or int64 array.
  __device__ std::int64_t index(const std::byte* element) const {
    return dtype == DType::int64 ? as<std::int64_t>(element) : as<std::int32_t>(element);
  }

  /// Rounds to nearest; fp8 saturates.
  __device__ void store(std::byte* element, float value) const {
    switch (dtype) {
      case DType::float64:
        return put<double>(element, value);
      case DType::float16:
        return put<__half>(element, value);
      case DType::bfloat16:
        return put<__nv_bfloat16>(element, value);
      case DType::float8_e4m3:
        return put<__nv_fp8_e4m3>(element, value);
      case DType::float8_e5m2:
        return put<__nv_fp8_e5m2>(element, value);
      default:
        return put<float>(element, value);
    }
  }

 private:
  template <class T>
  __device__ static T as(const std::byte* element) {
    return *reinterpret_cast<const T*>(element);
  }

  template <class T>
  __device__ static void put(std::byte* element, float value) {
    *reinterpret_cast<T*>(element) = T(value);
  }
};

struct Scale {
  float value = 1;
  Array per_head;

  static Scale of(const KvScale& scale) {
    return {static_cast<float>(scale.value), Array::of(scale.per_head)};
  }

  __device__ float of_head(int kv_head) const {
    return per_head ? value * per_head.real(per_head.at(kv_head)) : value;
  }
};

}  // namespace regard::gpu
