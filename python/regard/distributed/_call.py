"""One rank's arguments to a collective call, and what the ranks tell each other of them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from regard._api import plan
from regard._options import Options
from regard._torch import forbid_backward
from regard.distributed._pieces import UNBOUNDED, Window
from regard.distributed._shard import KEY_LAYOUT, QUERY_LAYOUT, Shard

_LAYOUT = (*QUERY_LAYOUT, *KEY_LAYOUT)
_SCORING = ("attn_type", "scale", "softcap", "k_scale", "v_scale", "backend", "vision", "validate")
_TAKEN = (*_LAYOUT, *_SCORING, "causal", "window", "sinks")
_AGREED = ("scale", "softcap", "k_scale", "v_scale", "sinks")


@dataclass(frozen=True)
class Lengths:
    """A rank's share of each sequence."""

    queries: list[int]
    keys: list[int]


class Call:
    """The arguments, sorted by what becomes of them."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        group: dist.ProcessGroup | None,
        return_lse: bool,
        options: dict[str, Any],
    ) -> None:
        for name, tensor in (("q", q), ("k", k), ("v", v)):
            if not isinstance(tensor, Tensor):
                raise TypeError(f"{name} is a {type(tensor).__name__}; expected a PyTorch tensor")
        if not isinstance(return_lse, bool):
            raise TypeError(f"return_lse is {return_lse!r}; expected True or False")
        for name, value in options.items():
            if name not in Options.__annotations__:
                raise TypeError(f"unknown option '{name}'; known options: {', '.join(_TAKEN)}")
            if name not in _TAKEN and value is not None and value is not False:
                raise ValueError(f"{name} was given, but sharded attention does not take it")
        self.group = group
        self.rank, self.ranks = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError(f"group does not include this process, rank {dist.get_rank()}")
        self.return_lse = return_lse
        self.options = {x: options[x] for x in _TAKEN if options.get(x) is not None}
        self.causal = self.options.get("causal", self.options.get("attn_type") == "decoder")
        self.shard = Shard(q, k, v, {x: self.options[x] for x in _LAYOUT if x in self.options})
        # A piece of a causal call need not be causal, but backends should still see a decoder.
        self.scoring: dict[str, Any] = {"attn_type": "decoder" if self.causal else "encoder"}
        self.scoring |= {x: self.options[x] for x in _SCORING if x in self.options}

    @property
    def window(self) -> Window:
        """The window and the causal rule together; for use once `exchange_lengths` has run."""
        left, right = self.options.get("window", (UNBOUNDED, UNBOUNDED))
        return int(left), 0 if self.causal else int(right)

    @property
    def wire(self) -> torch.device:
        """Where a message must lie. gloo would read a GPU's address as the host's."""
        device = self.shard.q.device
        by_gloo = f"{device.type}:gloo" in dist.get_backend_config(self.group)
        return torch.device("cpu") if by_gloo else device

    def exchange_lengths(self, same_queries: bool) -> list[Lengths]:
        """Every rank's lengths. If one rank's arguments are bad, or differ, all ranks raise."""
        try:
            report = self._describe(same_queries)
        except (TypeError, ValueError) as error:
            self._gather(str(error))
            raise
        reports = self._gather(report)
        for rank, other in enumerate(reports):
            if isinstance(other, str):
                raise ValueError(f"rank {rank}'s arguments are wrong: {other}")
        for rank, (_, facts) in enumerate(reports):
            for name, first in reports[0][1].items():
                if facts.get(name) != first:
                    raise ValueError(
                        f"{name} is {first} on rank 0, but {facts.get(name)} on rank {rank}"
                    )
        return [lengths for lengths, _ in reports]

    def _describe(self, same_queries: bool) -> tuple[Lengths, dict[str, str]]:
        """This rank's lengths, and what must be the same on every rank."""
        shard = self.shard
        checked: dict[str, Any] = self.options | {"validate": True}
        config = plan(shard.q, shard.k, shard.v, return_lse=True, **checked).config
        sizes = "num_heads", "num_kv_heads", "head_size", "value_size", "dtype", "kv_cache_dtype"
        facts = {name: getattr(config, name) for name in (*sizes, "causal")}
        facts |= {"window": self.window, "the number of sequences": len(shard.queries)}
        for name in _AGREED:
            value = self.options.get(name)
            facts[name] = value if value is None else torch.as_tensor(value).float().tolist()
        if same_queries:
            facts |= {"q's shape": list(shard.q.shape), "the queries' layout": shard.queries}
        lengths = Lengths([len(x) for x in shard.queries], [len(x) for x in shard.keys])
        return lengths, {name: str(value) for name, value in facts.items()}

    def _gather(self, value: object) -> list[Any]:
        values: list[Any] = [None] * self.ranks
        dist.all_gather_object(values, value, self.group)
        return values

    def deliver(self, out: Tensor, lse: Tensor) -> Any:
        """The result as asked for. It was computed without autograd, which must not miss that."""
        given = self.shard.q, self.shard.k, self.shard.v, *self.options.values()
        inputs = [x for x in given if isinstance(x, Tensor) and x.requires_grad]
        if inputs:
            forbid_backward(out, inputs)
            forbid_backward(lse, inputs)
        return (out, lse) if self.return_lse else out
