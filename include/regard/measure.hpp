// Checking and timing the backends on a described batch, with no framework.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "regard/config.hpp"
#include "regard/platform.hpp"
#include "regard/request.hpp"
#include "regard/selection.hpp"

namespace regard {

/// `count` sequences of the same lengths.
struct SequenceGroup {
  std::int64_t count = 1;
  std::int64_t query_length = 0;
  std::int64_t key_length = query_length;
};

/// A `mask` of a kind that models have. docs/cli.md describes each.
enum class MaskKind : std::uint8_t { bias, key_gap, segments, tree, blocks };

MaskKind parse_mask_kind(std::string_view name);

/// Sequence i begins with the blocks of sequence i % `groups`, as far as `tokens` fill them.
struct SharedPrefix {
  std::int64_t groups = 1;
  std::int64_t tokens = 0;
};

/// A batch of unit-normal values. It is ragged, or dense if it has a mask and is not paged.
struct Workload {
  std::vector<SequenceGroup> sequences{};
  AttnType attn_type = AttnType::encoder;
  bool causal = attn_type == AttnType::decoder;
  DType dtype = DType::bfloat16;
  DType kv_cache_dtype = dtype;
  int num_heads = 1;
  int num_kv_heads = num_heads;
  int head_size = 0;
  int value_size = head_size;
  Window window{};
  std::optional<double> softcap{};
  std::optional<std::int64_t> top_k{};  // `indices` picks this many, evenly, of the visible keys.
  std::optional<int> block_size = std::nullopt;  // Keys are paged, in shuffled blocks.
  bool fused_qkv = false;                        // q, k and v are views of one projection.
  bool use_mla = false;                          // v is the leading channels of paged k.
  bool has_sink = false;
  bool has_alibi = false;
  bool vision = false;
  bool batch_invariant = false;
  std::optional<MaskKind> mask{};
  std::optional<SharedPrefix> shared_prefix{};
  /// An engine's bounds: the block table has the blocks that this many tokens fill, or the longest
  /// sequence's if they are more, and `max_seqlen_k` is all that the table addresses.
  std::optional<std::int64_t> context{};
};

/// Throws `InvalidArgument` or `InvalidType` if the fields do not describe a call.
void check_workload(const Workload& workload);

/// One backend's result.
struct Measurement {
  std::string backend{};
  std::string description{};  // `Plan::describe`
  double seconds = 0;         // That a run of a plan made ahead adds: `Platform::sampler`.
  double operations = 0;      // In that run: less than the workload's if only a part was run.
  double error = 0;           // |out - reference| / |reference| over the checked rows.
  int checked_rows = 0;       // A row is one head of one query.
  bool passed = false;
};

struct Comparison {
  Selection selection{};
  double operations = 0;  // The multiplications and additions of both products, on visible keys.
  double tolerance = 0;   // The error that the dtype allows.
  std::vector<Measurement> measurements{};  // The chosen backend, then each other one that fits.
};

struct MeasureOptions {
  /// A backend that would need much longer for one run gets the workload's leading part.
  double max_seconds = 2;
  SelectOptions select{};
  std::function<void(const std::string&)> on_backend{};  // Hears which one is timed next.
};

/// Throws `Unsupported` if no backend fits.
Comparison measure(const Workload& workload, const Platform& platform,
                   const MeasureOptions& options = {});

}  // namespace regard
