"""FlashInfer's FlashAttention-2 kernel, for forced calls that its direct entry points cannot take.

Unpaged keys are pages of one token.

FlashInfer schedules on the host, from lengths that Regard reads only on the device. So it is
planned for a fixed number of requests of one query tile each, which no length can outgrow, and at
each run the batch is cut into such requests on the device. That takes two things for granted
which its source shows but its interface does not promise, hence the check of its version:

- With keys unsplit, the kernel reads every length from the index arrays, and writes request r's
  result from row r × the planned length.
- A request's pages start at its `indptr`, and its length is worked out as
  (next `indptr` - `indptr` - 1) × page size + `last_page_len`, or 0 if the two `indptr` are equal.
"""

import copy
import math
from typing import Any, NamedTuple

import flashinfer
import torch
from torch import Tensor

from regard._adapters import once, spans
from regard._adapters.spans import Call, Result
from regard._reports import Declined

# Its query tiles hold this many pairs of a token and a head that share a KV head.
_SMALLEST_TILE, _LARGEST_TILE = 16, 128
# Decoding splits keys until there are about this many thread blocks.
_ENOUGH_BLOCKS = 256
_LEAST_KEYS_IN_A_PART = 256
# A window that hides nothing lets one compiled module serve layers with and without one.
_NO_WINDOW = 2**30
# It keeps offsets into q and into the page list in 32 bits.
_MOST_OFFSET = 2**31 - 1


class Schedule(NamedTuple):
    """All that one of FlashInfer's plans depends on: `requests` of `rows` queries each."""

    device: torch.device
    dtype: torch.dtype
    requests: int
    rows: int
    heads: int
    kv_heads: int
    size: int
    page_size: int
    causal: bool
    left: int


class Requests(NamedTuple):
    """Where each request's queries and keys start, and how many it has."""

    first_query: Tensor
    queries: Tensor
    first_page: Tensor
    keys: Tensor


