"""FlashInfer's wrapper for the kind of row, planned ahead. It picks its own kernel."""

import functools
import importlib
import itertools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from harness.call import Call, Library, Refused, accept_only
from harness.case import Case

WORKSPACE_BYTES = 512 * 2**20


def load() -> Library:
    return functools.partial(flashinfer, importlib.import_module("flashinfer"))


def flashinfer(module: ModuleType, case: Case) -> Call:
    row, q, (left, right) = case.row, case.q, case.row.window
    accept_only(case)
    if not case.causal and (case.block_table is None or right >= 0):
        raise Refused("it is tried on decoders, and on paged rows with no window to the right")
    workspace, sizes = _workspace(case.device), (row.heads, row.kv_heads, row.head_size)
    options: dict[str, Any] = {"sm_scale": case.scale, "q_data_type": q.dtype}
    options |= {"kv_data_type": q.dtype} | ({"window_left": left} if left >= 0 else {})
    prefill = options | {"head_dim_vo": case.value_size, "causal": case.causal}
    # Left to allocate the result, it would also fill it with zeros.
    out = q.new_empty(len(q), row.heads, case.value_size)

    if case.block_table is None:
        wrapper = module.BatchPrefillWithRaggedKVCacheWrapper(workspace)
        wrapper.plan(case.cu_seqlens_q, case.cu_seqlens_k, *sizes, **prefill)
        return Call(lambda: wrapper.run(q, case.k, case.v, out=out))

    pages = _page_lists(case)
    if row.mla:
        wrapper, latent = module.mla.BatchMLAPagedAttentionWrapper(workspace), case.k[:, :, 0]
        wrapper.plan(
            metadata=module.mla.MLAPlanMetadata.csr(case.cu_seqlens_q, *pages[:2], case.seq_lens),
            num_heads=row.heads,
            head_dim_ckv=case.value_size,
            head_dim_kpe=row.head_size - case.value_size,
            page_size=row.block_size,
            causal=case.causal,
            **options,
        )
        return Call(lambda: wrapper.run(query=q, kv_cache=latent, out=out))
    if case.max_q == 1:
        wrapper = module.BatchDecodeWithPagedKVCacheWrapper(workspace, use_tensor_cores=True)
        wrapper.plan(*pages, *sizes, row.block_size, **options)
    else:
        wrapper = module.BatchPrefillWithPagedKVCacheWrapper(workspace)
        wrapper.plan(case.cu_seqlens_q, *pages, *sizes, row.block_size, **prefill)
    return Call(lambda: wrapper.run(q, (case.k, case.v), out=out))


def decoding_entry(case: Case) -> Call:
    """Its call that reads the lengths and the block table on the device."""
    accept_only(case)
    decode = importlib.import_module("flashinfer").decode.trtllm_batch_decode_with_kv_cache
    batch = case.block_table, case.seq_lens, case.max_k
    options = {"bmm1_scale": case.scale, "window_left": case.row.window[0], "kv_layout": "NHD"}
    workspace = torch.zeros(32 * 2**20, dtype=torch.uint8, device=case.device)
    return Call(lambda: decode(case.q, (case.k, case.v), workspace, *batch, **options))


@functools.cache
def _workspace(device: str) -> Tensor:
    return torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=device)


def _page_lists(case: Case) -> tuple[Tensor, ...]:
    """The block table in FlashInfer's form: offsets, pages, and the keys on each last page."""
    size = case.row.block_size
    counts = [-(-length // size) for length in case.k_lens]
    return (
        case.int32(list(itertools.accumulate(counts, initial=0))),
        torch.cat([row[:count] for row, count in zip(case.block_table, counts, strict=True)]),
        (case.seq_lens - 1) % size + 1,
    )
