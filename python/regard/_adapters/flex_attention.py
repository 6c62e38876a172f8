"""PyTorch's FlexAttention: compiled on a GPU, and on the CPU only traced, so it needs no compiler.

Arrays are padded to a few shapes and the options are tensors, so that traces are few.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx.experimental import _config as shape_config
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import pad

from regard._adapters import padded, spans
from regard._adapters.pieces import Piece, attend_in_pieces

# It is traced anew for each head size, and fails once it meets this limit.
_MOST_TRACES = 4096
_SIZE_STEP = 64
# An axis of 1 gets a trace of its own, and on a GPU so do fewer queries than a tile.
_LEAST_EXTENT, _LEAST_QUERIES_ON_GPU = 2, 128


def _flex(
    q: Tensor, k: Tensor, v: Tensor, scalars: list[Tensor], slopes: Tensor, padding: Tensor
) -> Tensor:
    position, left, right, scale, softcap = scalars

    def modify(score: Tensor, row: Tensor, _: Tensor, query: Tensor, key: Tensor) -> Tensor:
        ahead, score = key - query - position, score * scale
        score = torch.where(softcap > 0, softcap * torch.tanh(score / softcap), score)
        score = score - slopes[row] * ahead.abs()
        visible = (ahead >= -left) & (ahead <= right) & (key >= padding[row])
        return torch.where(visible, score, -math.inf)

    return cast(Tensor, flex_attention(q, k, v, modify, scale=1.0))


def _guards_to_keep(guards: Sequence[Any]) -> list[bool]:
    """Grad mode and autocast are always off here, and no other switch is worth compiling again."""
    return [guard.guard_type != "GLOBAL_STATE" for guard in guards]


_traced = torch.compile(_flex, backend="eager", dynamic=True, fullgraph=True)
_fused = torch.compile(
    _flex, dynamic=True, fullgraph=True, options={"guard_filter_fn": _guards_to_keep}
)
_compiled: set[tuple[torch.device, torch.dtype, int]] = set()


def _padded_size(q: Tensor, v: Tensor, array: Tensor) -> int:
    if not q.is_cuda:
        return array.shape[-1] + -array.shape[-1] % _SIZE_STEP
    return max(1 << (max(q.shape[-1], v.shape[-1]) - 1).bit_length(), _SIZE_STEP)


# The tensors of inference mode would get a trace of their own.
@torch.inference_mode(False)
@torch.no_grad()
def _attend(piece: Piece, scale: float, softcap: float, slopes: Tensor | None) -> Tensor:
    sequences, heads, queries = piece.q.shape[:3]
    on_gpu, rows = piece.q.is_cuda, sequences * heads

    def each_head(array: Tensor, before: int, after: int) -> Tensor:
        """Return [rows, 1, tokens, size]. Unfused, scores would be rounded to a half dtype."""
        channels = _padded_size(piece.q, piece.v, array) - array.shape[-1]
        array = pad(array if on_gpu else array.float(), (0, channels, before, after))
        return enough(array.repeat_interleave(heads // array.shape[1], 1).flatten(0, 1)[:, None])

    def enough(array: Tensor) -> Tensor:
        array = array.expand(max(rows, _LEAST_EXTENT), *array.shape[1:])
        return array.clone(memory_format=torch.contiguous_format)

    spare_queries = max((_LEAST_QUERIES_ON_GPU if on_gpu else _LEAST_EXTENT) - queries, 0)
    spare_keys = max(_LEAST_EXTENT - piece.k.shape[2], 0)
    q = each_head(piece.q, 0, spare_queries)
    k, v = each_head(piece.k, spare_keys, 0), each_head(piece.v, spare_keys, 0)
    # Filled rather than uploaded, which a capture does not allow.
    reach = piece.position + spare_keys, piece.left, piece.right
    scalars = [q.new_full((), value, dtype=torch.int32) for value in reach]
    scalars += [q.new_full((), value, dtype=torch.float32) for value in (scale, softcap)]
    slopes = scalars[-1].new_zeros(heads) if slopes is None else slopes.float()
    padding = scalars[0].new_zeros(sequences) if piece.padding is None else piece.padding
    padding = (padding.clamp(min=0).int() + spare_keys).repeat_interleave(heads)
    with (
        torch._dynamo.config.patch(
            recompile_limit=_MOST_TRACES, accumulated_recompile_limit=_MOST_TRACES
        ),
        # Otherwise axes that happen to be equal are taken to be so always.
        shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
    ):
        out: Tensor = (_fused if on_gpu else _traced)(
            q, k, v, scalars, enough(slopes.repeat(sequences)), enough(padding)
        )
    return out[:rows, 0, :queries, : piece.v.shape[-1]].view(sequences, heads, queries, -1)


def _compile(q: Tensor, v: Tensor) -> None:
    """Compile while planning, when a missing compiler only passes the call on."""
    kind = q.device, q.dtype, _padded_size(q, v, q)
    if kind not in _compiled:
        spans.require_no_capture(q)
        zeros = q.new_zeros(1, 1, 1, kind[-1])
        with torch.autocast("cuda", enabled=False):
            _attend(Piece(zeros, zeros, zeros, 0, 0, 0, None, None), 1, 0, None)
        _compiled.add(kind)


def detour(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> str:
    """Say what keeps the call from going straight to the kernel."""
    return "it would copy and pad q, k and v"


def plan(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Callable[..., Tensor]:
    """Return the function for each layer."""

    def attend(piece: Piece) -> Tensor:
        softcap, slopes = options.get("softcap", 0.0), options.get("alibi_slopes")
        return _attend(piece, options["scale"], softcap, slopes)

    if q.is_cuda:
        spans.require_grid_for(spans.Call(q, k, options).batch * q.shape[-2], "heads in all")
        _compile(q, v)
    if padded.is_needed(q, options):
        return padded.plan(attend, q, k, options)
    return lambda q, k, v: attend_in_pieces(attend, q, k, v, options)
