// Converting the caller's rows, of any dtype, stride and alignment, to and from float32.
#pragma once

#include "backends/cpu/kernel/vectors.hpp"

namespace regard::cpu::REGARD_ISA {

template <DType kType>
using Format = std::integral_constant<DType, kType>;

/// Calls `visit(Format<dtype>)` for the dtype of queries, keys or values.
template <class Visit>
[[gnu::always_inline]] inline void with_format(DType dtype, Visit visit) {
  switch (dtype) {
    case DType::float16:
      return visit(Format<DType::float16>());
    case DType::bfloat16:
      return visit(Format<DType::bfloat16>());
    case DType::float8_e4m3:
      return visit(Format<DType::float8_e4m3>());
    case DType::float8_e5m2:
      return visit(Format<DType::float8_e5m2>());
    default:
      return visit(Format<DType::float32>());
  }
}

/// Reads `kLanes` adjacent elements. A boolean is read as a mask's term: 0 or -inf.
template <DType kType>
Floats decode(const std::byte* address) {
  if constexpr (kType == DType::float32) {
    return load(address);
  } else if constexpr (kType == DType::float16) {
    return from_float16(load<Halves>(address));
  } else if constexpr (kType == DType::bfloat16) {
    return bits_as<Floats>(widen(load<Halves>(address)) << 16);
  } else if constexpr (kType == DType::float8_e5m2) {
    return from_float16(widen(load<Bytes>(address)) << 8);
  } else if constexpr (kType == DType::float8_e4m3) {
    // Laid into a float16, whose exponent bias is 8 more. Only NaN, all ones, carries into the
    // exponent's top bit when 1 is added, and with that bit it is a float16 NaN too.
    const Halves bits = widen(load<Bytes>(address));
    const Halves size = (bits & 0x7f) << 7;
    return from_float16((bits & 0x80) << 8 | size | ((size + 0x80) & 0x4000)) * 256.0F;
  } else {
    static_assert(kType == DType::boolean);
    return widen(widen(load<Bytes>(address))) == 0 ? splat(-kInfinity) : Floats{};
  }
}

/// Writes `kLanes` adjacent elements, rounded to nearest, ties to even.
template <DType kType>
void encode(std::byte* address, Floats x) {
  if constexpr (kType == DType::float32) {
    store(address, x);
  } else if constexpr (kType == DType::float16) {
    store(address, to_float16(x));
  } else {
    static_assert(kType == DType::bfloat16);
    const auto bits = bits_as<Words>(x);
    const Words rounded = bits + 0x7fffU + (bits >> 16 & 1U);
    store(address, __builtin_convertvector((is_nan(x) ? bits : rounded) >> 16, Halves));
  }
}

/// Decodes up to `kLanes` of `count` elements that lie `stride` apart, with zeros after them.
template <DType kType>
[[gnu::noinline]] Floats gather(const std::byte* from, std::ptrdiff_t stride, int count) {
  constexpr std::ptrdiff_t kBytes = size_of(kType);
  std::byte packed[kLanes * kBytes]{};
  for (int i = 0; i < kLanes && i < count; ++i) {
    std::memcpy(packed + i * kBytes, from + i * stride * kBytes, kBytes);
  }
  return decode<kType>(packed);
}

/// Reads exactly `size` elements, and writes whole vectors: the rest as if zeros were stored.
template <DType kType>
[[gnu::always_inline]] inline void read_row(const std::byte* from, std::ptrdiff_t stride, int size,
                                            float* to) {
  constexpr std::ptrdiff_t kBytes = size_of(kType);
  int done = 0;
  if (stride == 1 && size >= kLanes) {
    for (; done + kLanes <= size; done += kLanes) {
      store(to + done, decode<kType>(from + done * kBytes));
    }
    if (done == size) return;
    store(to + done, kType == DType::boolean ? splat(-kInfinity) : Floats{});
    store(to + size - kLanes, decode<kType>(from + (size - kLanes) * kBytes));
    return;
  }
  for (; done < size; done += kLanes) {
    store(to + done, gather<kType>(from + done * stride * kBytes, stride, size - done));
  }
}

inline void read_row(DType dtype, const std::byte* from, std::ptrdiff_t stride, int size,
                     float* to) {
  with_format(dtype, [&](auto format) { read_row<format()>(from, stride, size, to); });
}

/// Writes exactly `size` elements, each times `factor`.
template <DType kType>
void write_row(const float* from, float factor, int size, std::byte* to, std::ptrdiff_t stride) {
  constexpr std::ptrdiff_t kBytes = size_of(kType);
  if (stride == 1 && size >= kLanes) {
    for (int done = 0; done < size; done += kLanes) {
      const int first = std::min(done, size - kLanes);
      encode<kType>(to + first * kBytes, load(from + first) * factor);
    }
    return;
  }
  for (int done = 0; done < size; done += kLanes) {
    std::byte packed[kLanes * kBytes];
    encode<kType>(packed, load(from + done) * factor);
    for (int i = 0; i < std::min(kLanes, size - done); ++i) {
      std::memcpy(to + (done + i) * stride * kBytes, packed + i * kBytes, kBytes);
    }
  }
}

inline void write_row(DType dtype, const float* from, float factor, int size, std::byte* to,
                      std::ptrdiff_t stride) {
  if (dtype == DType::float16) return write_row<DType::float16>(from, factor, size, to, stride);
  if (dtype == DType::bfloat16) return write_row<DType::bfloat16>(from, factor, size, to, stride);
  write_row<DType::float32>(from, factor, size, to, stride);
}

}  // namespace regard::cpu::REGARD_ISA
