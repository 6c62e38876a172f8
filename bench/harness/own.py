"""Regard's call on a case, through the public API alone."""

from typing import Any

from torch import Tensor

import regard
from harness import masks
from harness.call import Call, Refused
from harness.case import Case


def arguments(case: Case, dense: bool = False) -> tuple[list[Tensor], dict[str, Any]]:
    """q, k and v, and the options of `regard.plan`."""
    row, arrays = case.row, [case.q, case.k, case.v]
    options: dict[str, Any] = {
        "attn_type": row.type,
        "scale": case.scale,
        "window": tuple(row.window),
        "softcap": row.softcap,
        "sinks": case.sinks,
        "alibi_slopes": case.alibi_slopes,
        "indices": case.indices,
        "batch_invariant": row.batch_invariant,
        "max_seqlen_q": case.max_q,
        "max_seqlen_k": case.max_k,
    }
    if case.block_table is not None:
        options["max_seqlen_k"] = case.block_table.shape[1] * row.block_size
        options |= {"block_table": case.block_table, "seq_lens": case.seq_lens}
        options["cu_seqlens_q"] = case.cu_seqlens_q
    elif case.mask is None and not dense:
        options |= {"cu_seqlens_q": case.cu_seqlens_q, "cu_seqlens_k": case.cu_seqlens_k}
    else:  # As the models that have such masks give them.
        arrays = case.dense()

    if row.mask == "blocks":
        options |= {"block_mask": case.mask, "block_mask_size": (masks.BLOCK, masks.BLOCK)}
    else:
        options["mask"] = case.mask
    return arrays, options


def regard_call(case: Case, backend: str | None = None, dense: bool = False) -> Call:
    """That backend, or the one that Regard chooses, with its plan made and prepared ahead."""
    arrays, options = arguments(case, dense)
    if lacking := sorted(options.keys() - regard.Options.__annotations__.keys()):
        raise Refused(f"it has no option {lacking[0]}")
    # A vision call only steers selection, and gives some backends' names another meaning.
    vision = case.row.vision and backend is None
    try:
        plan = regard.plan(*arrays, backend=backend, vision=vision, **options)
    except regard.Unsupported as refusal:
        rejected = refusal.selection.rejected
        raise Refused("; ".join(f"{name}: {why[0]}" for name, why in rejected.items())) from None
    if hasattr(plan, "prepare"):  # A build that this one is timed against may be older.
        plan.prepare()
    return Call(lambda: plan(*arrays), f"{plan.backend}: {plan.description}")
