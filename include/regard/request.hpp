// A call's arguments as the caller gives them, and the checked form that backends receive.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "regard/config.hpp"
#include "regard/tensor.hpp"

namespace regard {

/// The arrays that change from layer to layer.
///
/// A caller gives `[batch, tokens, heads, size]` (dense) or `[tokens, heads, size]` (ragged), and
/// paged keys and values as `[blocks, block_size, kv_heads, size]`. A backend always receives four
/// axes (three for `lse`): a ragged array gains a leading axis of stride 0, so that
/// `at(sequence, span.start + i, head)` finds a row in either layout.
struct Tensors {
  TensorView q{};
  TensorView k{};
  TensorView v{};
  TensorView out{};  // q's shape with v's last axis. May be left out when planning.
  TensorView lse{};  // float32, out's shape without its last axis. Given only with `return_lse`.
};

/// A query at position p sees keys p - left to p + right, both included.
struct Window {
  static constexpr std::int64_t kUnbounded = -1;

  std::int64_t left = kUnbounded;
  std::int64_t right = kUnbounded;

  bool operator==(const Window&) const = default;
};

/// The queries and the keys that one entry of `block_mask` stands for. Zeros mean left out.
struct BlockMaskSize {
  std::int64_t rows = 0;
  std::int64_t keys = 0;

  bool operator==(const BlockMaskSize&) const = default;
};

/// real = stored × scale: one number, or an array of one or `kv_heads` floats.
struct KvScale {
  double value = 1;
  TensorView per_head{};

  bool is_identity() const { return value == 1 && !per_head; }
};

/// docs/api.md gives each option's meaning. Arrays lie on q's device and must outlive a plan,
/// which reads them afresh at every run.
struct Options {
  TensorView cu_seqlens_q{};
  TensorView cu_seqlens_k{};
  TensorView seq_lens{};      // Keys of each sequence, dense or paged.
  TensorView seq_lens_q{};    // Dense queries of each sequence; the other rows are padding.
  TensorView seq_starts{};    // Dense keys skipped on the left of each sequence.
  TensorView seq_starts_q{};  // Dense queries skipped on the left of each sequence.
  TensorView block_table{};
  std::optional<AttnType> attn_type{};
  std::optional<bool> causal{};
  std::optional<double> scale{};
  Window window{};
  std::optional<double> softcap{};
  TensorView alibi_slopes{};
  TensorView sinks{};
  TensorView mask{};
  TensorView prefix_ranges{};
  TensorView indices{};
  KvScale k_scale{};
  KvScale v_scale{};
  std::optional<std::int64_t> max_seqlen_q{};
  std::optional<std::int64_t> max_seqlen_k{};
  std::string backend{};
  bool vision = false;
  bool return_lse = false;
  bool batch_invariant = false;
  bool validate = false;
  TensorView block_mask{};
  BlockMaskSize block_mask_size{};
};

enum class Layout : std::uint8_t { dense, ragged, paged };

/// One sequence's run along the token axis. Positions count from `start`.
struct Span {
  std::int64_t start = 0;
  std::int64_t length = 0;
};

/// Where the sequences of one side, queries or keys, lie. Index arrays are int32 or int64.
struct Sequences {
  Layout layout = Layout::dense;
  std::int64_t tokens = 0;      // The token axis; if paged, the most that a table row addresses.
  std::int64_t max_length = 0;  // The caller's bound, else `tokens`. Unchecked on a device.
  TensorView offsets{};         // [batch + 1], ragged; absent for one sequence.
  TensorView starts{};          // [batch], dense, optional.
  TensorView lengths{};         // [batch]; optional if dense.

  /// Reads the index arrays, which must be on the host.
  Span span(std::int64_t sequence) const;
};

/// The options, checked, with their defaults filled in.
struct Batch {
  std::int64_t size = 0;
  Sequences queries{};
  Sequences keys{};
  TensorView block_table{};  // [batch, blocks]
  double scale = 1;
  Window window{};            // As given: `Config::causal` is not folded in. Sides are under 2^62.
  double softcap = 0;         // 0: none.
  TensorView alibi_slopes{};  // [heads], any float dtype; [batch, heads] with `has_sequence_alibi`.
  TensorView sinks{};         // [heads], any float dtype.
  TensorView mask{};          // [batch, heads, queries, keys]; a broadcast axis has stride 0.
  TensorView prefix_ranges{};  // [batch, n, 2]
  TensorView indices{};        // [batch, tokens, top_k], its rows found as q's are.
  KvScale k_scale{};           // `per_head`, if present, is [kv_heads].
  KvScale v_scale{};
  TensorView block_mask{};  // Boolean, and laid out as `mask` is, in blocks.
  BlockMaskSize block_mask_size{};
};

struct Request {
  Config config{};
  Batch batch{};
  Tensors tensors{};  // Those that were planned with; later runs have these shapes and dtypes.
  bool validate = false;
};

/// Checks shapes, dtypes, devices and options, without reading any array.
Request make_request(const Tensors& tensors, const Options& options);

}  // namespace regard
