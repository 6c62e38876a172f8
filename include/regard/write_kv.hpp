// Writing new keys and values into a paged cache.
#pragma once

#include "regard/request.hpp"
#include "regard/tensor.hpp"

namespace regard {

struct CacheWrite {
  TensorView k{};  // [tokens, kv_heads, size]
  TensorView v{};
  TensorView k_cache{};  // [blocks, block_size, kv_heads, size], of k's dtype or fp8.
  TensorView v_cache{};
  TensorView slots{};  // [tokens]: block * block_size + offset; -1 skips the token.
  KvScale k_scale{};   // stored = real / scale, saturating in fp8.
  KvScale v_scale{};
  bool validate = false;  // Check device-side slots, at the cost of a sync.
};

/// Slots on the host are checked before anything is written. A bad slot on a device is skipped.
void write_kv(const CacheWrite& write, Stream stream = nullptr);

}  // namespace regard
