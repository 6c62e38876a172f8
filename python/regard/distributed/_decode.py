"""The same queries on every rank: keys stay where they are, and partial results travel."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from regard._api import attention, merge
from regard._options import Options
from regard.distributed._call import Call
from regard.distributed._pieces import piece

if TYPE_CHECKING:
    from typing_extensions import Unpack

_ALIGNMENT = 16  # Of each array in a message, in bytes; it suits every dtype and vector loads.


def decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    return_lse: bool = False,
    **options: Unpack[Options],
) -> Any:
    """Attend with the same queries on every rank, over the keys of all ranks.

    Every rank of the group calls it, and each gets the whole result, with the same bits.

    Args:
        q: The same on every rank; dense or ragged, with any number of tokens for a sequence.
        k: This rank's keys: dense, ragged or paged.
        v: This rank's values.
        group: By default, all processes.
        return_lse: Return `(out, lse)`.
        **options: Those of `regard.attention`, apart from `alibi_slopes`, masks, `indices`,
            `prefix_ranges`, `batch_invariant` and `out`. Lengths, offsets and block tables
            describe this rank's arrays; `causal`, `window` and `sinks` apply to whole sequences.
    """
    call = Call(q, k, v, group, return_lse, dict(options))
    with torch.no_grad():
        sinks = call.options.get("sinks")
        mine = _own_part(call)
        parts = [] if sinks is None else [call.shard.attend_to_no_keys(sinks)]
        outs, lses = zip(*parts, *_gather_parts(call, *mine), strict=True)
        out, lse = merge(outs, lses)
    return call.deliver(out, lse)


def _sees_every_key(call: Call) -> bool:
    """Then positions do not matter. This must come out the same on every rank."""
    q = call.shard.q
    single = (q.ndim > 2 and q.shape[-3] == 1) or call.options.get("max_seqlen_q") == 1
    return call.options.get("window", (-1, -1)) in ((-1, -1), [-1, -1]) and (
        single or not call.causal
    )


def _own_part(call: Call) -> tuple[Tensor, Tensor]:
    shard = call.shard
    if _sees_every_key(call):
        options: dict[str, Any] = call.options | {"sinks": None}
        return attention(shard.q, shard.k, shard.v, return_lse=True, **options)
    mine, *later = call.exchange_lengths(same_queries=True)[call.rank :]
    pieces = [
        piece(call.window, queries, keys, shift=sum(other.keys[sequence] for other in later))
        for sequence, (queries, keys) in enumerate(zip(mine.queries, mine.keys, strict=True))
    ]
    return shard.attend(pieces, call.scoring)


def _gather_parts(call: Call, out: Tensor, lse: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Both arrays go in one message, since latency is most of a small collective's time."""
    out_bytes, lse_bytes = (-(-x.nbytes // _ALIGNMENT) * _ALIGNMENT for x in (out, lse))

    def arrays(message: Tensor) -> tuple[Tensor, Tensor]:
        return (
            message[: out.nbytes].view(out.dtype).view(out.shape),
            message[out_bytes:][: lse.nbytes].view(lse.dtype).view(lse.shape),
        )

    mine = out.new_zeros(out_bytes + lse_bytes, dtype=torch.uint8, device=call.wire)
    for place, array in zip(arrays(mine), (out, lse), strict=True):
        place.copy_(array)
    everyone = mine.new_empty((call.ranks, len(mine)))
    dist.all_gather_into_tensor(everyone.view(-1), mine, call.group)
    return (
        [arrays(message) for message in everyone.to(out.device)] if len(mine) > 0 else [(out, lse)]
    )
