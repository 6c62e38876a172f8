"""Attention on a cache that the same call may append to."""

from typing import Any

import torch
from torch import Tensor

from regard import _core
from regard._api import _is_traced, attention, rotary, write_kv
from regard.flash_attn._arguments import (
    DENSE,
    PAGED,
    Window,
    check_axes,
    check_indices,
    heads_first,
    score_options,
)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Append k and v, if given, to the caches in place, and attend on the caches.

    Args:
        q: `[batch, tokens, heads, size]`.
        k_cache: `[rows, capacity, kv_heads, size]`, or `[blocks, block_size, kv_heads, size]` with
            `block_table`.
        v_cache: Likewise.
        k: `[batch, new_tokens, kv_heads, size]`, stored from `cache_seqlens` on.
        v: Likewise.
        rotary_cos: `[positions, rotary_size / 2]`. Turns k from position `cache_seqlens` on; q
            likewise if causal or windowed, and otherwise all of q by that one position.
        rotary_sin: Likewise.
        cache_seqlens: Where each sequence's cached keys end, counting `cache_leftpad`; by default
            at the capacity.
        cache_batch_idx: `[batch]`: each sequence's row of a cache that is not paged.
        cache_leftpad: `[batch]`: where each sequence starts in such a row.
        block_table: `[batch, blocks]`.
        softmax_scale: By default `size ** -0.5`.
        causal: The last query lines up with the last key.
        window_size: `(left, right)`; -1 is unbounded.
        softcap: 0 means no cap.
        rotary_interleaved: Pairs are neighbours, not half of `rotary_size` apart.
        alibi_slopes: `[heads]` or `[batch, heads]`.
        num_splits: 0 lets the backend split the keys, and 1 means `batch_invariant`.
        return_softmax_lse: Return `(out, lse)`, where `lse` is `[batch, heads, tokens]`.
    """
    check_axes("q", q, DENSE)
    check_axes("k_cache", k_cache, DENSE if block_table is None else PAGED)
    check_axes("v_cache", v_cache, (*k_cache.shape[:3], "size"))
    batch = q.shape[0]
    if num_splits not in (0, 1):
        raise ValueError(f"num_splits is {num_splits}, but the backend picks it; pass 0, or 1")
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options.update(batch_invariant=num_splits == 1, return_lse=return_softmax_lse)

    table = _block_table(q, k_cache, block_table, cache_batch_idx, cache_leftpad)
    capacity = k_cache.shape[1] * (1 if table is None else table.shape[1])
    _check_new_tokens(q, k, v, rotary_cos, rotary_sin, cache_seqlens)
    added = 0 if k is None else k.shape[1]
    ends = _cached_ends(q, capacity if cache_seqlens is None else cache_seqlens, capacity - added)
    if cache_leftpad is not None:
        check_indices("cache_leftpad", cache_leftpad, (batch,), q)
        _check_range("cache_leftpad", cache_leftpad, ends, "cache_seqlens")

    advances = causal or tuple(options["window"]) != (-1, -1)
    is_step = cache_leftpad is None and _is_a_step(q, k, rotary_cos, capacity, advances=advances)
    if is_step and k is not None and v is not None:
        if table is None:
            k_cache, v_cache = k_cache[:batch], v_cache[:batch]
        options.update(block_table=table, seq_lens=torch.empty_like(ends))
        tables = rotary_cos, rotary_sin, rotary_interleaved and rotary_cos is not None
        result = _core.step(q, k_cache, v_cache, k, v, *tables, ends, options)
        return (result[0], heads_first(result[1])) if return_softmax_lse else result

    if k is not None and v is not None:
        positions = ends[:, None] + torch.arange(added, device=q.device)
        if rotary_cos is not None and rotary_sin is not None:
            steps = torch.arange(q.shape[1], device=q.device)
            turning = rotary_cos, rotary_sin, rotary_interleaved, capacity
            q = _rotate(q, ends[:, None] + steps * int(advances), *turning)
            k = _rotate(k, positions, *turning)
        slots = _slots(positions, table, k_cache, capacity)
        write_kv(k.flatten(0, 1), v.flatten(0, 1), k_cache, v_cache, slots.flatten())
        ends = ends + added

    if cache_leftpad is not None:
        # Paged keys start at 0, so chosen rows that start later are copied out.
        rows = slice(batch) if cache_batch_idx is None else cache_batch_idx
        k_cache, v_cache = k_cache[rows], v_cache[rows]
        options.update(seq_starts=cache_leftpad, seq_lens=ends - cache_leftpad)
    elif table is not None:
        options.update(block_table=table, seq_lens=ends)
    else:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
        options.update(seq_lens=None if cache_seqlens is None else ends)
    result = attention(q, k_cache, v_cache, **options)
    return (result[0], heads_first(result[1])) if return_softmax_lse else result


def _is_a_step(
    q: Tensor, k: Tensor | None, cos: Tensor | None, capacity: int, *, advances: bool
) -> bool:
    """Whether each query brings one key and turns as that key does, by tables that cover the cache.

    Tracing sees only operators, so it takes the separate ones.
    """
    if _is_traced(q) or k is None or q.numel() == 0:
        return False
    if (k.shape[1], k.dtype) != (q.shape[1], q.dtype):
        return False
    return cos is None or (cos.shape[0] >= capacity and (advances or q.shape[1] == 1))


def _check_range(name: str, values: Tensor, most: int | Tensor, limit: str) -> None:
    """Only where the values can be read without a wait, or a break in a traced graph."""
    if values.is_cpu and not torch.compiler.is_compiling():
        wrong = ((values < 0) | (values > most)).nonzero()
        if len(wrong) > 0:
            place = wrong[0].tolist()
            bound = most if isinstance(most, int) else int(most[tuple(place)])
            value = int(values[tuple(place)])
            raise ValueError(f"{name}{place} is {value}; it must be 0 to {bound}, {limit}")


def _block_table(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
) -> Tensor | None:
    """A cache whose rows are chosen by index is a paged one, with one block for a sequence."""
    batch, rows = q.shape[0], k_cache.shape[0]
    if block_table is not None:
        if cache_batch_idx is not None or cache_leftpad is not None:
            name = "cache_leftpad" if cache_batch_idx is None else "cache_batch_idx"
            raise ValueError(f"{name} was given, but so was block_table")
        check_indices("block_table", block_table, (batch, "blocks"), q)
        return block_table
    if cache_batch_idx is not None:
        check_indices("cache_batch_idx", cache_batch_idx, (batch,), q)
        _check_range("cache_batch_idx", cache_batch_idx, rows - 1, "the last row of k_cache")
        return cache_batch_idx[:, None]
    if rows < batch:
        raise ValueError(f"k_cache has {rows} rows, but q has a batch of {batch}")
    return None


def _check_new_tokens(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    cache_seqlens: int | Tensor | None,
) -> None:
    for name, value, partner, needed in (
        ("k", k, "v", v),
        ("v", v, "k", k),
        ("k", k, "cache_seqlens", cache_seqlens),
        ("rotary_cos", rotary_cos, "rotary_sin", rotary_sin),
        ("rotary_sin", rotary_sin, "rotary_cos", rotary_cos),
        ("rotary_cos", rotary_cos, "k", k),
    ):
        if value is not None and needed is None:
            raise ValueError(f"{name} was given without {partner}")
    if k is not None and v is not None:
        check_axes("k", k, (q.shape[0], *DENSE[1:]))
        check_axes("v", v, (*k.shape[:3], "size"))
    if rotary_cos is not None and rotary_sin is not None:
        check_axes("rotary_cos", rotary_cos, ("positions", "rotary_size / 2"))
        check_axes("rotary_sin", rotary_sin, tuple(rotary_cos.shape))


def _cached_ends(q: Tensor, cache_seqlens: int | Tensor, room: int) -> Tensor:
    if isinstance(cache_seqlens, (int, torch.SymInt)):
        cache_seqlens = q.new_full(q.shape[:1], cache_seqlens, dtype=torch.int64)
    check_indices("cache_seqlens", cache_seqlens, (q.shape[0],), q)
    _check_range("cache_seqlens", cache_seqlens, room, "the cache's capacity less the new tokens")
    return cache_seqlens


def _rotate(
    x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, capacity: int
) -> Tensor:
    _check_range("the rotary position", positions, cos.shape[0] - 1, "the last row of rotary_cos")
    # A token outside the cache is not stored, so any row will do for it. Tables that are too short
    # for a token inside it still fail.
    positions = positions.clamp(0, max(capacity, cos.shape[0]) - 1)
    cos, sin = (torch.nn.functional.embedding(positions, table) for table in (cos, sin))
    size = 2 * cos.shape[-1]
    return rotary(x, x[:, :, :0], cos, sin, interleaved=interleaved, rotary_size=size)[0]


def _slots(positions: Tensor, table: Tensor | None, cache: Tensor, capacity: int) -> Tensor:
    """A position outside its sequence gets a slot outside the cache, not another sequence's."""
    blocks, block_size = cache.shape[:2]
    inside = positions.clamp(0, capacity - 1)
    if table is None:
        block = torch.arange(positions.shape[0], device=positions.device)[:, None]
    else:
        block = table.gather(1, inside // block_size).long()
    slots = block * block_size + inside % block_size
    return slots.where((inside == positions) & (block >= 0), blocks * block_size)
