#include "measure/inputs.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <new>
#include <numeric>
#include <random>

#include "core/integers.hpp"
#include "core/scalar.hpp"
#include "measure/masks.hpp"
#include "measure/workload.hpp"

namespace regard::measuring {
namespace {

constexpr std::size_t kAlignment = 256;
constexpr std::uint64_t kSeed = 2;

void* shifted(void* address, std::uintptr_t bytes) {
  return reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(address) + bytes);
}

/// Drawing a gigabyte of normals takes many seconds, so short runs are copied from random places
/// in a pool. Runs have a prime length, and so do not line up with rows. Each element gets a random
/// sign, or some queries would equal a key, and those few peaked rows would set the error.
void fill_normal(std::byte* begin, std::byte* end, DType dtype) {
  constexpr std::size_t kPool = std::size_t{1} << 18U;
  constexpr std::size_t kRun = 61;  // One random number holds its signs.
  constexpr int kSignBit = 7;       // Of an element's last byte.
  const std::size_t size = size_of(dtype);
  std::mt19937_64 random(kSeed);
  std::normal_distribution<double> normal;
  std::vector<std::byte> pool((kPool + kRun) * size);
  for (std::size_t at = 0; at < pool.size(); at += size)
    store_real(&pool[at], dtype, normal(random));
  while (begin != end) {
    const std::size_t bytes = std::min<std::size_t>(kRun * size, end - begin);
    std::copy_n(&pool[random() % kPool * size], bytes, begin);
    std::uint64_t signs = random();
    for (std::size_t last = size - 1; last < bytes; last += size, signs >>= 1U) {
      begin[last] ^= static_cast<std::byte>((signs & 1U) << kSignBit);
    }
    begin += bytes;
  }
}

void store_index(std::byte* address, std::int64_t index) {
  store_as(address, static_cast<std::int32_t>(index));
}

}  // namespace

InputLayout::InputLayout(const Workload& workload) : workload_(workload) {
  std::int64_t queries = 0;
  std::int64_t keys = 0;
  std::int64_t blocks = 0;
  std::int64_t most_queries = 0;
  std::int64_t most_keys = 0;
  const std::int64_t block_size = workload.block_size.value_or(1);
  for (const auto& [count, query_length, key_length] : workload.sequences) {
    sequences_.insert(sequences_.end(), count, {1, query_length, key_length});
    queries += count * query_length;
    keys += count * key_length;
    blocks += count * divide_up<std::int64_t>(key_length, block_size);
    most_queries = std::max(most_queries, query_length);
    most_keys = std::max(most_keys, key_length);
  }

  const std::int64_t batch = std::ssize(sequences_);
  for (std::int64_t index = 0; index < batch; ++index) blocks -= shared_blocks(index);

  auto& [tensors, options] = offsets_;
  options = {.cu_seqlens_q = reserve(DType::int32, {batch + 1}),
             .attn_type = workload.attn_type,
             .causal = workload.causal,
             .window = workload.window,
             .softcap = workload.softcap,
             .max_seqlen_q = most_queries,
             .max_seqlen_k = most_keys,
             .vision = workload.vision,
             .batch_invariant = workload.batch_invariant};
  if (workload.block_size) {
    options.seq_lens = reserve(DType::int32, {batch});
    const std::int64_t width =
        std::max(divide_up(most_keys, block_size), workload.context.value_or(0) / block_size);
    options.block_table = reserve(DType::int32, {batch, width});
    if (workload.context) options.max_seqlen_k = width * block_size;
  } else {
    options.cu_seqlens_k = reserve(DType::int32, {batch + 1});
  }
  if (workload.has_alibi) options.alibi_slopes = reserve(DType::float32, {workload.num_heads});
  if (workload.has_sink) options.sinks = reserve(DType::float32, {workload.num_heads});
  if (workload.top_k) options.indices = reserve(DType::int32, {queries, *workload.top_k});
  if (workload.mask) {
    const auto [sequences, heads, rows, columns] = mask_shape(workload);
    const bool in_blocks = workload.mask == MaskKind::blocks;
    (in_blocks ? options.block_mask : options.mask) =
        reserve(workload.mask == MaskKind::bias ? workload.dtype : DType::boolean,
                {sequences, heads, rows, columns});
    if (in_blocks) options.block_mask_size = {kSquareSide, kSquareSide};
  }

  const auto reserve_cache = [&](int size) {
    return workload.block_size
               ? reserve(workload.kv_cache_dtype, {blocks, block_size, workload.num_kv_heads, size})
               : reserve(workload.kv_cache_dtype, {keys, workload.num_kv_heads, size});
  };
  if (workload.fused_qkv) {
    reserve_fused(queries);
  } else {
    tensors.q = reserve(workload.dtype, {queries, workload.num_heads, workload.head_size});
    tensors.k = reserve_cache(workload.head_size);
    tensors.v = workload.use_mla ? tensors.k : reserve_cache(workload.value_size);
    tensors.v.shape[tensors.v.rank - 1] = workload.value_size;
  }
  tensors.out = reserve(workload.dtype, {queries, workload.num_heads, workload.value_size});
}