def _planned(schedule: Schedule) -> Any:
    requests, rows, page_size = schedule.requests, schedule.rows, schedule.page_size

    def zeros(*shape: int, dtype: torch.dtype = schedule.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=schedule.device)

    no_workspace = zeros(16, dtype=torch.uint8)
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(no_workspace, "NHD", backend="fa2")
    # Three int32 for each tile and one for each request, in place of its default of 8 MB.
    tiles = requests * math.ceil(rows * schedule.heads / schedule.kv_heads / _SMALLEST_TILE)
    wrapper.reset_workspace_buffer(no_workspace, zeros(16 * tiles + 256, dtype=torch.uint8))
    steps, pages = (
        torch.arange(requests + 1, dtype=torch.int32, device="cpu"),
        -(-rows // page_size),
    )
    wrapper.plan(
        steps * rows,
        steps * pages,
        zeros(requests * pages, dtype=torch.int32),
        torch.full_like(steps[1:], page_size),
        schedule.heads,
        schedule.kv_heads,
        schedule.size,
        page_size,
        causal=schedule.causal,
        sm_scale=1.0,
        window_left=schedule.left,
        q_data_type=schedule.dtype,
        disable_split_kv=True,
    )
    # Its first run loads the kernel and uploads a table, which a capture would not allow.
    cache = zeros(1, page_size, schedule.kv_heads, schedule.size)
    wrapper.run(zeros(requests * rows, schedule.heads, schedule.size), (cache, cache))
    if cache.is_cuda:
        torch.cuda.current_stream().synchronize()
    # The uploads are over. Every copy of the wrapper would poll these when it is deleted.
    wrapper._pin_memory_copy_events = []
    return wrapper


def _rounded_up(count: int, bits: int) -> int:
    """Return the least number from `count` that has at most so many significant bits."""
    step = 1 << max(count.bit_length() - bits, 0)
    return -(-count // step) * step


def _pages(
    call: Call, k: Tensor, v: Tensor, starts: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return k and v as pages, one list of page numbers, and each sequence's place in that."""
    sequence = call.arange(call.batch)
    if call.table is not None:
        pages, starts = call.table.clamp(0, len(k) - 1), sequence * call.table.shape[1]
    else:
        pages, dense = call.arange(call.k_tokens), k.dim() == 4
        k, v, pitch = spans.by_token(k, v)
        k, v = k[:, None], v[:, None]
        if dense:
            pages, starts = pages + pitch * sequence[:, None], starts + sequence * call.k_tokens
    # Unequal strides would compile another module in the middle of a run.
    if k.stride() != v.stride() or max(k.stride()) > _MOST_OFFSET:
        k, v = (array.clone(memory_format=torch.contiguous_format) for array in (k, v))
    return k, v, pages.int().flatten(), starts


def _split(requests: Requests, parts: int, page_size: int) -> Requests:
    """Share each request's keys among `parts` requests, in whole pages."""
    first_query, queries, first_page, keys = (array[:, None] for array in requests)
    share = -(-keys // (parts * page_size))
    skipped = share * torch.arange(parts, device=keys.device)
    keys = (keys - skipped * page_size).clamp(min=0).minimum(share * page_size)
    arrays = first_query, queries, first_page + skipped, keys
    return Requests(*(array.expand_as(keys).flatten() for array in arrays))


def _merged(out: Tensor, lse: Tensor, parts: int) -> tuple[Tensor, Tensor]:
    out, lse = out.view(-1, parts, *out.shape[1:]), lse.view(-1, parts, lse.shape[1])
    weights = lse.softmax(1)[..., None]
    return (out * weights).sum(1).to(out.dtype), lse.logsumexp(1)


class Tiled:
    """A plan. The first of its dtype and head size may compile."""

    def __init__(self, call: Call, q: Tensor, k: Tensor) -> None:
        causal = call.right == 0
        if not causal and (call.left, call.right) != (None, None):
            raise Declined(f"window is {call.options['window']}; it has only causal windows")
        heads, kv_heads, size = q.shape[-2], k.shape[-2], q.shape[-1]
        group, tokens = heads // kv_heads, math.prod(q.shape[:-2])
        rows = max(_rounded_up(-(-tokens // call.batch), 1), _SMALLEST_TILE // group)
        rows = min(rows, max(_LARGEST_TILE // group, 1), _rounded_up(call.most_queries, 1))
        tiles = min(call.batch * -(-call.most_queries // rows), call.batch + tokens // rows)
        self.tiles, self.parts = _rounded_up(tiles, 3), 1
        # The kernel would align a causal mask or a window with the end of each part.
        if call.most_queries == 1 and call.left is None:
            parts = min(
                _ENOUGH_BLOCKS // (tiles * kv_heads), call.most_keys // _LEAST_KEYS_IN_A_PART
            )
            self.parts = _rounded_up(max(parts, 1), 1)
        requests = self.tiles * self.parts
        keys = call.k_tokens * (1 if k.dim() == 3 else call.batch)
        if max(requests * rows * heads * size, 2 * keys) > _MOST_OFFSET:
            raise Declined("the batch is too large for its 32-bit offsets")
        self.call, (self.sign, self.scale) = call, spans.positive_scale(call.options["scale"])
        page_size = 1 if call.table is None else k.shape[1]
        left = _NO_WINDOW if call.left is None else call.left
        self.schedule = Schedule(
            q.device, q.dtype, requests, rows, heads, kv_heads, size, page_size, causal, left
        )
        # A captured graph may read it, so it is kept. `_rounded_up` keeps the schedules few.
        kernel = "fa2", q.dtype, size
        self.wrapper = once.built(q, kernel, _planned, self.schedule)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Result:
        """Run one layer."""
        call, rows = self.call, self.schedule.rows
        (q_starts, q_lengths), (k_starts, k_lengths) = call.queries(), call.keys()
        k, v, pages, first_pages = _pages(call, k, v, k_starts)
        # Queries that see no key are left out: it masks wrongly if they outnumber the keys.
        seeing = (
            q_lengths.minimum(k_lengths) if self.schedule.causal else q_lengths * (k_lengths > 0)
        )
        queries = spans.Spans(q_starts + q_lengths - seeing, seeing)
        counts = -(-seeing // rows)
        requests, first_tiles = self._cut(queries, counts, first_pages, k_lengths)
        if self.parts > 1:
            requests = _split(requests, self.parts, self.schedule.page_size)
        out, lse = self._run(q.flatten(0, -3), k, v, pages, requests)
        if self.parts > 1:
            out, lse = _merged(out, lse, self.parts)

        sequence, place, padding = call.rows(queries)
        source = (first_tiles[sequence] * rows + place).clamp(0, len(out) - 1)
        out = out[source].masked_fill_(padding[..., None, None], 0)
        if call.options.get("return_lse"):
            return out, lse[source].masked_fill_(padding[..., None], -math.inf)
        return out

    def _cut(
        self, queries: spans.Spans, counts: Tensor, first_pages: Tensor, k_lengths: Tensor
    ) -> tuple[Requests, Tensor]:
        """Return a request for each tile, and each sequence's first. Spare tiles are empty."""
        call, schedule = self.call, self.schedule
        tile, ends = call.arange(self.tiles), counts.cumsum(0)
        first_tiles = ends - counts
        sequence = torch.searchsorted(ends, tile, right=True).clamp(max=call.batch - 1)
        before = (tile - first_tiles[sequence]) * schedule.rows
        remaining = queries.lengths[sequence] - before
        count = remaining.clamp(0, schedule.rows)
        first_query = queries.starts[sequence] + before
        if not call.ragged:
            first_query += sequence * call.q_tokens
        keys, first_page = k_lengths[sequence], first_pages[sequence]
        if schedule.causal:
            keys = keys - (remaining - count)
        if call.left is not None:
            unseen = (keys - count - call.left).clamp(min=0) // schedule.page_size
            keys, first_page = keys - unseen * schedule.page_size, first_page + unseen
        return Requests(first_query, count, first_page, keys * (count > 0)), first_tiles

    def _run(
        self, q: Tensor, k: Tensor, v: Tensor, pages: Tensor, requests: Requests
    ) -> tuple[Tensor, Tensor]:
        """Return `rows` rows for each request, and their natural log-sum-exp."""
        call, schedule = self.call, self.schedule
        q_offsets = torch.nn.functional.pad(requests.queries.cumsum(0), (1, 0))
        row = call.arange(schedule.requests * schedule.rows)
        owner = torch.searchsorted(q_offsets[1:-1], row, right=True)
        q = q[(row + (requests.first_query - q_offsets[:-1])[owner]).clamp(0, len(q) - 1)]

        # Requests share the page list. They take turns between two copies of it, so that no two
        # neighbours start at one place, and `last_page_len` makes up the true length.
        starts = requests.first_page.clamp(max=len(pages) - 1)
        starts[1::2] += len(pages)
        indptr = torch.nn.functional.pad(starts, (0, 1), value=2 * len(pages))
        last_page_len = requests.keys - (indptr.diff() - 1) * schedule.page_size

        # A copy keeps runs on different streams apart; they share only the fixed schedule.
        wrapper = copy.copy(self.wrapper)
        wrapper._qo_indptr_buf = q_offsets.int()
        wrapper._paged_kv_indptr_buf = indptr.int()
        wrapper._paged_kv_indices_buf = pages.repeat(2)
        wrapper._paged_kv_last_page_len_buf = last_page_len.int()
        q = q.contiguous() if self.sign == 1 else q.contiguous() * self.sign
        # If launched early, the kernel would read the index arrays before they are written.
        out, lse = wrapper.run(q, (k, v), q_scale=self.scale, return_lse=True, enable_pdl=False)
        return out, lse * math.log(2)
