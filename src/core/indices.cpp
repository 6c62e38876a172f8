#include "core/indices.hpp"

#include <algorithm>
#include <string_view>

#include "core/arguments.hpp"
#include "core/scalar.hpp"
#include "core/strides.hpp"
#include "core/text.hpp"

namespace regard {
namespace {

struct SideNames {
  std::string_view array, offsets, starts, lengths, bound;
};

constexpr SideNames kQueryNames{"q", "cu_seqlens_q", "seq_starts_q", "seq_lens_q", "max_seqlen_q"};
constexpr SideNames kKeyNames{"k", "cu_seqlens_k", "seq_starts", "seq_lens", "max_seqlen_k"};

void check_offsets(const Sequences& side, const SideNames& names, std::int64_t batch) {
  std::int64_t previous = index_at(side.offsets, 0);
  if (previous != 0) fail(names.offsets, "[0] is ", previous, "; it must be 0");
  for (std::int64_t i = 1; i <= batch; ++i) {
    const std::int64_t offset = index_at(side.offsets, i);
    if (offset < previous) {
      fail(names.offsets, '[', i, "] is ", offset, ", less than the ", previous, " before it");
    }
    if (offset > side.tokens) {
      fail(names.offsets, '[', i, "] is ", offset, ", but ", names.array, " has only ", side.tokens,
           " tokens");
    }
    previous = offset;
  }
}

void check_side(const Sequences& side, const SideNames& names, std::int64_t batch) {
  if (side.offsets) check_offsets(side, names, batch);
  for (std::int64_t i = 0; i < batch; ++i) {
    const std::int64_t start = side.starts ? index_at(side.starts, i) : 0;
    if (start < 0 || start > side.tokens) {
      fail(names.starts, '[', i, "] is ", start, "; it must be 0 to ", side.tokens,
           ", the tokens of ", names.array);
    }
    const std::int64_t length = side.span(i).length;
    if (length < 0 || length > side.tokens - start) {
      fail(names.lengths, '[', i, "] is ", length, "; it must be 0 to ", side.tokens - start,
           ", the tokens that ", side.layout == Layout::paged ? "block_table" : names.array,
           " has room for");
    }
    if (length > side.max_length) {
      fail(names.bound, " is ", side.max_length, ", but sequence ", i, " has ", length, " tokens");
    }
  }
}

/// Engines recycle the blocks that a window has left, so their entries may hold anything.
void check_block_table(const Batch& batch, const TensorView& cache, std::int64_t sequence) {
  const std::int64_t queries = batch.queries.span(sequence).length;
  const std::int64_t keys = batch.keys.span(sequence).length;
  if (queries == 0 || keys == 0) return;
  const bool windowed = batch.window.left != Window::kUnbounded && !batch.prefix_ranges;
  const std::int64_t first_key =
      windowed ? std::max<std::int64_t>(0, keys - queries - batch.window.left) : 0;
  for (std::int64_t i = first_key / cache.shape[1]; i <= (keys - 1) / cache.shape[1]; ++i) {
    const std::int64_t block = index_at(batch.block_table, sequence, i);
    if (block < 0 || block >= cache.shape[0]) {
      fail("block_table[", sequence, ", ", i, "] is ", block, ", but k has ", cache.shape[0],
           " blocks");
    }
  }
}

void check_prefix_ranges(const TensorView& ranges, std::int64_t sequence) {
  for (std::int64_t i = 0; i < ranges.shape[1]; ++i) {
    const std::int64_t begin = index_at(ranges, sequence, i, 0);
    const std::int64_t end = index_at(ranges, sequence, i, 1);
    if (begin != end && (begin < 0 || end < begin)) {
      fail("prefix_ranges[", sequence, ", ", i, "] is (", begin, ", ", end,
           "); expected 0 <= begin <= end, or begin == end for an unused entry");
    }
  }
}

void check_sparse_indices(const Batch& batch, std::int64_t sequence) {
  const Span queries = batch.queries.span(sequence);
  const std::int64_t keys = batch.keys.span(sequence).length;
  const std::int64_t first_row =
      batch.queries.layout == Layout::dense ? sequence * batch.queries.tokens : 0;
  for (std::int64_t token = queries.start; token < queries.start + queries.length; ++token) {
    for (std::int64_t i = 0; i < batch.indices.shape[2]; ++i) {
      const std::int64_t key = index_at(batch.indices, sequence, token, i);
      if (key < -1 || key >= keys) {
        fail("indices[", first_row + token, ", ", i, "] is ", key, ", but sequence ", sequence,
             " has ", keys, " keys; -1 skips an entry");
      }
    }
  }
}

void check_covers(std::string_view name, const TensorView& mask, BlockMaskSize entry,
                  const Batch& batch, std::int64_t sequence) {
  const std::int64_t queries = batch.queries.span(sequence).length;
  const std::int64_t keys = batch.keys.span(sequence).length;
  const std::int64_t rows = std::min<std::int64_t>(mask.shape[2], kMaxTokens) * entry.rows;
  const std::int64_t columns = std::min<std::int64_t>(mask.shape[3], kMaxTokens) * entry.keys;
  if (queries > rows || keys > columns) {
    fail(name, " covers ", rows, " queries and ", columns, " keys, but sequence ", sequence,
         " has ", queries, " and ", keys);
  }
}

}  // namespace

TensorView HostMirror::of(const TensorView& tensor) {
  if (!tensor || tensor.device.type == DeviceType::cpu) return tensor;
  const Footprint bytes = footprint(tensor);
  std::vector<std::byte>& copy = copies_.emplace_back(bytes.end - bytes.begin);
  platform(tensor.device)
      .copy(Direction::to_host, copy.data(), tensor.at(0) + bytes.begin, copy.size(), stream_);
  TensorView mirrored = tensor;
  mirrored.data = copy.data() - bytes.begin;
  mirrored.device = {};
  return mirrored;
}

Batch HostMirror::of(Batch batch) {
  for (TensorView* array : {&batch.queries.offsets, &batch.queries.starts, &batch.queries.lengths,
                            &batch.keys.offsets, &batch.keys.starts, &batch.keys.lengths,
                            &batch.block_table, &batch.prefix_ranges, &batch.indices}) {
    *array = of(*array);
  }
  return batch;
}

void check_scale_values(std::string_view name, const KvScale& scale, Stream stream) {
  HostMirror mirror(stream);
  const TensorView values = mirror.of(scale.per_head);
  for (std::int64_t head = 0; head < values.elements(); ++head) {
    require_positive(concat(name, '[', head, ']'), real_at(values, head));
  }
}

bool checks_indices(const Request& request) {
  return request.tensors.q.device.type == DeviceType::cpu || request.validate;
}

void check_indices(const Request& request, Stream stream) {
  if (!checks_indices(request)) return;
  check_scale_values("k_scale", request.batch.k_scale, stream);
  check_scale_values("v_scale", request.batch.v_scale, stream);
  SideNames key_names = kKeyNames;
  if (request.batch.keys.offsets.data == request.batch.queries.offsets.data) {
    key_names.offsets = "cu_seqlens_k = cu_seqlens_q";
  }
  HostMirror mirror(stream);
  const Batch batch = mirror.of(request.batch);
  check_side(batch.queries, kQueryNames, batch.size);
  check_side(batch.keys, key_names, batch.size);
  for (std::int64_t sequence = 0; sequence < batch.size; ++sequence) {
    if (batch.block_table) check_block_table(batch, request.tensors.k, sequence);
    if (batch.prefix_ranges) check_prefix_ranges(batch.prefix_ranges, sequence);
    if (batch.indices) check_sparse_indices(batch, sequence);
    if (batch.mask) check_covers("mask", batch.mask, {1, 1}, batch, sequence);
    if (batch.block_mask)
      check_covers("block_mask", batch.block_mask, batch.block_mask_size, batch, sequence);
  }
}

}  // namespace regard
