#include "backends/cpu/scratch.hpp"

#include <algorithm>

namespace regard::cpu {
namespace {

/// A task's queries and sums, read for every tile, should stay in a 1 MiB second-level cache.
constexpr int kTaskFloats = 128 * 1024;

}  // namespace

Arena::Arena(void* memory) : memory_(static_cast<std::byte*>(memory)) {
  memory_ += -reinterpret_cast<std::uintptr_t>(memory) % kCacheLine;
}

int task_capacity(const Request& request) {
  const Config& config = request.config;
  const std::int64_t rows = request.batch.queries.max_length * config.num_heads;
  const int cached = std::min(kTaskFloats / (config.head_size + config.value_size), kMostTaskRows);
  return round_up(static_cast<int>(std::clamp<std::int64_t>(rows, 1, cached)), kWidestPanel);
}

Scratch::Scratch(const Request& request, Arena& arena) {
  const std::int64_t capacity = task_capacity(request);
  const std::int64_t key_pitch = pitch_of(request.config.head_size);
  const std::int64_t value_pitch = pitch_of(request.config.value_size);
  const std::int64_t score_pitch = pitch_of(kTileKeys);
  rows = arena.take<Row>(capacity);
  query_starts = arena.take<const std::byte*>(capacity);
  output_starts = arena.take<const std::byte*>(capacity);
  named_keys = arena.take<std::int64_t>(request.batch.indices ? request.batch.indices.shape[2] : 0);
  queries = arena.take<float>(capacity * key_pitch);
  running = arena.take<float>(capacity * value_pitch);
  earlier = arena.take<float>(capacity * value_pitch);
  keys = arena.take<float>(kTileKeys * key_pitch);
  values = arena.take<float>(kValueLines * value_pitch);
  scores = arena.take<float>(kWidestPanel * score_pitch);
  bias = arena.take<float>(kWidestPanel * score_pitch);
  staging = arena.take<float>(kWidestPanel * std::max(key_pitch, value_pitch));
}

}  // namespace regard::cpu
