"""How each contender is called. Each does its set-up, then returns the call that is timed."""

import dataclasses
import functools
import importlib
import itertools
from collections.abc import Callable
from typing import Any

import torch
from gpu_inputs import Inputs, Workload
from torch.nn.attention import SDPBackend, sdpa_kernel

FLASHINFER_WORKSPACE_BYTES = 512 * 2**20


@dataclasses.dataclass(frozen=True)
class Kernel:
    """`run` returns [tokens, heads, value_size]."""

    run: Callable[[], torch.Tensor]
    capturable: bool = True
    detail: str = ""


def regard_kernel(inputs: Inputs, backend: str | None = None) -> Kernel:
    """That backend or the one that Regard picks, planned beforehand; paged if the workload is."""
    import regard

    workload = inputs.workload
    options: dict[str, Any] = {
        "attn_type": workload.attn_type,
        "scale": workload.scale,
        "vision": workload.vision,
        "window": workload.window,
        "cu_seqlens_q": inputs.cu_seqlens_q,
        "max_seqlen_q": max(workload.q_lens),
        "max_seqlen_k": max(workload.k_lens),
    }
    if workload.block_size is None:
        k, v, options["cu_seqlens_k"] = inputs.k, inputs.v, inputs.cu_seqlens_k
    else:
        k, v, options["block_table"] = inputs.paged
        options["seq_lens"] = inputs.integers(workload.k_lens)
    plan = regard.plan(inputs.q, k, v, backend=backend, **options)
    return Kernel(lambda: plan(inputs.q, k, v), detail=f"{plan.backend}: {plan.description}")


def _ragged_batch(inputs: Inputs) -> tuple[torch.Tensor, torch.Tensor, int, int]:
    workload = inputs.workload
    return inputs.cu_seqlens_q, inputs.cu_seqlens_k, max(workload.q_lens), max(workload.k_lens)


def fa2_kernel(inputs: Inputs) -> Kernel:
    """The FlashAttention-2 inside PyTorch. It always gets unpaged keys, which favours it."""
    workload = inputs.workload
    dropout, debug_mask = 0.0, False
    arguments = (inputs.q, inputs.k, inputs.v, *_ragged_batch(inputs))
    arguments += (dropout, workload.causal, debug_mask)
    options: dict[str, Any] = {"scale": workload.scale}
    for side, reach in zip(("left", "right"), workload.window, strict=True):
        options[f"window_size_{side}"] = reach if reach >= 0 else None
    return Kernel(lambda: torch.ops.aten._flash_attention_forward(*arguments, **options)[0])


def cudnn_kernel(inputs: Inputs) -> Kernel:
    """cuDNN by way of PyTorch, also on unpaged keys; dense where the lengths allow."""
    workload, scale = inputs.workload, inputs.workload.scale
    # One query sees every key; with more, PyTorch aligns a causal mask to the first key.
    causal = workload.causal and max(workload.q_lens) > 1
    if workload.window != (-1, -1) or (causal and workload.q_lens != workload.k_lens):
        raise NotImplementedError("PyTorch cannot give cuDNN this mask")

    if workload.uniform:
        q, k, v = (array.transpose(1, 2) for array in inputs.dense())

        def run_dense() -> torch.Tensor:
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                out = torch.nn.functional.scaled_dot_product_attention(
                    q, k, v, scale=scale, is_causal=causal, enable_gqa=True
                )
            return out.transpose(1, 2).flatten(0, 1)

        return Kernel(run_dense)

    if workload.kv_heads != workload.heads:
        raise NotImplementedError("not tried on ragged batches with grouped heads")
    bias, lse, dropout, debug_mask = None, False, 0.0, False
    arguments = (inputs.q, inputs.k, inputs.v, bias, *_ragged_batch(inputs))
    arguments += (lse, dropout, causal, debug_mask)
    return Kernel(
        lambda: torch.ops.aten._cudnn_attention_forward(*arguments, scale=scale)[0],
        capturable=False,
    )


