// What the CPU platform computes itself.
#pragma once

#include <cstdint>

#include "regard/platform.hpp"

namespace regard {

/// Elements below which waking other threads costs more than it saves.
inline constexpr std::int64_t kParallelElements = 1 << 16;

void write_kv_on_cpu(const CacheWrite& write);
void append_on_cpu(const Batch& batch, const Tensors& tensors, const NewTokens& tokens);
void merge_on_cpu(const Merge& merge);
void rotate_on_cpu(const Rotation& rotation);

}  // namespace regard
