#include "measure/accuracy.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>
#include <span>

#include "core/scalar.hpp"
#include "measure/masks.hpp"
#include "measure/workload.hpp"
#include "regard/attention.hpp"

namespace regard::measuring {
namespace {

/// The reference reads about this many key and value elements in all, within the bounds on rows.
constexpr std::int64_t kElementBudget = 30'000'000;
constexpr std::int64_t kFewestRows = 16;
constexpr std::int64_t kMostRows = 256;

/// Adds the channels of the row at `address`, which is contiguous.
void append_row(std::vector<double>& values, const TensorView& array, const std::byte* address) {
  for (std::int64_t channel = 0; channel < array.shape[array.rank - 1]; ++channel) {
    values.push_back(load_real(address + channel * size_of(array.dtype), array.dtype));
  }
}

/// What a mask adds to a score. It broadcasts along its axes of one entry.
double mask_entry(const TensorView& mask, std::int64_t sequence, std::int64_t head,
                  std::int64_t query, std::int64_t key) {
  const std::byte* entry =
      mask.at(sequence % mask.shape[0], head % mask.shape[1], query % mask.shape[2], key);
  if (mask.dtype != DType::boolean) return load_real(entry, mask.dtype);
  return *entry == std::byte{0} ? -std::numeric_limits<double>::infinity() : 0;
}

/// One query against a float64 copy of the keys that it sees.
std::vector<double> reference_row(const InputLayout& layout, const Arguments& host,
                                  std::int64_t token, std::int64_t head) {
  const Workload& workload = layout.workload();
  const auto& tensors = host.tensors;
  const auto& options = host.options;
  const std::span starts(static_cast<const std::int32_t*>(options.cu_seqlens_q.data),
                         layout.sequences().size());
  const std::int64_t sequence = std::ranges::upper_bound(starts, token) - starts.begin() - 1;
  const std::int64_t query = token - starts[sequence];
  const SeenKeys seen = seen_keys(workload, layout.sequences()[sequence], query);

  const std::int64_t kv_head = head / (workload.num_heads / workload.num_kv_heads);
  const auto row_of = [&](const TensorView& cache, std::int64_t key) {
    if (options.block_table) {
      const std::int64_t block = index_at(options.block_table, sequence, key / cache.shape[1]);
      return cache.at(block, key % cache.shape[1], kv_head);
    }
    return cache.at(index_at(options.cu_seqlens_k, sequence) + key, kv_head);
  };
  std::vector<double> q;
  std::vector<double> k;
  std::vector<double> v;
  std::vector<double> bias;
  k.reserve(seen.count * workload.head_size);
  v.reserve(seen.count * workload.value_size);
  append_row(q, tensors.q, tensors.q.at(token, head));
  const double slope = options.alibi_slopes ? real_at(options.alibi_slopes, head) : 0;
  for (std::int64_t pick = 0; pick < seen.count; ++pick) {
    append_row(k, tensors.k, row_of(tensors.k, seen[pick]));
    append_row(v, tensors.v, row_of(tensors.v, seen[pick]));
    bias.push_back(-slope * static_cast<double>(std::abs(seen.position - seen[pick])));
    if (options.mask) bias.back() += mask_entry(options.mask, sequence, head, query, seen[pick]);
    if (options.block_mask) {
      bias.back() += mask_entry(options.block_mask, sequence, head, query / kSquareSide,
                                seen[pick] / kSquareSide);
    }
  }

  std::vector<double> out(workload.value_size);
  const auto one_head = [](const std::vector<double>& values, std::int64_t size) {
    return TensorView::contiguous(values.data(), DType::float64,
                                  {std::ssize(values) / size, 1, size});
  };
  attention({.q = one_head(q, workload.head_size),
             .k = one_head(k, workload.head_size),
             .v = one_head(v, workload.value_size),
             .out = one_head(out, workload.value_size)},
            {.softcap = workload.softcap,
             .sinks = options.sinks
                          ? TensorView::contiguous(options.sinks.at(head), options.sinks.dtype, {1})
                          : TensorView{},
             .mask = TensorView::contiguous(bias.data(), DType::float64, {seen.count}),
             .backend = "reference"});
  return out;
}

}  // namespace

Accuracy sample_accuracy(const InputLayout& layout, const Arguments& host) {
  const Workload& workload = layout.workload();
  const TensorView& out = host.tensors.out;
  const std::int64_t all_rows = out.shape[0] * workload.num_heads;
  const std::int64_t row_elements =
      std::ranges::max(workload.sequences, {}, &SequenceGroup::key_length).key_length *
      (workload.head_size + workload.value_size);
  const std::int64_t rows =
      std::min(std::clamp(kElementBudget / row_elements, kFewestRows, kMostRows), all_rows);

  std::mt19937_64 random(rows);
  double squared_error = 0;
  double squared_norm = 0;
  for (std::int64_t sample = 0; sample < rows; ++sample) {
    // One row from each of `rows` equal stretches of the result.
    const std::int64_t first = all_rows * sample / rows;
    const std::int64_t last = all_rows * (sample + 1) / rows - 1;
    std::int64_t row = std::uniform_int_distribution(first, last)(random);
    if (sample == 0) row = first;
    if (sample == rows - 1) row = last;
    const std::int64_t token = row / workload.num_heads;
    const std::int64_t head = row % workload.num_heads;
    const std::vector<double> expected = reference_row(layout, host, token, head);
    for (std::int64_t channel = 0; channel < workload.value_size; ++channel) {
      squared_error += std::pow(real_at(out, token, head, channel) - expected[channel], 2);
      squared_norm += std::pow(expected[channel], 2);
    }
  }
  return {squared_error == 0 ? 0 : std::sqrt(squared_error / squared_norm), static_cast<int>(rows)};
}

}  // namespace regard::measuring
