#include "core/callers_form.hpp"

#include <algorithm>

namespace regard {
namespace {

TensorView as_given(TensorView view, const Sequences& side) {
  if (!view || side.layout != Layout::ragged) return view;
  for (TensorView::Extents* extents : {&view.shape, &view.strides}) {
    std::shift_left(extents->begin(), extents->end(), 1);
    extents->back() = 0;
  }
  --view.rank;
  return view;
}

}  // namespace

Tensors callers_tensors(const Tensors& tensors, const Batch& batch) {
  return {as_given(tensors.q, batch.queries), as_given(tensors.k, batch.keys),
          as_given(tensors.v, batch.keys), as_given(tensors.out, batch.queries),
          as_given(tensors.lse, batch.queries)};
}

Options callers_options(const Request& request) {
  const Config& config = request.config;
  const Batch& batch = request.batch;
  return {.cu_seqlens_q = batch.queries.offsets,
          .cu_seqlens_k = batch.keys.offsets,
          .seq_lens = batch.keys.lengths,
          .seq_lens_q = batch.queries.lengths,
          .seq_starts = batch.keys.starts,
          .seq_starts_q = batch.queries.starts,
          .block_table = batch.block_table,
          .attn_type = config.attn_type,
          .causal = config.causal,
          .scale = batch.scale,
          .window = batch.window,
          .softcap = config.has_softcap ? std::optional(batch.softcap) : std::nullopt,
          .alibi_slopes = batch.alibi_slopes,
          .sinks = batch.sinks,
          .mask = batch.mask,
          .prefix_ranges = batch.prefix_ranges,
          .indices = as_given(batch.indices, batch.queries),
          .k_scale = batch.k_scale,
          .v_scale = batch.v_scale,
          .max_seqlen_q = batch.queries.max_length,
          .max_seqlen_k = batch.keys.max_length,
          .vision = config.vision,
          .return_lse = config.return_lse,
          .batch_invariant = config.batch_invariant,
          .validate = request.validate,
          .block_mask = batch.block_mask,
          .block_mask_size = batch.block_mask_size};
}

}  // namespace regard
