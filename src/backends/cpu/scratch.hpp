// How the workspace is divided.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cpu/task.hpp"

namespace regard::cpu {

/// Hands out arrays on cache-line boundaries. Without memory, it only adds up their sizes.
class Arena {
 public:
  Arena() = default;
  explicit Arena(void* memory);

  template <class T>
  T* take(std::int64_t count) {
    std::byte* start = memory_ == nullptr ? nullptr : memory_ + used_;
    used_ += round_up<std::size_t>(count * sizeof(T), kCacheLine);
    return reinterpret_cast<T*>(start);
  }

  /// Counts what aligning the memory may cost.
  std::size_t bytes() const { return used_ + kCacheLine; }

 private:
  std::byte* memory_ = nullptr;
  std::size_t used_ = 0;
};

/// Lines of a packed tile of values. AMX keeps two half-size copies, one with a margin.
inline constexpr int kValueLines = kTileKeys + kWidestVector;

/// The most rows that a task may hold, over all its KV heads: a multiple of `kWidestPanel`.
int task_capacity(const Request& request);

/// One thread's memory. Its size follows the head sizes and top_k, not the lengths.
struct Scratch {
  Scratch(const Request& request, Arena& arena);

  Row* rows;
  const std::byte** query_starts;   // Of each row, under KV head 0.
  const std::byte** output_starts;  // Likewise.
  std::int64_t* named_keys;         // [top_k]
  float* queries;                   // The task's rows, as its kernel packs them.
  float* running;                   // Their sums over the current run of keys.
  float* earlier;                   // Their sums over the runs before it.
  float* keys;                      // One tile.
  float* values;                    // One tile.
  float* scores;                    // One panel by one tile.
  float* bias;                      // Likewise.
  float* staging;                   // One panel's rows on their way in or out.
};

}  // namespace regard::cpu
