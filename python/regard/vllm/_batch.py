"""One engine step's sequences, and the plans that its layers run on."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

import regard

from ._images import Images


@dataclass
class Batch:
    """vLLM's attention metadata, which all the layers of a group share."""

    tokens: int
    causal: bool
    cu_seqlens_q: Tensor
    max_seqlen_q: int
    seq_lens: Tensor
    max_seqlen_k: int
    block_table: Tensor
    mm_prefix_range: Images | None = None  # Gemma 4 clears it for some layers, by this name.
    slot_mapping: Tensor | None = (
        None  # vLLM's cross attention replaces and reads it, by this name.
    )
    _kinds: dict[object, "_Plans"] = field(default_factory=dict)

    def paged(self) -> regard.Options:
        """The options that say where the sequences lie."""
        return {
            "cu_seqlens_q": self.cu_seqlens_q,
            "max_seqlen_q": self.max_seqlen_q,
            "block_table": self.block_table,
            "seq_lens": self.seq_lens,
            "max_seqlen_k": self.max_seqlen_k,
        }

    def plan(
        self,
        layer: object,
        kind: object,
        own: dict[str, Any],
        arrays: tuple[Tensor, Tensor, Tensor],
        common: Any,
    ) -> "regard.Plan[Tensor]":
        """Return a prepared plan for a layer.

        Layers of one `kind` have the options that `common()` returns, and share a schedule. Those
        whose `own` options are the same too share a plan.

        The first layer of a kind prepares each time that it runs. So a graph of the model holds the
        preparation, and a replay needs nothing from the host.
        """
        q, k, v = arrays
        key = tuple(id(value) if isinstance(value, Tensor) else value for value in own.values())
        plans = self._kinds.get(kind)
        if plans is None:
            leader = regard.plan(q, k, v, **common(), **own)
            plans = self._kinds[kind] = _Plans(layer, leader, {key: leader})
        if plans.first_layer is layer:
            plans.leader.prepare()
        if key not in plans.all:
            plans.all[key] = regard.plan(q, k, v, **common(), **own)
            plans.all[key].follow(plans.leader)
        return plans.all[key]

    def forget_plans(self) -> None:
        """The lengths have changed in place, and another layer may be the first to run."""
        self._kinds.clear()


@dataclass
class _Plans:
    first_layer: object
    leader: "regard.Plan[Tensor]"
    all: dict[tuple[object, ...], "regard.Plan[Tensor]"]
