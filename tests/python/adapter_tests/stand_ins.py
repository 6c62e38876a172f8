"""The libraries' kernels on the CPU, with the habits that the adapters have to allow for."""

import math

import torch


def within(array, start, count):
    assert 0 <= start <= start + count <= len(array), "a kernel would leave its array"
    return array[start : start + count]


def one_sequence(q, k, v, scale, left, right):
    """As in a kernel, a hidden value is multiplied by 0, and masking comes before scaling."""
    k, v = (array.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for array in (k, v))
    ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
    scores = torch.einsum("qhd,khd->qhk", q.float(), k)
    scores = scores.masked_fill(((ahead < -left) | (ahead > right))[:, None], -math.inf) * scale
    lse = scores.logsumexp(-1)
    weights = (scores - lse.clamp(min=-1e30)[..., None]).exp()
    return torch.einsum("qhk,khd->qhd", weights, v), lse


def flash_attn_varlen_forward(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale,
    causal, window_size_left=-1, window_size_right=-1, seqused_k=None,
):  # fmt: skip
    for array in (cu_seqlens_q, cu_seqlens_k, seqused_k):
        assert (array.dtype, array.is_contiguous()) == (torch.int32, True)
    assert len(cu_seqlens_q) == len(cu_seqlens_k) == len(seqused_k) + 1
    assert (dropout_p, causal) == (0, False)
    sides = [side if side < max_seqlen_k else -1 for side in (window_size_left, window_size_right)]
    unlimited = math.inf if sides == [-1, -1] else max_seqlen_k
    left, right = (unlimited if side < 0 else side for side in sides)
    offsets = list(range(len(cu_seqlens_q))) if max_seqlen_q == 1 else cu_seqlens_q.tolist()
    out, lse = torch.full_like(q, math.nan), torch.full(q.shape[:2], math.nan)
    for index, keys in enumerate(seqused_k.tolist()):
        rows = offsets[index], offsets[index + 1] - offsets[index]
        seen = (within(array, int(cu_seqlens_k[index]), keys) for array in (k, v))
        results = one_sequence(within(q, *rows), *seen, softmax_scale, left, right)
        for array, result in zip((out, lse), results, strict=True):
            within(array, *rows)[:max_seqlen_q] = result[:max_seqlen_q]
    return out, lse.masked_fill(lse == -math.inf, math.inf).t(), None, None


class BatchPrefillWithPagedKVCacheWrapper:
    def __init__(self, float_workspace_buffer, kv_layout, backend):
        assert (kv_layout, backend) == ("NHD", "fa2")

    def reset_workspace_buffer(self, float_workspace_buffer, int_workspace_buffer):
        pass

    def plan(
        self, qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, num_qo_heads,
        num_kv_heads, head_dim_qk, page_size, *, causal, sm_scale, window_left, q_data_type,
        disable_split_kv,
    ):  # fmt: skip
        assert disable_split_kv
        self.planned = qo_indptr.tolist()
        self.causal, self.scale, self.left = causal, sm_scale, window_left
        self._qo_indptr_buf, self._paged_kv_indptr_buf = qo_indptr, paged_kv_indptr
        self._paged_kv_indices_buf = paged_kv_indices
        self._paged_kv_last_page_len_buf = paged_kv_last_page_len

    def run(self, q, paged_kv_cache, *, q_scale=1, return_lse=False, enable_pdl=None):
        k, v = paged_kv_cache
        assert (len(q), k.stride()) == (self.planned[-1], v.stride())
        offsets, indptr = self._qo_indptr_buf.tolist(), self._paged_kv_indptr_buf.tolist()
        page_size = k.shape[1]
        out, lse = torch.zeros_like(q), torch.full(q.shape[:2], math.nan)
        for index, last in enumerate(self._paged_kv_last_page_len_buf.tolist()):
            queries, pages = offsets[index + 1] - offsets[index], indptr[index + 1] - indptr[index]
            keys = pages and (pages - 1) * page_size + last
            assert queries <= self.planned[index + 1] - self.planned[index]
            assert not self.causal or keys >= queries or keys == 0
            listed = self._paged_kv_indices_buf[: indptr[-1]]
            listed = within(listed, indptr[index], -(-keys // page_size)).long()
            assert (listed >= 0).all()
            results = one_sequence(
                within(q, offsets[index], queries),
                *(array[listed].flatten(0, 1)[:keys] for array in (k, v)),
                self.scale * q_scale,
                self.left,
                0 if self.causal else math.inf,
            )
            for array, result in zip((out, lse), results, strict=True):
                within(array, self.planned[index], queries)[:] = result
        return (out, lse / math.log(2)) if return_lse else out


def trtllm_batch_context_with_kv_cache(
    query, kv_cache, workspace_buffer, block_tables, seq_lens, max_q_len, max_kv_len, bmm1_scale,
    bmm2_scale, batch_size, cum_seq_lens_q, cum_seq_lens_kv, window_left, out, kv_layout,
    enable_pdl, causal,
):  # fmt: skip
    """It loads every block of a sequence, and gives NaN to a query that sees no key."""
    assert (kv_layout, bmm2_scale, len(seq_lens)) == ("NHD", 1, batch_size)
    for array in (block_tables, seq_lens, cum_seq_lens_q, cum_seq_lens_kv):
        assert (array.dtype, array.is_contiguous()) == (torch.int32, True)
    assert query.is_contiguous()
    assert out.is_contiguous()
    assert 0 <= block_tables.min() <= block_tables.max() < len(kv_cache[0])
    offsets = cum_seq_lens_q.tolist()
    for index, keys in enumerate(seq_lens.tolist()):
        rows = offsets[index], offsets[index + 1] - offsets[index]
        seen = (within(x[block_tables[index].long()].flatten(0, 1), 0, keys) for x in kv_cache)
        sides = math.inf if window_left < 0 else window_left, 0 if causal else math.inf
        result, lse = one_sequence(within(query, *rows), *seen, bmm1_scale, *sides)
        within(out, *rows)[:] = result.masked_fill(lse[..., None] == -math.inf, math.nan)


def trtllm_batch_decode_with_kv_cache(
    query, kv_cache, workspace_buffer, block_tables, seq_lens, max_seq_len, **options
):
    assert not workspace_buffer[: 4 * len(query) * kv_cache[0].shape[2]].any()
    offsets = torch.arange(len(query) + 1, dtype=torch.int32)
    trtllm_batch_context_with_kv_cache(
        query, kv_cache, workspace_buffer, block_tables, seq_lens, 1, max_seq_len, causal=True,
        batch_size=len(query), cum_seq_lens_q=offsets, cum_seq_lens_kv=offsets, **options,
    )  # fmt: skip
