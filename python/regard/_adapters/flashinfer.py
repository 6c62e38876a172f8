"""FlashInfer's entry points that read lengths and block tables on the device.

It picks the kernel: TensorRT-LLM's for the tensor cores of SM 10.x, and XQA, which only decodes, on
SM 9.x and 12.x. src/platform/orders.cpp knows which layers get the former.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import flashinfer
import torch
from torch import Tensor

from regard._adapters import flashinfer_fa2, once, spans
from regard._adapters.outline import Outline, Outliner, Unit, is_decoding
from regard._adapters.spans import Call, Result
from regard._reports import Declined

_SERIES = "0.7."
if not flashinfer.__version__.startswith(_SERIES):
    raise Declined(f"FlashInfer is {flashinfer.__version__}, and the adapter needs {_SERIES}x")

_BLOCK_SIZES = 16, 32, 64
_LARGEST_GROUP = 16
_DECODES_ON, _PREFILLS_ON = {9, 10, 12}, {10}
_LONGEST_WINDOW = 2**30
# XQA's counters take the first 8 MB, and partial results of split keys at most 10 MB.
_WORKSPACE_BYTES = 24 * 2**20
_MOST_SEQUENCES = 65535
_MOST_OFFSET = 2**31 - 1


class _Kernel(NamedTuple):
    """What FlashInfer compiles or loads a kernel for."""

    decodes: bool
    dtype: torch.dtype
    block_size: int
    group: int
    size: int
    causal: bool
    has_window: bool


def _generation(array: Tensor) -> int:
    return torch.cuda.get_device_capability(array.device)[0]


def _launch(
    kernel: _Kernel,
    arrays: tuple[Tensor, Tensor, Tensor],
    out: Tensor,
    outline: Outline,
    bounds: tuple[int, int],
    scale: float,
    left: int,
) -> None:
    (q, k, v), lengths = arrays, outline.key_lengths
    # Each run has its own, as runs may overlap. XQA counts the parts of each KV head from zero.
    workspace = q.new_empty(_WORKSPACE_BYTES, dtype=torch.uint8)
    # `zero_` would be a memset, which no kernel can overlap.
    workspace[: 4 * len(lengths) * k.shape[2]].view(torch.int32).fill_(0)
    arguments = q, (k, v), workspace, outline.block_table, lengths
    common = {"bmm1_scale": scale, "bmm2_scale": 1.0, "window_left": left, "kv_layout": "NHD"}
    # A kernel that is launched early may read lengths too soon. Decoding's precede the fill.
    common |= {"out": out, "enable_pdl": kernel.decodes}
    if kernel.decodes:
        flashinfer.decode.trtllm_batch_decode_with_kv_cache(*arguments, bounds[1], **common)
    else:
        flashinfer.prefill.trtllm_batch_context_with_kv_cache(
            *arguments,
            *bounds,
            batch_size=len(lengths),
            cum_seq_lens_q=outline.query_starts,
            cum_seq_lens_kv=torch.nn.functional.pad(lengths, (1, 0)).cumsum(0, dtype=torch.int32),
            causal=kernel.causal,
            **common,
        )


def _load(kernel: _Kernel, device: torch.device) -> None:
    """Compile while planning, when a failure only passes the call on."""
    q = torch.zeros(1, kernel.group, kernel.size, dtype=kernel.dtype, device=device)
    cache = q.new_zeros(1, kernel.block_size, 1, kernel.size)
    starts = torch.arange(2, dtype=torch.int32, device=device)
    outline = Outline(starts, starts, starts[1:], starts[None, :1], starts[:1].bool())
    left = 1 if kernel.has_window else -1
    _launch(kernel, (q, cache, cache), torch.empty_like(q), outline, (1, 1), 1.0, left)


class _Direct:
    def __init__(self, call: Call, q: Tensor, k: Tensor) -> None:
        self.call, (self.sign, self.scale) = call, spans.positive_scale(call.options["scale"])
        self.left = min(call.options.get("window", (-1, -1))[0], _LONGEST_WINDOW)
        decodes, group = is_decoding(call), q.shape[-2] // k.shape[-2]
        causal = decodes or call.right == 0
        self.kernel = _Kernel(
            decodes, q.dtype, call.block_size, group, q.shape[-1], causal, self.left >= 0
        )
        once.built(q, self.kernel, lambda device: _load(self.kernel, device), q.device)
        self.outliner = Outliner(call, Unit.ROW if decodes else Unit.SEQUENCE)
        self.prepare = self.outliner.prepare

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self.into(q, k, v, None)

    def into(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None) -> Tensor:
        if out is None or not out.is_contiguous():
            out = torch.empty_like(q, memory_format=torch.contiguous_format)
        if not _is_in_reach(k, v):  # These arrays are laid out otherwise than the planned ones.
            k, v = (array.clone(memory_format=torch.contiguous_format) for array in (k, v))
        q = (q if self.sign == 1 else q * self.sign).flatten(0, -3).contiguous()
        outline, bounds = self.outliner(), (self.call.most_queries, self.call.most_keys)
        _launch(self.kernel, (q, k, v), out.view(q.shape), outline, bounds, self.scale, self.left)
        outline.clear(out)
        return out


def _is_in_reach(k: Tensor, v: Tensor) -> bool:
    return k.stride() == v.stride() and 0 < min(k.stride()) <= max(k.stride()) <= _MOST_OFFSET


def detour(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> str | None:
    """Say what keeps the call from going straight to one of those kernels."""
    call = Call(q, k, options)
    decodes, padded = is_decoding(call), bool(options.keys() & {"seq_lens_q", "seq_starts_q"})
    lacking = {
        "keys that are not in blocks of 16, 32 or 64": call.block_size not in _BLOCK_SIZES,
        "this GPU": _generation(q) not in _DECODES_ON,
        "several queries a sequence on this GPU": not decodes
        and _generation(q) not in _PREFILLS_ON,
        "padded queries": not decodes and (padded or call.most_queries == 1),
        "return_lse": bool(options.get("return_lse")),
        "a window that is not causal": "window" in options and call.right != 0,
        "over 16 heads for a KV head": q.shape[-2] > _LARGEST_GROUP * k.shape[-2],
        "so many sequences": (call.q_rows if decodes else call.batch) > _MOST_SEQUENCES,
        "these strides of k and v": not _is_in_reach(k, v),
    }
    what = next((name for name, lacks in lacking.items() if lacks), None)
    return what and f"it has no direct call for {what}"


def plan(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Callable[..., Result]:
    """Return the function for each layer. The first of its kind may compile."""
    call = Call(q, k, options)
    if call.empty:
        return call.nothing_seen
    return flashinfer_fa2.Tiled(call, q, k) if detour(q, k, v, options) else _Direct(call, q, k)
