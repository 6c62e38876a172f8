"""The image tokens of a step, which see each other whatever their order."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Image:
    """Those of an image's tokens that are queries of this step."""

    request: int
    rows: slice  # Among the step's tokens.
    end: int  # The key after them.


@dataclass(frozen=True)
class Images:
    """Each tensor is `[requests, n, 2]`, and holds half-open ranges of keys."""

    whole: Tensor
    # For layers whose window still hides an image's far tokens. Ranges begin at the step's first
    # query, so they are right for images that fit the window. Others have to be done again.
    from_queries: Tensor
    listed: list[Image]


class ImageBuffer:
    """A decoding step's ranges always lie at one address, where its graph finds them."""

    def __init__(self, most_requests: int, most_queries: int, device: torch.device) -> None:
        self._buffer = torch.zeros(
            2, most_requests, most_queries, 2, dtype=torch.int32, device=device
        )
        self._is_empty = True

    def fill(self, step: Any) -> Images:
        listed, ranges = _seen_by_queries(step)
        requests = len(step.seq_lens)
        most = max(map(len, ranges.values()), default=0)
        width = max(most, self._buffer.shape[2])
        # A step with more ranges than a decoding one has queries is never replayed.
        kept = width == self._buffer.shape[2] and requests <= self._buffer.shape[1]
        both = self._buffer if kept else self._buffer.new_zeros(2, requests, width, 2)
        if ranges or (kept and not self._is_empty):
            host = np.zeros(both.shape, np.int32)
            for request, own in ranges.items():
                host[:, request, : len(own)] = np.swapaxes(own, 0, 1)
            source = torch.from_numpy(host)
            both.copy_(source.pin_memory() if both.is_cuda else source, non_blocking=True)
        if kept:
            self._is_empty = not ranges
        return Images(both[0, :requests], both[1, :requests], listed)


def _seen_by_queries(step: Any) -> tuple[list[Image], dict[int, list[Any]]]:
    """The images that hold a query, and for each request their two forms of range."""
    listed: list[Image] = []
    ranges: dict[int, list[Any]] = {}
    for request, images in (step.mm_req_doc_ranges or {}).items():
        if not images:
            continue
        first_row, end_row = step.query_start_loc_cpu[request : request + 2].tolist()
        keys = int(step.seq_lens_cpu_upper_bound[request])
        cached = keys - (end_row - first_row)
        for first, last in images:  # Both are included.
            begin, end = max(first, cached), min(last + 1, keys)
            if begin < end:
                rows = slice(first_row + begin - cached, first_row + end - cached)
                listed.append(Image(request, rows, end))
                ranges.setdefault(request, []).append([(first, end), (begin, end)])
    return listed, ranges
