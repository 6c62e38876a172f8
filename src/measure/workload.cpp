#include "measure/workload.hpp"

#include <algorithm>
#include <cmath>

#include "core/text.hpp"
#include "measure/masks.hpp"

namespace regard::measuring {
namespace {

double query_operations(const Workload& workload, const SequenceGroup& group, std::int64_t index) {
  const SeenKeys seen = seen_keys(workload, group, index);
  const std::int64_t scores =
      workload.mask ? count_unmasked(*workload.mask, group, workload.num_heads, index, seen.range)
                    : seen.count * workload.num_heads;
  return 2 * static_cast<double>(scores) * (workload.head_size + workload.value_size);
}

double sequence_operations(const Workload& workload, const SequenceGroup& group) {
  double sum = 0;
  for (std::int64_t index = 0; index < group.query_length; ++index) {
    sum += query_operations(workload, group, index);
  }
  return sum;
}

void check_mask(const Workload& workload, MaskKind kind) {
  if (workload.sequences.size() > 1) {
    fail("mask is set, which needs sequences of equal lengths, given as one group");
  }
  if (workload.top_k) fail("mask and top_k are both set; give one");
  const auto& [count, queries, keys] = workload.sequences.front();
  if (queries > keys && (kind == MaskKind::segments || kind == MaskKind::tree)) {
    fail("mask is ", name_of(kind), ", whose queries are its last keys, but a sequence has ",
         queries, " queries and ", keys, " keys");
  }
}

void check_prefix(const Workload& workload, SharedPrefix prefix, std::int64_t batch) {
  if (!workload.block_size) fail("shared_prefix is set, which needs a block_size");
  if (prefix.groups < 1 || prefix.groups >= batch) {
    fail("shared_prefix has ", prefix.groups,
         " groups; it must have at least 1, and fewer than the ", batch, " sequences");
  }
  const std::int64_t shortest =
      std::ranges::min(workload.sequences, {}, &SequenceGroup::key_length).key_length;
  if (prefix.tokens < *workload.block_size || prefix.tokens > shortest) {
    fail("shared_prefix has ", prefix.tokens, " tokens; it must fill a block, of ",
         *workload.block_size, ", and fit in the shortest sequence, of ", shortest);
  }
}

}  // namespace

void check(const Workload& workload) {
  validate({.head_size = workload.head_size,
            .value_size = workload.value_size,
            .num_heads = workload.num_heads,
            .num_kv_heads = workload.num_kv_heads,
            .dtype = workload.dtype,
            .kv_cache_dtype = workload.kv_cache_dtype,
            .block_size = workload.block_size});
  if (workload.sequences.empty()) fail("sequences is empty");
  double tokens = 0;
  for (const auto& [count, queries, keys] : workload.sequences) {
    if (count < 1 || queries < 1 || keys < 1) {
      fail("sequences holds [", count, ", ", queries, ", ", keys, "]; each must be at least 1");
    }
    if (workload.fused_qkv && queries != keys) {
      fail("fused_qkv is set, but a sequence has ", queries, " queries and ", keys, " keys");
    }
    tokens += static_cast<double>(count) * static_cast<double>(std::max(queries, keys));
  }
  if (tokens > kMaxTokens) {
    fail("sequences holds ", tokens, " tokens; the limit is ", kMaxTokens);
  }
  std::int64_t batch = 0;
  for (const SequenceGroup& group : workload.sequences) batch += group.count;
  if (batch > kMaxSequences) fail("the batch is ", batch, "; the limit is ", kMaxSequences);
  if (workload.fused_qkv && workload.block_size) fail("fused_qkv is set, but the keys are paged");
  if (workload.fused_qkv && workload.kv_cache_dtype != workload.dtype) {
    fail("fused_qkv is set, but kv_cache_dtype is ", workload.kv_cache_dtype);
  }
  if (workload.top_k && (*workload.top_k < 1 || *workload.top_k > kMaxListLength)) {
    fail("top_k is ", *workload.top_k, "; it must be at least 1 and at most ", kMaxListLength);
  }
  if (workload.use_mla && (!workload.block_size || workload.value_size >= workload.head_size)) {
    fail("use_mla is set, which needs a block_size and a value_size under head_size");
  }
  if (workload.mask) check_mask(workload, *workload.mask);
  if (workload.shared_prefix) check_prefix(workload, *workload.shared_prefix, batch);
  if (workload.context && !workload.block_size) fail("context is set, which needs a block_size");
  if (workload.context && (*workload.context < 0 || *workload.context > kMaxTokens)) {
    fail("context is ", *workload.context, "; it must be from 0 to ", kMaxTokens);
  }
}

void check(const Platform& platform, const MeasureOptions& options) {
  if (!(options.max_seconds > 0)) {
    fail("max_seconds is ", options.max_seconds, "; it must be positive");
  }
  if (platform.info().described) {
    fail("platform is ", platform.name(), ", which is only a description; nothing can run on it");
  }
}

SeenKeys seen_keys(const Workload& workload, const SequenceGroup& group, std::int64_t index) {
  const std::int64_t position = group.key_length - group.query_length + index;
  const auto reach = [&](std::int64_t side) {
    const std::int64_t all = group.key_length + group.query_length;
    return side == Window::kUnbounded ? all : std::min(side, all);
  };
  const std::int64_t first = std::max<std::int64_t>(position - reach(workload.window.left), 0);
  const std::int64_t last = std::min(
      position + (workload.causal ? 0 : reach(workload.window.right)), group.key_length - 1);
  const std::int64_t length = std::max<std::int64_t>(last - first + 1, 0);
  return {position, {first, length}, std::min(length, workload.top_k.value_or(length))};
}

double operations(const Workload& workload) {
  double sum = 0;
  for (const SequenceGroup& group : workload.sequences) {
    sum += static_cast<double>(group.count) * sequence_operations(workload, group);
  }
  return sum;
}

Workload leading_part(const Workload& workload, double budget) {
  if (budget >= operations(workload)) return workload;
  Workload part = workload;
  part.sequences.clear();
  for (const SequenceGroup& group : workload.sequences) {
    const double each = sequence_operations(workload, group);
    const double whole = std::min(static_cast<double>(group.count), std::floor(budget / each));
    if (whole >= 1) {
      part.sequences.push_back(
          {static_cast<std::int64_t>(whole), group.query_length, group.key_length});
      budget -= whole * each;
    }
    if (whole == static_cast<double>(group.count)) continue;
    if (workload.mask && whole >= 1) break;

    std::int64_t queries = 0;
    while (budget > 0 && queries < group.query_length) {
      budget -= query_operations(workload, group, group.query_length - ++queries);
    }
    if (queries != 0) {
      part.sequences.push_back({1, queries, group.key_length});
      part.fused_qkv = workload.fused_qkv && queries == group.query_length;
    }
    break;
  }
  return part;
}

}  // namespace regard::measuring
