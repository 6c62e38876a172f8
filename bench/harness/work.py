"""The least work that a case asks for, and the time that an H100 needs for it."""

import torch

from harness.case import Case

# An H100's measured rates: of a bfloat16 matrix product, and of a copy.
OPERATIONS_PER_MICROSECOND = 800e6
BYTES_PER_MICROSECOND = 3e6


def operations(case: Case) -> float:
    """Both products, on the keys that each query sees."""
    row = case.row
    pairs = float(case.spans[1].clamp(max=row.top_k or case.max_k).sum())
    if row.mask == "tree":  # It hides all that causality does.
        pairs = min(pairs, int(case.mask.count_nonzero()))
    elif case.mask is not None and case.mask.dtype == torch.bool:
        pairs *= int(case.mask.count_nonzero()) / case.mask.numel()
    return 2 * pairs * row.heads * (row.head_size + case.value_size)


def bytes_moved(case: Case) -> int:
    """The queries, the result, the mask, and once each key and value that some query sees."""
    row = case.row
    keys = torch.tensor(case.k_lens) - case.spans[0][case.q_starts[:-1]]
    if row.top_k:
        keys = keys.minimum(row.top_k * torch.tensor(case.q_lens))
    elif row.shared_prefix:
        groups, prefix = row.shared_prefix
        keys[groups:] = keys.minimum(torch.tensor(case.k_lens) - prefix)[groups:]
    key_bytes = (row.head_size + (0 if row.mla else case.value_size)) * case.k.element_size()
    query_bytes = (row.head_size + case.value_size) * case.q.element_size()
    moved = int(keys.sum()) * row.kv_heads * key_bytes + len(case.q) * row.heads * query_bytes
    return moved + (0 if case.mask is None else case.mask.nbytes)


def floor(case: Case) -> float:
    """Microseconds for the arithmetic or for the traffic, whichever takes longer."""
    return max(
        operations(case) / OPERATIONS_PER_MICROSECOND, bytes_moved(case) / BYTES_PER_MICROSECOND
    )
