// Counting a request's rows on the host. A tile's rows are the heads of a group, query after query.
#pragma once

#include <cstdint>

#include "core/integers.hpp"
#include "regard/request.hpp"

namespace regard::gpu {

/// With the padding.
inline std::int64_t query_tokens(const Request& request) {
  return request.tensors.q.shape[0] * request.tensors.q.shape[1];
}

/// With `indices` each query has its own keys, and so its own tiles.
inline int rows_per_token(const Config& config, int tile_rows) {
  const int group = config.num_heads / config.num_kv_heads;
  return config.use_sparse ? round_up(group, tile_rows) : group;
}

/// The most tiles that valid lengths can make for one head: each sequence may end in a short one.
inline std::int64_t most_tiles(const Request& request, int rows_per_token, int tile_rows) {
  return (query_tokens(request) * rows_per_token + request.batch.size * (tile_rows - 1)) /
         tile_rows;
}

}  // namespace regard::gpu