TensorView InputLayout::reserve(DType dtype, std::initializer_list<std::int64_t> shape) {
  constexpr double kMostBytes = 0x1p56;  // Beyond any address space, and far from overflow.
  if (std::accumulate(shape.begin(), shape.end(), 1.0 * size_of(dtype), std::multiplies<double>()) >
      kMostBytes) {
    throw std::bad_alloc();
  }
  const TensorView view = TensorView::contiguous(shifted(nullptr, bytes_), dtype, shape);
  bytes_ += (view.elements() * size_of(dtype) + kAlignment - 1) / kAlignment * kAlignment;
  return view;
}

void InputLayout::reserve_fused(std::int64_t tokens) {
  const std::int64_t heads = workload_.num_heads;
  const std::int64_t kv_heads = workload_.num_kv_heads;
  const std::int64_t size = workload_.head_size;
  const std::int64_t width = (heads + kv_heads) * size + kv_heads * workload_.value_size;
  void* next = reserve(workload_.dtype, {tokens, width}).data;
  const auto columns = [&](std::int64_t count, std::int64_t channels) {
    TensorView view = TensorView::contiguous(next, workload_.dtype, {tokens, count, channels});
    view.strides[0] = width;
    next = shifted(next, count * channels * size_of(workload_.dtype));
    return view;
  };
  offsets_.tensors.q = columns(heads, size);
  offsets_.tensors.k = columns(kv_heads, size);
  offsets_.tensors.v = columns(kv_heads, workload_.value_size);
}

Arguments InputLayout::at(void* base, Device device) const {
  Arguments arguments = offsets_;
  auto& [tensors, options] = arguments;
  for (TensorView* view :
       {&tensors.q, &tensors.k, &tensors.v, &tensors.out, &options.cu_seqlens_q,
        &options.cu_seqlens_k, &options.seq_lens, &options.block_table, &options.alibi_slopes,
        &options.sinks, &options.indices, &options.mask, &options.block_mask}) {
    if (!*view) continue;
    view->data = shifted(view->data, reinterpret_cast<std::uintptr_t>(base));
    view->device = device;
  }
  return arguments;
}

Arguments InputLayout::call_at(void* base, Device device) const {
  Arguments arguments = at(base, device);
  if (!workload_.mask || workload_.block_size) return arguments;
  auto& [tensors, options] = arguments;
  const std::int64_t batch = std::ssize(sequences_);
  for (TensorView* view : {&tensors.q, &tensors.k, &tensors.v, &tensors.out}) {
    const std::int64_t tokens = view->shape[0] / batch;
    view->rank = 4;
    view->shape = {batch, tokens, view->shape[1], view->shape[2]};
    view->strides = {tokens * view->strides[0], view->strides[0], view->strides[1], 1};
  }
  options.cu_seqlens_q = options.cu_seqlens_k = {};
  return arguments;
}

