"""Turns blocks of tokens that see each other, such as a decoder's images, into `prefix_ranges`."""

from collections import Counter
from itertools import groupby


def block_ranges(
    ids: list[int], keys: range, queries: range, longest: int | None
) -> list[tuple[int, int]] | None:
    """One row's ranges, counted from its first real key, or None if ranges cannot say it.

    `ids` has a block for each key, negative for none. `keys` are the real ones, `queries` is where
    the queries stand among them, and a block longer than `longest` is cut by a window.
    """
    ranges = []
    ids = ids[keys.start : keys.stop]
    sizes = Counter(ids)
    stop = keys.start
    for block, run in groupby(ids):
        start, stop = stop, stop + len(list(run))
        if block < 0 or sizes[block] == 1 or stop <= queries.start or start >= queries.stop:
            continue
        is_whole = stop - start == sizes[block] and stop <= queries.stop
        if not is_whole or (longest is not None and stop - start > longest):
            return None
        ranges.append((start - keys.start, stop - keys.start))
    return ranges
