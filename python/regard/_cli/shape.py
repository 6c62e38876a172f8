"""A workload that is given by flags, and a workload in words."""

import argparse
import re
from typing import Any

from regard._workloads import ENGINE_CONTEXT, MOST_QUERIES_IN_A_STEP, Workload

_NO_LENGTHS = "the shape has no lengths; give --q-len or --seqs"
_COUNT: dict[str, Any] = {"type": int, "metavar": "N"}
_SWITCH: dict[str, Any] = {"action": "store_true"}


def _sequences(text: str) -> tuple[int, int, int]:
    if not re.fullmatch(r"[0-9]+(x[0-9]+){1,2}", text):
        raise argparse.ArgumentTypeError(f"'{text}' is not COUNTxTOKENS or COUNTxQUERIESxKEYS")
    count, *lengths = map(int, text.split("x"))
    return count, lengths[0], lengths[-1]


def _pair(first: str, second: str) -> dict[str, Any]:
    return {"type": int, "nargs": 2, "metavar": (first, second)}


# Each flag, the field of `Workload` that it sets, and its form. Those that `regard explain` has too
# are spelt as there. `batch`, `q_len` and `kv_len` become `seqs`.
_FLAGS: list[tuple[str, str, dict[str, Any], str]] = [
    ("--head-size", "head_size", _COUNT, "required"),
    ("--value-size", "value_size", _COUNT, "default: --head-size"),
    ("--num-heads", "heads", _COUNT, "default: 1"),
    ("--num-kv-heads", "kv_heads", _COUNT, "default: --num-heads"),
    ("--batch", "batch", _COUNT, "sequences (default: 1)"),
    ("--q-len", "q_len", _COUNT, "queries in each"),
    ("--kv-len", "kv_len", _COUNT, "keys in each (default: --q-len)"),
    (
        "--seqs",
        "seqs",
        {"type": _sequences, "nargs": "+", "action": "extend", "metavar": "COUNTxQ[xK]"},
        "a ragged batch, in place of those three, as in 2x512 30x1x4096",
    ),
    (
        "--attn-type",
        "type",
        {"type": str.lower, "metavar": "NAME"},
        "decoder (default), encoder (default with --vision), encoder_only or encoder_decoder",
    ),
    ("--vision", "vision", _SWITCH, "a vision tower's call"),
    ("--fused-qkv", "fused_qkv", _SWITCH, "q, k and v are views of one projection"),
    ("--window", "window", _pair("LEFT", "RIGHT"), "keys seen on each side, -1 for all"),
    ("--softcap", "softcap", {"type": float, "metavar": "X"}, "the cap on scores"),
    ("--mask", "mask", {"metavar": "KIND"}, "bias, key_gap, segments, tree or blocks"),
    ("--has-sink", "sinks", _SWITCH, "a sink for each head"),
    ("--has-alibi", "alibi", _SWITCH, "an ALiBi slope for each head"),
    ("--top-k", "top_k", _COUNT, "each query sees this many listed keys"),
    ("--batch-invariant", "batch_invariant", _SWITCH, "as attention's option"),
    ("--block-size", "block_size", _COUNT, "keys are paged, in blocks of this many"),
    ("--fp8", "fp8", _SWITCH, "keys and values are float8_e4m3"),
    ("--use-mla", "mla", _SWITCH, "values are the leading channels of paged keys"),
    (
        "--shared-prefix",
        "shared_prefix",
        _pair("GROUPS", "TOKENS"),
        "the sequences of each group begin with the same blocks",
    ),
    (
        "--context",
        "context",
        _COUNT,
        f"tokens that the block table is sized for (default: {ENGINE_CONTEXT} with up to "
        f"{MOST_QUERIES_IN_A_STEP} queries a sequence, else the longest sequence)",
    ),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the flags."""
    group = parser.add_argument_group("a shape of your own, in place of a WORKLOAD")
    for flag, field, form, text in _FLAGS:
        group.add_argument(flag, dest=field, default=None, help=text, **form)


def fields() -> dict[str, str]:
    """Return the field that each flag sets."""
    return {flag: field for flag, field, *_ in _FLAGS}


def values(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the fields whose flags were given."""
    found = {field: getattr(arguments, field) for field in fields().values()}
    return {field: value for field, value in found.items() if value is not None}


def given(arguments: argparse.Namespace) -> list[str]:
    """Return those of the flags that were given."""
    found = values(arguments)
    return [flag for flag, field in fields().items() if field in found]


def take_lengths(found: dict[str, Any]) -> list[tuple[int, int, int]]:
    """Remove the lengths from `values`, and return them as `seqs`. Empty if there are none."""
    lengths = {name: found.pop(name) for name in ("batch", "q_len", "kv_len") if name in found}
    if "seqs" in found and lengths:
        raise ValueError("--seqs takes the place of --batch, --q-len and --kv-len; give only one")
    if not lengths:
        return list(found.pop("seqs", ()))
    if "q_len" not in lengths:
        raise ValueError(_NO_LENGTHS)
    queries = lengths["q_len"]
    return [(lengths.get("batch", 1), queries, lengths.get("kv_len", queries))]


def workload(arguments: argparse.Namespace) -> Workload:
    """Return the workload that the flags describe. Its values are checked in the extension."""
    found = values(arguments)
    if "head_size" not in found:
        raise ValueError("give a WORKLOAD or --list, or a shape with --head-size and its lengths")
    if not (seqs := take_lengths(found)):
        raise ValueError(_NO_LENGTHS)
    found.setdefault("kv_heads", found.setdefault("heads", 1))
    found.setdefault("type", "encoder" if "vision" in found else "decoder")
    return Workload(name="custom", group="custom", seqs=seqs, **found)


def summary(row: Workload) -> str:
    """Describe a workload in a line."""
    counts, queries, keys = zip(*row.seqs, strict=True)
    heads = f"{row.heads} heads of {row.head_size}"
    if row.kv_heads != row.heads:
        heads += f" ({row.kv_heads} for keys)"
    lengths = f"batch {sum(counts)}, {_extent(queries)} tokens"
    if queries != keys:
        lengths = f"batch {sum(counts)}, q_len {_extent(queries)}, kv_len {_extent(keys)}"
    prefix = row.shared_prefix
    traits = [
        row.type,
        heads,
        row.value_size and f"values of {row.value_size}",
        row.fused_qkv and "fused QKV",
        row.mla and "MLA",
        row.block_size and f"blocks of {row.block_size}",
        row.block_size and row.planned_context > max(keys) and f"table for {row.planned_context}",
        row.fp8 and "fp8 cache",
        prefix and f"{prefix[0]} × {prefix[1]} shared tokens",
        max(row.window) >= 0 and f"window {tuple(row.window)}",
        row.softcap and f"softcap {row.softcap:g}",
        row.mask and f"{row.mask} mask",
        row.sinks and "sinks",
        row.alibi and "ALiBi",
        row.top_k and f"top {row.top_k} keys",
        row.batch_invariant and "batch invariant",
        lengths,
    ]
    return f"{', '.join(str(trait) for trait in traits if trait)}; {row.dtype}"


def _extent(lengths: tuple[int, ...]) -> str:
    return str(lengths[0]) if len(set(lengths)) == 1 else f"{min(lengths)} to {max(lengths)}"