def fa3_kernel(inputs: Inputs) -> Kernel:
    """FlashAttention-3; paged if the workload is, and then scheduled beforehand."""
    import flash_attn_interface as fa3

    workload = inputs.workload
    mask = {"causal": workload.causal, "window_size": workload.window}
    options: dict[str, Any] = {"softmax_scale": workload.scale, **mask}
    if workload.block_size is None and workload.uniform:
        dense = inputs.dense()
        return Kernel(lambda: fa3.flash_attn_func(*dense, **options).flatten(0, 1))
    if workload.block_size is None:
        ragged = (inputs.q, inputs.k, inputs.v, *_ragged_batch(inputs))
        return Kernel(lambda: fa3.flash_attn_varlen_func(*ragged, **options))

    q, (k, v, table) = inputs.q, inputs.paged
    if workload.mla:
        # It takes the channels that keys share with values apart from the rotary ones.
        options["qv"], q = q[..., : workload.value_size], q[..., workload.value_size :]
        k = k[..., workload.value_size :]
    lengths, longest = inputs.integers(workload.k_lens), max(workload.q_lens)
    options["scheduler_metadata"] = fa3.get_scheduler_metadata(
        len(table),
        longest,
        table.shape[1] * workload.block_size,
        workload.heads,
        workload.kv_heads,
        q.shape[-1],
        lengths,
        headdim_v=workload.value_size,
        cu_seqlens_q=inputs.cu_seqlens_q,
        page_size=workload.block_size,
        **mask,
    )
    options |= {"page_table": table, "cache_seqlens": lengths}
    options |= {"cu_seqlens_q": inputs.cu_seqlens_q, "max_seqlen_q": longest}
    return Kernel(lambda: fa3.flash_attn_with_kvcache(q, k, v, **options))


@functools.cache
def _flashinfer_workspace(device: str) -> torch.Tensor:
    return torch.zeros(FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8, device=device)


def _page_lists(inputs: Inputs, block_size: int) -> tuple[torch.Tensor, ...]:
    """The block table in FlashInfer's form: offsets, pages, and the keys on each last page."""
    lengths, table = inputs.workload.k_lens, inputs.paged[2]
    counts = [-(-length // block_size) for length in lengths]
    return (
        inputs.integers(list(itertools.accumulate(counts, initial=0))),
        torch.cat([row[:count] for row, count in zip(table, counts, strict=True)]),
        inputs.integers([(length - 1) % block_size + 1 for length in lengths]),
    )


def flashinfer_kernel(inputs: Inputs) -> Kernel:
    """FlashInfer's wrapper for the kind of row, planned beforehand; it picks the kernel."""
    import flashinfer

    workload, q, workspace = inputs.workload, inputs.q, _flashinfer_workspace(inputs.device)
    block_size, (left, right) = workload.block_size, workload.window
    if not workload.causal and right >= 0:
        raise NotImplementedError("it has no window to the right")
    sizes = workload.heads, workload.kv_heads, workload.head_size
    options: dict[str, Any] = {"sm_scale": workload.scale, "q_data_type": q.dtype}
    options |= {"kv_data_type": q.dtype} | ({"window_left": left} if left >= 0 else {})
    prefill = options | {"head_dim_vo": workload.value_size, "causal": workload.causal}
    # Left to allocate the result, it would also fill it with zeros.
    out = q.new_empty(*q.shape[:2], workload.value_size)

    if block_size is None:
        wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace)
        wrapper.plan(inputs.cu_seqlens_q, inputs.cu_seqlens_k, *sizes, **prefill)
        return Kernel(lambda: wrapper.run(q, inputs.k, inputs.v, out=out))

    cache, pages = inputs.paged[:2], _page_lists(inputs, block_size)
    if workload.mla:
        lengths, latent = inputs.integers(workload.k_lens), cache[0][:, :, 0]
        wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace)
        wrapper.plan(
            metadata=flashinfer.mla.MLAPlanMetadata.csr(inputs.cu_seqlens_q, *pages[:2], lengths),
            num_heads=workload.heads,
            head_dim_ckv=workload.value_size,
            head_dim_kpe=workload.head_size - workload.value_size,
            page_size=block_size,
            causal=workload.causal,
            **options,
        )
        return Kernel(lambda: wrapper.run(query=q, kv_cache=latent, out=out))
    if set(workload.q_lens) == {1}:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, use_tensor_cores=True)
        wrapper.plan(*pages, *sizes, block_size, **options)
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace)
        wrapper.plan(inputs.cu_seqlens_q, *pages, *sizes, block_size, **prefill)
    return Kernel(lambda: wrapper.run(q, cache, out=out))


@functools.cache
def _imports(module: str) -> bool:
    try:
        importlib.import_module(module)
    except ImportError:
        return False
    return True


def contenders_for(workload: Workload, fallback: bool = False) -> list[str]:
    """Those that are installed; FlashInfer only on paged rows and decoders."""
    serves_decoder = workload.causal or workload.block_size is not None
    takes_part = {
        "fa3": _imports("flash_attn_interface"),
        "flashinfer": serves_decoder and _imports("flashinfer"),
        "cuda": fallback,
    }
    return [name for name in KERNELS if takes_part.get(name, True)]


KERNELS: dict[str, Callable[[Inputs], Kernel]] = {
    "fa2": fa2_kernel,
    "cudnn": cudnn_kernel,
    "fa3": fa3_kernel,
    "flashinfer": flashinfer_kernel,
    "regard": regard_kernel,
    "cuda": functools.partial(regard_kernel, backend="cuda"),
}