void InputLayout::fill(void* host_base) const {
  constexpr int kNanByte = 0xff;  // In every float dtype.
  const auto [tensors, options] = at(host_base, {});
  std::memset(host_base, 0, tensors.q.at(0) - static_cast<std::byte*>(host_base));
  fill_lengths(options);
  if (options.block_table) fill_block_table(options.block_table);
  if (workload_.mask == MaskKind::bias) {
    fill_normal(options.mask.at(0), options.mask.at(1), options.mask.dtype);
  } else if (options.block_mask) {
    mark_squares(options.block_mask, sequences_.front().key_length);
  } else if (workload_.mask) {
    mark_visible(options.mask, *workload_.mask, sequences_.front());
  }
  if (options.indices) fill_sparse_indices(options.indices);
  for (int head = 0; head < workload_.num_heads; ++head) {
    const double share = (head + 1.0) / workload_.num_heads;
    if (options.sinks) store_real(options.sinks.at(head), DType::float32, 8 * share);
    if (options.alibi_slopes) {
      store_real(options.alibi_slopes.at(head), DType::float32, std::exp2(-8 * share));
    }
  }
  std::byte* cache =
      workload_.kv_cache_dtype == workload_.dtype ? tensors.out.at(0) : tensors.k.at(0);
  fill_normal(tensors.q.at(0), cache, workload_.dtype);
  if (cache != tensors.out.at(0)) fill_normal(cache, tensors.out.at(0), workload_.kv_cache_dtype);
  std::memset(tensors.out.data, kNanByte, tensors.out.elements() * size_of(workload_.dtype));
}

/// The leading blocks that it takes from an earlier sequence.
std::int64_t InputLayout::shared_blocks(std::int64_t sequence) const {
  const auto [groups, tokens] = workload_.shared_prefix.value_or(SharedPrefix{});
  return sequence < groups ? 0 : tokens / workload_.block_size.value_or(1);
}

void InputLayout::fill_lengths(const Options& options) const {
  std::int64_t queries = 0;
  std::int64_t keys = 0;
  for (std::int64_t index = 0; index < std::ssize(sequences_); ++index) {
    const SequenceGroup& sequence = sequences_[index];
    queries += sequence.query_length;
    keys += sequence.key_length;
    store_index(options.cu_seqlens_q.at(index + 1), queries);
    if (options.cu_seqlens_k) store_index(options.cu_seqlens_k.at(index + 1), keys);
    if (options.seq_lens) store_index(options.seq_lens.at(index), sequence.key_length);
  }
}

void InputLayout::fill_block_table(const TensorView& table) const {
  const TensorView& cache = offsets_.tensors.k;
  std::vector<std::int32_t> free_blocks(cache.shape[0]);
  std::iota(free_blocks.begin(), free_blocks.end(), 0);
  std::ranges::shuffle(free_blocks, std::mt19937_64(kSeed));
  const std::int64_t groups = workload_.shared_prefix.value_or(SharedPrefix{}).groups;
  for (std::int64_t index = 0; index < std::ssize(sequences_); ++index) {
    const std::int64_t shared = shared_blocks(index);
    const std::int64_t blocks = divide_up(sequences_[index].key_length, cache.shape[1]);
    for (std::int64_t block = 0; block < shared; ++block) {
      store_index(table.at(index, block), index_at(table, index % groups, block));
    }
    for (std::int64_t block = shared; block < blocks; ++block) {
      store_index(table.at(index, block), free_blocks.back());
      free_blocks.pop_back();
    }
  }
}

void InputLayout::fill_sparse_indices(const TensorView& indices) const {
  std::int64_t token = 0;
  for (const SequenceGroup& sequence : sequences_) {
    for (std::int64_t query = 0; query < sequence.query_length; ++query, ++token) {
      const SeenKeys seen = seen_keys(workload_, sequence, query);
      for (std::int64_t pick = 0; pick < indices.shape[1]; ++pick) {
        store_index(indices.at(token, pick), pick < seen.count ? seen[pick] : -1);
      }
    }
  }
}

Config config_of(const Workload& workload) {
  // No array is read, so an aligned address stands in for memory not yet allocated.
  const auto [tensors, options] = InputLayout(workload).call_at(shifted(nullptr, kAlignment), {});
  return make_request(tensors, options).config;
}

}  // namespace regard::measuring
