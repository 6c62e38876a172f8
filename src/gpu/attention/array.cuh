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

  __host__ __device__ explicit operator bool() const { return data != nullptr; }

  __device__ std::byte* at(std::int64_t i, std::int64_t j = 0, std::int64_t k = 0,
                           std::int64_t l = 0) const {
    return data + i * strides[0] + j * strides[1] + k * strides[2] + l * strides[3];
  }

  /// Calls `use<T>()` with the type of a floating-point array's elements.
  template <class Use>
  __device__ auto with_type(Use use) const {
    if (dtype == DType::float64) return use.template operator()<double>();
    if (dtype == DType::float16) return use.template operator()<__half>();
    if (dtype == DType::bfloat16) return use.template operator()<__nv_bfloat16>();
    if (dtype == DType::float8_e4m3) return use.template operator()<__nv_fp8_e4m3>();
    if (dtype == DType::float8_e5m2) return use.template operator()<__nv_fp8_e5m2>();
    return use.template operator()<float>();
  }

  __device__ float real(const std::byte* element) const {
    return with_type([=]<class T>() { return to_float(*reinterpret_cast<const T*>(element)); });
  }

  /// Rounds to nearest; fp8 saturates.
  __device__ void store(std::byte* element, float value) const {
    with_type([=]<class T>() { *reinterpret_cast<T*>(element) = T(value); });
  }

  /// Reads an element of an int32 or int64 array.
  __device__ std::int64_t index(const std::byte* element) const {
    return dtype == DType::int64 ? *reinterpret_cast<const std::int64_t*>(element)
                                 : *reinterpret_cast<const std::int32_t*>(element);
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
