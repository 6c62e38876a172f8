#include "core/tensors.hpp"

#include <array>
#include <utility>

#include "core/arguments.hpp"
#include "core/strides.hpp"
#include "core/text.hpp"

namespace regard {
namespace {

using Named = std::pair<std::string_view, const TensorView*>;

void check_apart_from_inputs(const Argument& output, const Tensors& tensors, const Batch& batch) {
  output.apart_from("q", tensors.q).apart_from("k", tensors.k).apart_from("v", tensors.v);
  check_apart_from_options(output, batch);
}

void check_like(std::string_view name, const TensorView& tensor, const TensorView& planned,
                const Sequences& side) {
  const Argument argument(name, tensor);
  argument.on(planned.device).of({planned.dtype});
  if (side.layout == Layout::ragged) {
    argument.shaped({planned.shape[1], planned.shape[2], planned.shape[3]}, "the planned shape");
  } else {
    argument.shaped_as(planned, "the planned shape");
  }
}

}  // namespace

Tensors four_axes(const Tensors& tensors) {
  return {with_rank(tensors.q, 4), with_rank(tensors.k, 4), with_rank(tensors.v, 4),
          with_rank(tensors.out, 4), with_rank(tensors.lse, 3)};
}

TensorView contiguous_output(const Tensors& tensors) {
  TensorView out = tensors.q;
  out.shape[out.rank - 1] = tensors.v.shape[tensors.v.rank - 1];
  return out.contiguous_at(nullptr);
}

std::optional<std::string_view> first_unaligned(const Tensors& tensors) {
  const std::array<Named, 4> arrays{
      {{"q", &tensors.q}, {"k", &tensors.k}, {"v", &tensors.v}, {"out", &tensors.out}}};
  for (const auto& [name, tensor] : arrays) {
    if (!has_aligned_rows(*tensor)) return name;
  }
  return std::nullopt;
}

bool values_lie_in_keys(const Tensors& tensors) {
  const auto& [q, k, v, out, lse] = tensors;
  if (v.data != k.data || v.shape[v.rank - 1] >= k.shape[k.rank - 1]) return false;
  for (int axis = 0; axis < v.rank; ++axis) {
    if (v.shape[axis] > 1 && v.strides[axis] != k.strides[axis]) return false;
  }
  return v.elements() != 0;
}

void check_apart_from_options(const Argument& output, const Batch& batch) {
  const std::array<Named, 15> inputs{{
      {"cu_seqlens_q", &batch.queries.offsets},
      {"seq_starts_q", &batch.queries.starts},
      {"seq_lens_q", &batch.queries.lengths},
      {"cu_seqlens_k", &batch.keys.offsets},
      {"seq_starts", &batch.keys.starts},
      {"seq_lens", &batch.keys.lengths},
      {"block_table", &batch.block_table},
      {"alibi_slopes", &batch.alibi_slopes},
      {"sinks", &batch.sinks},
      {"mask", &batch.mask},
      {"block_mask", &batch.block_mask},
      {"prefix_ranges", &batch.prefix_ranges},
      {"indices", &batch.indices},
      {"k_scale", &batch.k_scale.per_head},
      {"v_scale", &batch.v_scale.per_head},
  }};
  for (const auto& [name, input] : inputs) {
    if (*input) output.apart_from(name, *input);
  }
}

void check_outputs(const Tensors& tensors, const Batch& batch, bool return_lse) {
  const auto& [q, k, v, out, lse] = tensors;
  const TensorView wanted = contiguous_output(tensors);
  const Argument output("out", out);
  output.on(q.device).of({q.dtype}).shaped_as(wanted, "q's shape with v's last axis").writable();
  check_apart_from_inputs(output, tensors, batch);

  if (!return_lse) {
    if (lse) fail("lse was given, but return_lse is false");
    return;
  }
  const Argument sums("lse", lse);
  sums.on(q.device).of({DType::float32});
  sums.shaped_as(without_last_axis(q), "out's shape without its last axis");
  sums.writable().apart_from("out", out);
  check_apart_from_inputs(sums, tensors, batch);
}

void check_as_planned(const Tensors& tensors, const Request& request) {
  check_like("q", tensors.q, request.tensors.q, request.batch.queries);
  check_like("k", tensors.k, request.tensors.k, request.batch.keys);
  check_like("v", tensors.v, request.tensors.v, request.batch.keys);
  if (request.config.use_mla && !values_lie_in_keys(tensors)) {
    fail("v is not a view of k's leading channels, as it was when planned; make a new plan");
  }
}

}  // namespace regard
