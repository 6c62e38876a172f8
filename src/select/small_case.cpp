#include "select/small_case.hpp"

#include <algorithm>
#include <cstring>

#include "core/integers.hpp"
#include "core/scalar.hpp"

namespace regard::selecting {
namespace {

constexpr std::int64_t kLeft = 40;
constexpr std::int64_t kRight = 7;
constexpr std::int64_t kSpare = 3;

Kind::Side kind_of(const Sequences& side) {
  return {side.layout, static_cast<bool>(side.offsets), static_cast<bool>(side.starts),
          static_cast<bool>(side.lengths)};
}

}  // namespace

Kind Kind::of(const Request& request) {
  const Batch& batch = request.batch;
  const Side queries = kind_of(batch.queries);
  const Side keys = kind_of(batch.keys);
  return {request.config,
          queries,
          keys,
          batch.queries.max_length == 1,
          !queries.indexed() && !keys.indexed() && batch.queries.tokens == batch.keys.tokens,
          {batch.window.left == Window::kUnbounded ? Window::kUnbounded : kLeft,
           std::min(batch.window.right, kRight)},
          batch.mask.dtype};
}

SmallCase::SmallCase(const Kind& kind)
    : batch_(kind.queries.layout == Layout::ragged && !kind.queries.offsets ? 1 : kSequences) {
  const Config& config = kind.config;
  const Lengths query_lengths = kind.one_query ? Lengths{1, 1, 0, 1} : Lengths{70, 33, 9, 5};
  const auto [queries, most_queries] = place(kind.queries, query_lengths);
  const auto [keys, most_keys] =
      place(kind.keys, kind.same_tokens ? query_lengths : Lengths{150, 20, 300, 0});
  options = {.cu_seqlens_q = queries.offsets,
             .cu_seqlens_k = keys.offsets,
             .seq_lens = keys.lengths,
             .seq_lens_q = queries.lengths,
             .seq_starts = keys.starts,
             .seq_starts_q = queries.starts,
             .attn_type = config.attn_type,
             .causal = config.causal,
             .window = kind.window,
             .softcap = config.has_softcap ? std::optional(2.0) : std::nullopt,
             .max_seqlen_q = most_queries,
             .max_seqlen_k = most_keys,
             .return_lse = config.return_lse};

  tensors.q = unpaged(queries, config.dtype, config.num_heads, config.head_size);
  if (keys.layout == Layout::paged) {
    tensors.k = paged(queries, keys, config, config.head_size);
    tensors.v = paged(queries, keys, config, config.value_size);
  } else {
    tensors.k = unpaged(keys, config.kv_cache_dtype, config.num_kv_heads, config.head_size);
    tensors.v = unpaged(keys, config.kv_cache_dtype, config.num_kv_heads, config.value_size);
  }
  const std::int64_t heads = config.num_heads;
  const bool dense = queries.layout == Layout::dense;
  tensors.out = dense ? of_nan(config.dtype, {batch_, queries.tokens, heads, config.value_size})
                      : of_nan(config.dtype, {queries.tokens, heads, config.value_size});
  if (config.return_lse) {
    tensors.lse = dense ? of_nan(DType::float32, {batch_, queries.tokens, heads})
                        : of_nan(DType::float32, {queries.tokens, heads});
  }

  if (config.has_alibi) {
    options.alibi_slopes = of_nan(DType::float32, {heads});
    for (std::int64_t head = 0; head < heads; ++head)
      store_as(options.alibi_slopes.at(head), 0.1F / static_cast<float>(head + 1));
  }
  if (config.has_mask) {
    options.mask = of_nan(kind.mask, {queries.tokens, keys.tokens});
    fill(options.mask.at(0), kind.mask, options.mask.elements());
  }
}

TensorView SmallCase::of_nan(DType dtype, std::initializer_list<std::int64_t> shape) {
  constexpr std::byte kNan{0xff};  // In every float dtype, and -1 as an index.
  const TensorView view = TensorView::contiguous(nullptr, dtype, shape);
  return view.contiguous_at(memory_.emplace_back(view.elements() * size_of(dtype), kNan).data());
}

TensorView SmallCase::indices(const std::vector<std::int64_t>& values) {
  const TensorView view = of_nan(DType::int64, {std::ssize(values)});
  std::memcpy(view.data, values.data(), values.size() * sizeof(std::int64_t));
  return view;
}

SmallCase::Placed SmallCase::place(const Kind::Side& side, const Lengths& lengths) {
  if (!side.indexed()) return {{.layout = side.layout, .tokens = lengths[0]}, lengths[0]};
  const std::vector<std::int64_t> used(lengths.begin(), lengths.begin() + batch_);
  const std::int64_t longest = std::ranges::max(used);
  const std::int64_t spare = std::min(longest, kSpare);
  Sequences placed{.layout = side.layout, .tokens = longest + spare};
  std::vector<std::int64_t> offsets{0};
  std::vector<std::int64_t> starts;
  for (const std::int64_t length : used) {
    offsets.push_back(offsets.back() + length);
    starts.push_back(side.lengths ? 1 : placed.tokens - length);
  }
  if (side.offsets) {
    placed.offsets = indices(offsets);
    placed.tokens = offsets.back() + spare;
  }
  if (side.starts) placed.starts = indices(starts);
  if (side.lengths) placed.lengths = indices(used);
  return {placed, longest};
}

TensorView SmallCase::unpaged(const Sequences& side, DType dtype, int heads, int size) {
  const bool dense = side.layout == Layout::dense;
  const TensorView array = dense ? of_nan(dtype, {batch_, side.tokens, heads, size})
                                 : of_nan(dtype, {side.tokens, heads, size});
  for (std::int64_t sequence = 0; sequence < batch_; ++sequence) {
    const auto [start, length] = side.span(sequence);
    fill(dense ? array.at(sequence, start) : array.at(start), dtype, length * heads * size);
  }
  return array;
}

/// Each sequence has a row's worth of blocks, in falling order. It sets `options.block_table`.
TensorView SmallCase::paged(const Sequences& queries, const Sequences& keys, const Config& config,
                            int size) {
  const std::int64_t block_size = config.block_size.value_or(1);
  const std::int64_t width = divide_up(keys.tokens, block_size);
  const std::int64_t left = options.window.left;
  const TensorView cache =
      of_nan(config.kv_cache_dtype, {batch_ * width, block_size, config.num_kv_heads, size});
  options.block_table = of_nan(DType::int32, {batch_, width});
  for (std::int64_t sequence = 0; sequence < batch_; ++sequence) {
    const std::int64_t length = keys.span(sequence).length;
    const std::int64_t unseen =
        left == Window::kUnbounded ? 0 : length - queries.span(sequence).length - left;
    for (std::int64_t column = 0; column < width; ++column) {
      const std::int64_t block = (sequence + 1) * width - 1 - column;
      store_as(options.block_table.at(sequence, column), static_cast<std::int32_t>(block));
      if ((column + 1) * block_size <= unseen) continue;
      const std::int64_t slots =
          std::clamp<std::int64_t>(length - column * block_size, 0, block_size);
      fill(cache.at(block), cache.dtype, slots * config.num_kv_heads * size);
    }
  }
  return cache;
}

void SmallCase::fill(std::byte* first, DType dtype, std::int64_t count) {
  std::normal_distribution<double> normal;
  for (std::int64_t index = 0; index < count; ++index) {
    if (dtype == DType::boolean) {
      store_as(first + index, normal(random_) < 1);
    } else {
      store_real(first + index * size_of(dtype), dtype, normal(random_));
    }
  }
}

}  // namespace regard::selecting
