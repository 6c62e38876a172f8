"""Queries sharded as well: they stay where they are, and the keys that they see travel."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from regard._api import merge
from regard._options import Options
from regard.distributed._call import Call, Lengths
from regard.distributed._pieces import Piece, piece
from regard.distributed._shard import Shard

if TYPE_CHECKING:
    from typing_extensions import Unpack


def prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    return_lse: bool = False,
    **options: Unpack[Options],
) -> Any:
    """Attend with this rank's share of the queries, over the keys of all ranks.

    Every rank of the group calls it, and each gets the result for its own queries. A sequence's
    queries, like its keys, are its shards in rank order; the cuts need not be the same.

    Args:
        q: This rank's queries: dense or ragged.
        k: This rank's keys: dense, ragged or paged.
        v: This rank's values.
        group: By default, all processes.
        return_lse: Return `(out, lse)`.
        **options: As for `decode`.
    """
    call = Call(q, k, v, group, return_lse, dict(options))
    with torch.no_grad():
        lengths = call.exchange_lengths(same_queries=False)
        shard, counts = call.shard, lengths[call.rank].queries
        out, lse = shard.attend_to_no_keys(call.options.get("sinks"))
        if not counts:
            return call.deliver(out, lse)
        packed_q, total, total_lse = (
            _pack([shard.query_rows(x, index) for index in range(len(counts))])
            for x in (q, out, lse)
        )
        # Rounding the running result to 16 bits would add an error for every rank.
        total = total.to(torch.promote_types(q.dtype, torch.float32))

        for arrived in _arrivals(call, lengths):
            layout = _ragged("q", counts) | _ragged("k", [x.keys for x in arrived.pieces])
            visit = Shard(packed_q, arrived.k.to(q.device), arrived.v.to(q.device), layout)
            part, part_lse = visit.attend([x.packed() for x in arrived.pieces], call.scoring)
            total, total_lse = merge([total, part.to(total.dtype)], [total_lse, part_lse])

        for result, packed in ((out, total), (lse, total_lse)):
            for index, rows in enumerate(packed.split_with_sizes(counts)):
                shard.query_rows(result, index).copy_(rows)
    return call.deliver(out, lse)


def _ragged(side: str, lengths: list[int]) -> dict[str, Any]:
    return {f"cu_seqlens_{side}": [0, *accumulate(lengths)], f"max_seqlen_{side}": max(lengths)}


def _pack(sequences: list[Tensor]) -> Tensor:
    return sequences[0] if len(sequences) == 1 else torch.cat(sequences)


def _pieces(call: Call, lengths: list[Lengths], reader: int, owner: int) -> list[Piece]:
    """What one rank's queries see of another's keys. Both ranks work it out, and so agree."""
    return [
        piece(
            call.window,
            queries,
            lengths[owner].keys[sequence],
            shift=sum(later.keys[sequence] for later in lengths[owner + 1 :])
            - sum(later.queries[sequence] for later in lengths[reader + 1 :]),
        )
        for sequence, queries in enumerate(lengths[reader].queries)
    ]


def _seen(shard: Shard, pieces: list[Piece]) -> list[Tensor]:
    """The pieces' keys and their values, packed."""
    return [
        _pack([shard.key_rows(tensor, index, x) for index, x in enumerate(pieces)])
        for tensor in (shard.k, shard.v)
    ]


@dataclass(frozen=True)
class _Arrival:
    """Packed keys and values of one rank, which may be read once `transfers` have finished."""

    pieces: list[Piece]
    k: Tensor
    v: Tensor
    transfers: list[dist.Work]


def _swap(call: Call, lengths: list[Lengths], distance: int) -> _Arrival:
    """Start to send to the rank `distance` later, and to receive from the one as much earlier."""
    reader, owner = (call.rank + distance) % call.ranks, (call.rank - distance) % call.ranks
    shard, pieces = call.shard, _pieces(call, lengths, call.rank, owner)
    count = sum(x.keys for x in pieces)
    incoming = [x.new_empty((count, *x.shape[-2:]), device=call.wire) for x in (shard.k, shard.v)]
    outgoing = [x.to(call.wire) for x in _seen(shard, _pieces(call, lengths, reader, call.rank))]
    # As bytes, because not every transport knows every dtype.
    operations = [
        dist.P2POp(
            start,
            tensor.contiguous().view(-1).view(torch.uint8),
            group=call.group,
            tag=tag,
            group_peer=peer,
        )
        for start, tensors, peer in ((dist.isend, outgoing, reader), (dist.irecv, incoming, owner))
        for tag, tensor in enumerate(tensors)
        if len(tensor) > 0
    ]
    transfers = dist.batch_isend_irecv(operations) if operations else []
    return _Arrival(pieces, incoming[0], incoming[1], transfers)


def _arrivals(call: Call, lengths: list[Lengths]) -> Iterator[_Arrival]:
    """The keys that this rank sees, rank by rank. The next travel while the caller computes."""
    pieces = _pieces(call, lengths, call.rank, call.rank)
    k, v = _seen(call.shard, pieces)
    current = _Arrival(pieces, k, v, [])
    for distance in range(1, call.ranks):
        following = _swap(call, lengths, distance)
        if len(current.k) > 0:
            yield current
        for transfer in following.transfers:
            transfer.wait()
        current = following
    if len(current.k) > 0:
        yield current
