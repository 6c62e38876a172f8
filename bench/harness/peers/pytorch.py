"""The kernels inside PyTorch. They get unpaged keys and exact lengths, which favours them."""

import contextlib
import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from harness import masks
from harness.call import Call, Refused, accept_only
from harness.case import Case


def fa2(case: Case) -> Call:
    accept_only(case)
    arguments = *case.packed, case.cu_seqlens_q, case.cu_seqlens_k, case.max_q, case.max_k
    options = {"dropout_p": 0.0, "is_causal": case.causal, "return_debug_mask": False}
    for side, reach in zip(("left", "right"), case.row.window, strict=True):
        options[f"window_size_{side}"] = reach if reach >= 0 else None
    forward = torch.ops.aten._flash_attention_forward
    return Call(lambda: forward(*arguments, scale=case.scale, **options)[0])


def sdpa(case: Case, backend: SDPBackend | None = None) -> Call:
    """`scaled_dot_product_attention`, on the kernel that it picks or on `backend`."""
    row = case.row
    accept_only(case, "mask")
    if not case.uniform:
        raise Refused("the lengths differ")
    if row.mla or row.mask == "blocks":
        raise Refused("it has no latent cache" if row.mla else "it has no block mask")
    causal = _causal_flag(case)
    q, k, v = (array.transpose(1, 2) for array in case.dense())
    # The one fused kernel for these cannot share key heads, so it is given copies.
    if backend is None and q.is_cuda and (row.head_size > 256 or row.dtype == "float32"):
        k, v = (_for_each_head(array, row.heads) for array in (k, v))

    def run() -> Tensor:
        with contextlib.nullcontext() if backend is None else sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(
                q,
                k,
                v,
                attn_mask=case.mask,
                is_causal=causal,
                scale=case.scale,
                enable_gqa=k.shape[1] != row.heads,
            ).transpose(1, 2)

    return Call(run)


def cudnn(case: Case) -> Call:
    if case.uniform:
        return sdpa(case, SDPBackend.CUDNN_ATTENTION)
    row = case.row
    accept_only(case)
    if row.kv_heads != row.heads or row.head_size > 128 or case.max_q == 1:
        raise Refused("it is tried on ragged prompts only, with ungrouped heads of up to 128")
    bias, lse, dropout = None, False, 0.0
    batch = case.cu_seqlens_q, case.cu_seqlens_k, case.max_q, case.max_k
    arguments = *case.packed, bias, *batch, lse, dropout, _causal_flag(case)
    forward = torch.ops.aten._cudnn_attention_forward
    return Call(lambda: forward(*arguments, scale=case.scale)[0], kernel_name="sdpa")


def flex(case: Case) -> Call:
    """FlexAttention. It compiles for each shape, so it runs only the rows that no other can."""
    if case.row.mask != "blocks" or _causal_flag(case):
        raise Refused("it is tried on block masks only")
    accept_only(case, "mask")
    from torch.nn.attention.flex_attention import BlockMask

    counts = case.mask.sum(dim=-1, dtype=torch.int32)
    visible_first = (~case.mask).int().argsort(stable=True).int()
    blocks = BlockMask.from_kv_blocks(
        kv_num_blocks=torch.zeros_like(counts),  # No square is partly visible.
        kv_indices=torch.zeros_like(visible_first),
        full_kv_num_blocks=counts,
        full_kv_indices=visible_first,
        BLOCK_SIZE=masks.BLOCK,
        seq_lengths=(case.max_q, case.max_k),
    )
    arrays = [array.transpose(1, 2) for array in case.dense()]
    options = {"block_mask": blocks, "enable_gqa": case.row.kv_heads != case.row.heads}
    return Call(lambda: _compiled_flex()(*arrays, **options).transpose(1, 2))


@functools.cache
def _compiled_flex() -> Callable[..., Tensor]:
    from torch.nn.attention.flex_attention import flex_attention

    return torch.compile(flex_attention, dynamic=False)


def _causal_flag(case: Case) -> bool:
    """`is_causal`, which lines the first query up with the first key, and takes no mask too."""
    if max(case.row.window) >= 0:
        raise Refused("it has no window")
    if not case.causal or case.max_q == 1 or case.row.mask == "tree":  # A tree is causal as it is.
        return False
    if case.q_lens != case.k_lens or case.mask is not None:
        raise Refused("it is causal only on whole sequences with no mask")
    return True


def _for_each_head(array: Tensor, heads: int) -> Tensor:
    group = heads // array.shape[1]
    return array if group == 1 else array.repeat_interleave(group, dim=1)
