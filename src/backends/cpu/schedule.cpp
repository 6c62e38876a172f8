#include "backends/cpu/schedule.hpp"

#include <algorithm>
#include <cmath>
#include <memory>

#include "core/scalar.hpp"

namespace regard::cpu {
namespace {

using std::int64_t;

/// A sequence with fewer panels than this splits its keys to make up the number.
constexpr int64_t kPiecesWanted = 64;

/// A shorter part would not repay storing and merging its sums.
constexpr int64_t kLeastPartKeys = 512;

/// The most rows of partial sums that one sequence needs, and that a wave keeps.
constexpr int64_t kSequencePartials = kPiecesWanted * kWidestPanel;
constexpr int64_t kWavePartials = 4 * kSequencePartials;

constexpr int kTasksPerThread = 4;

/// A tiled task takes several heads in turn, up to this many rows times keys. Only its first head
/// then waits for memory.
constexpr double kShortTaskCost = 1 << 20;

/// Multiply-adds below which waking other threads costs more than it saves.
constexpr double kParallelWork = 1 << 19;

int64_t most_parts(int64_t slots, int64_t panels) {
  return std::max<int64_t>(1, std::min(slots / kLeastPartKeys, kPiecesWanted / panels));
}

int64_t partial_rows(const Request& request) {
  const Batch& batch = request.batch;
  const int64_t slots = batch.indices ? batch.indices.shape[2] : batch.keys.max_length;
  const int64_t parts = most_parts(slots, request.config.num_kv_heads);
  if (parts == 1) return 0;
  const int64_t rows = batch.queries.max_length * request.config.num_heads;
  return std::min(batch.size * std::min(rows * parts, kSequencePartials), kWavePartials);
}

/// The slots that some query of the sequence may see, from the start of a tile.
Range slots_of(const Batch& batch, const Sequence& sequence) {
  const int64_t keys = sequence.keys.length;
  if (batch.indices) return {0, std::min(batch.indices.shape[2], keys)};
  if (batch.window.left == Window::kUnbounded || batch.prefix_ranges) return {0, keys};
  const int64_t first = std::max<int64_t>(0, keys - sequence.queries.length - batch.window.left);
  return {first - first % kTileKeys, keys};
}

/// How far past its own position a query sees.
int64_t right_reach(const Request& request) {
  return request.config.causal ? 0 : request.batch.window.right;
}

int64_t keys_per_row(const Request& request, Range slots) {
  const int64_t left = request.batch.window.left;
  const int64_t right = right_reach(request);
  if (left == Window::kUnbounded || right == Window::kUnbounded) return slots.size();
  return std::min(slots.size(), left + right + 1);
}

}  // namespace

Schedule::Schedule(const Request& request, Arena& arena)
    : request_(request),
      partial_rows_(partial_rows(request)),
      divisions_(arena.take<Division>(request.batch.size)),
      prefixes_(arena.take<Range>(request.batch.prefix_ranges.elements() / 2)),
      partials_{arena.take<float>(partial_rows_ * pitch_of(request.config.value_size)),
                pitch_of(request.config.value_size)} {}

/// A range that lies inside another adds nothing, and is left out.
std::span<const Range> Schedule::sort_prefixes(int64_t index) const {
  const TensorView& given = request_.batch.prefix_ranges;
  if (!given) return {};
  const std::span ranges(prefixes_ + index * given.shape[1], given.shape[1]);
  for (int64_t n = 0; n < given.shape[1]; ++n)
    ranges[n] = {index_at(given, index, n, 0), index_at(given, index, n, 1)};
  std::ranges::sort(ranges, {}, &Range::begin);
  std::size_t kept = 0;
  for (const Range range : ranges) {
    if (!range.empty() && (kept == 0 || range.end > ranges[kept - 1].end)) ranges[kept++] = range;
  }
  return ranges.first(kept);
}

Division Schedule::split_keys(int64_t index) const {
  const Batch& batch = request_.batch;
  const int kv_heads = request_.config.num_kv_heads;
  const int group = request_.config.num_heads / kv_heads;
  Sequence sequence{index, batch.queries.span(index), batch.keys.span(index), sort_prefixes(index)};
  sequence.rows = sequence.queries.length * group;
  const int64_t strip_rows = batch.indices ? group : sequence.rows;
  sequence.streamed = strip_rows <= kStreamedRows;

  const Range slots = slots_of(batch, sequence);
  const int64_t strips = sequence.rows / strip_rows;
  const int64_t panels = kv_heads * strips * divide_up<int64_t>(strip_rows, kWidestPanel);
  // The width of `indices` follows the batch, so it may not decide an invariant result.
  const bool whole = batch.indices && request_.config.batch_invariant;
  const int64_t parts = whole ? 1 : most_parts(slots.size(), panels);
  sequence.parts = static_cast<int>(parts);

  // A few rows wait for memory as long as `kStreamedRows` do, and no row is free.
  const int64_t rows = kv_heads * strips * std::max<int64_t>(strip_rows, kStreamedRows);
  const int64_t keys = keys_per_row(request_, slots) + kWidestVector;
  return {.sequence = sequence,
          .strip_rows = strip_rows,
          .first_slot = slots.begin,
          .part_slots = round_up<int64_t>(divide_up(slots.size(), parts), kTileKeys),
          .cost = static_cast<double>(rows) * static_cast<double>(keys)};
}

/// Tasks are as large as `task_cost` and the scratch memory allow: more rows share the packing of a
/// tile, and more heads make a streamed task read longer runs of memory.
void Schedule::deal_rows(Division& division, double task_cost) const {
  const int64_t capacity = task_capacity(request_);
  const int64_t kv_heads = request_.config.num_kv_heads;
  const int64_t rows = division.strip_rows;
  const int64_t walks = division.sequence.rows / rows * division.sequence.parts;
  const int64_t wanted = divide_up<int64_t>(std::llround(division.cost / task_cost), walks);
  if (division.sequence.streamed) {
    const int64_t blocks = std::max(wanted, divide_up(kv_heads, capacity / rows));
    division.block_heads = static_cast<int>(divide_up(kv_heads, blocks));
    division.block_rows = static_cast<int>(rows);
  } else {
    const int64_t blocks = std::max(divide_up(wanted, kv_heads), divide_up(rows, capacity));
    division.block_rows = round_up(static_cast<int>(divide_up(rows, blocks)), kWidestPanel);
    const double head_cost = division.cost / static_cast<double>(walks * blocks * kv_heads);
    const double heads = std::min(task_cost / 2, kShortTaskCost) / head_cost;
    const int64_t head_blocks = divide_up(kv_heads, std::max<int64_t>(1, std::llround(heads)));
    division.block_heads = static_cast<int>(divide_up(kv_heads, head_blocks));
  }
  division.tasks = walks * divide_up<int64_t>(kv_heads, division.block_heads) *
                   divide_up<int64_t>(rows, division.block_rows);
}

int Schedule::divide(int threads) {
  std::size_t count = 0;
  double cost = 0;
  for (int64_t sequence = 0; sequence < request_.batch.size; ++sequence) {
    if (request_.batch.queries.span(sequence).length == 0) continue;
    cost += std::construct_at(divisions_ + count++, split_keys(sequence))->cost;
  }
  waiting_ = {divisions_, count};

  if (cost * (request_.config.head_size + request_.config.value_size) < kParallelWork) threads = 1;
  const double task_cost = threads == 1 ? cost : cost / (threads * kTasksPerThread);
  for (Division& division : waiting_) deal_rows(division, task_cost);
  std::ranges::sort(waiting_, std::ranges::greater(), [](const Division& division) {
    return division.cost / static_cast<double>(division.tasks);
  });
  return threads;
}

Wave Schedule::next_wave() {
  std::size_t count = 0;
  int64_t tasks = 0;
  int64_t kept = 0;
  for (; count < waiting_.size(); ++count) {
    Division& division = waiting_[count];
    Sequence& sequence = division.sequence;
    if (sequence.parts > 1) {
      const int64_t needed = request_.config.num_kv_heads * sequence.rows * sequence.parts;
      if (kept + needed > partial_rows_) break;
      sequence.partials = partials_[kept];
      kept += needed;
    }
    division.first_task = tasks;
    tasks += division.tasks;
  }
  const Wave wave{waiting_.first(count), tasks, kept != 0};
  waiting_ = waiting_.subspan(count);
  return wave;
}

Task Schedule::task(const Wave& wave, int64_t index) const {
  const Division& division =
      *(std::ranges::upper_bound(wave.divisions, index, {}, &Division::first_task) - 1);
  index -= division.first_task;
  const auto next_digit = [&index](int64_t base) {
    const int64_t digit = index % base;
    index /= base;
    return digit;
  };
  // Blocks of rows vary fastest, so that threads share a head's keys in the cache. But where later
  // rows see more keys, all heads' last blocks go first, or the last head's would end alone.
  const bool heads_first = right_reach(request_) != Window::kUnbounded;
  const int kv_heads = request_.config.num_kv_heads;
  const auto next_head = [&] {
    return static_cast<int>(next_digit(divide_up(kv_heads, division.block_heads))) *
           division.block_heads;
  };
  int head = heads_first ? next_head() : 0;
  const auto blocks = divide_up<int64_t>(division.strip_rows, division.block_rows);
  const int64_t row = (blocks - 1 - next_digit(blocks)) * division.block_rows;
  const int64_t strip = next_digit(division.sequence.rows / division.strip_rows);
  if (!heads_first) head = next_head();
  const int64_t first_slot = division.first_slot + index * division.part_slots;
  return {
      .sequence = &division.sequence,
      .first_kv_head = head,
      .kv_heads = std::min(division.block_heads, kv_heads - head),
      .first_row = strip * division.strip_rows + row,
      .rows = static_cast<int>(std::min<int64_t>(division.block_rows, division.strip_rows - row)),
      .part = static_cast<int>(index),
      .slots = {first_slot, first_slot + division.part_slots},
  };
}

}  // namespace regard::cpu
