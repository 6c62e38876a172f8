// Requests that have shapes and no data, for tests of planning.
#pragma once

#include <array>
#include <cstdint>

#include "regard/regard.hpp"

namespace regard::test {

struct Shape {
  std::int64_t batch = 1;
  std::int64_t queries = 1;
  std::int64_t keys = queries;
  std::int64_t size = 64;
  std::int64_t heads = 16;
  std::int64_t kv_heads = heads;
};

/// Planning reads no array, so one address stands for them all.
inline TensorView unread(DType dtype, std::initializer_list<std::int64_t> shape) {
  alignas(16) static const std::array<std::byte, 16> kNowhere{};
  return TensorView::contiguous(kNowhere.data(), dtype, shape);
}

inline Request dense(const Shape& shape, const Options& options = {}) {
  const TensorView keys =
      unread(DType::bfloat16, {shape.batch, shape.keys, shape.kv_heads, shape.size});
  const TensorView queries =
      unread(DType::bfloat16, {shape.batch, shape.queries, shape.heads, shape.size});
  return make_request({.q = queries, .k = keys, .v = keys}, options);
}

}  // namespace regard::test
