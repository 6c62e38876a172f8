// The parts of XLA's foreign function interface that a handler needs. They are as version 0.1 has
// them, which later ones only extend, so building needs no jaxlib and one wheel serves every JAX.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <utility>

#include "regard/tensor.hpp"

namespace regard::python::xla {

// The ABI's enums are ints.
inline constexpr int kInvalidArgument = 3;
inline constexpr int kResourceExhausted = 8;
inline constexpr int kInternal = 13;

inline constexpr int kArrayAttribute = 1;
inline constexpr int kScalarAttribute = 3;
inline constexpr int kStringAttribute = 4;

inline constexpr auto kDTypes = std::to_array<std::pair<int, DType>>({
    {1, DType::boolean},
    {4, DType::int32},
    {5, DType::int64},
    {10, DType::float16},
    {11, DType::float32},
    {12, DType::float64},
    {16, DType::bfloat16},
    {19, DType::float8_e5m2},
    {20, DType::float8_e4m3},
});

struct Error;
struct Context;
struct Extension;

/// Most structs begin with this.
struct Head {
  std::size_t size;
  Extension* extension = nullptr;
};

struct Version {
  Head head{sizeof(Version)};
  int major = 0;
  int minor = 1;
};

struct Metadata {
  std::size_t size;
  Version version;
  std::uint32_t traits;
};

struct Extension {
  static constexpr int kMetadata = 1;  // The call only asks about the handler.

  std::size_t size;
  int type;
  Extension* next;
  Metadata* metadata;
};

struct Buffer {
  Head head;
  int dtype;
  void* data;
  std::int64_t rank;
  const std::int64_t* shape;
};

struct Buffers {
  Head head;
  std::int64_t count;
  const int* kinds;
  const Buffer* const* each;
};

struct Text {
  const char* data;
  std::size_t length;

  std::string_view view() const { return {data, length}; }
};

struct Scalar {
  int dtype;
  const void* value;
};

struct Vector {
  int dtype;
  std::size_t length;
  const void* values;
};

struct Attributes {
  Head head;
  std::int64_t count;
  const int* kinds;
  const Text* const* names;
  const void* const* values;
};

struct MakeError {
  Head head{sizeof(MakeError)};
  const char* message = nullptr;
  int code = 0;
};

struct GetStream {
  Head head{sizeof(GetStream)};
  Context* context = nullptr;
  void* stream = nullptr;
};

struct GetOrdinal {
  Head head{sizeof(GetOrdinal)};
  Context* context = nullptr;
  std::int32_t ordinal = 0;
};

struct Allocate {
  Head head{sizeof(Allocate)};
  Context* context = nullptr;
  std::size_t bytes = 0;
  std::size_t alignment = 0;
  void* data = nullptr;
};

struct Free {
  Head head{sizeof(Free)};
  Context* context = nullptr;
  std::size_t bytes = 0;
  void* data = nullptr;
};

struct Api {
  template <class Arguments>
  using Function = Error* (*)(Arguments*);

  Head head;
  Version version;
  const void* internal;
  Function<MakeError> make_error;
  std::array<void*, 3> errors_and_handlers;
  Function<GetStream> get_stream;
  std::array<void*, 4> types_and_state;
  Function<Allocate> allocate;
  Function<Free> free;
  std::array<void*, 6> threads_and_futures;
  Function<GetOrdinal> get_ordinal;
};

struct CallFrame {
  Head head;
  const Api* api;
  Context* context;
  int stage;
  Buffers operands;
  Buffers results;
  Attributes attributes;
};

}  // namespace regard::python::xla
