"""Runs a model, and then its parts, until every attention layer has been seen at work."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules import module as hooks

from regard._hosts.callers import calls_sdpa
from regard._watch import lineage
from regard._watch.calls import Call

Trials = Callable[[nn.Module], Iterable[dict[str, Any]]]
_NO_PRODUCT = re.compile("Deformable|Pool")  # Their weights come from no queries and keys.
_NAMED_SO = re.compile("Attention|Attn")


@cache
def _names_a_softmax(kind: type) -> bool:
    own = [base for base in kind.__mro__ if not base.__module__.startswith("torch.")]
    methods = (inspect.unwrap(x) for base in own for x in vars(base).values() if callable(x))
    names = {name for x in methods if inspect.isfunction(x) for name in x.__code__.co_names}
    return bool(names & {"softmax", "Softmax"} and names & {"matmul", "bmm", "einsum", "transpose"})


def may_attend(module: nn.Module) -> bool:
    """Whether its own code looks like attention. This only tells which layers must be reached."""
    kind: type = type(module)
    wraps = isinstance(module, nn.TransformerEncoderLayer | nn.TransformerEncoder)
    named = bool(_NAMED_SO.search(kind.__name__)) and _names_a_softmax(kind)
    return named or (calls_sdpa(module) and not wraps)


class Watcher:
    """Attributes:
    seen: For each layer, its calls in the first run that reached it.
    entries: The part of the model from which that run began.
    failure: What ended the run that came furthest, of those that ended early.
    """

    def __init__(self, model: nn.Module, is_layer: Callable[[nn.Module], bool]) -> None:
        self.model = model
        self.seen: dict[nn.Module, list[Call]] = {}
        self.entries: dict[nn.Module, nn.Module] = {}
        self.failure: Exception | None = None
        self._layers = {module for module in model.modules() if is_layer(module)}
        self._pending = set(self._layers)
        self._entered = self._furthest = 0  # Modules, in a run.
        self._running: list[tuple[nn.Module, list[Call]]] = []
        self._found: dict[nn.Module, list[Call]] = {}

    def unreached(self, part: nn.Module) -> list[nn.Module]:
        """Its attention layers that have not run."""
        return [module for module in part.modules() if module in self._pending]

    def missed(self) -> list[nn.Module]:
        """Those, and the ones that have a softmax but ran with no attention that could be told."""
        layers = (x for x in self.model.modules() if x in self._layers)
        unseen = (x for x in layers if not any(part in self.seen for part in x.modules()))
        return [x for x in unseen if x in self._pending or not _NO_PRODUCT.search(type(x).__name__)]

    def explore(self, trials: Trials) -> list[Any]:
        """`trials` gives the arguments to try a part with. Returns the results of whole runs."""
        results = []
        with self._listening():
            for part in self.model.modules():
                if part is not self.model and not self.unreached(part):
                    continue
                for arguments in trials(part):
                    results.append(self._run(part, arguments))
                    if not self.unreached(part) and (self.seen or results[-1] is not None):
                        break
        return results

    def _run(self, part: nn.Module, arguments: dict[str, Any]) -> Any:
        self._running, self._found, self._entered = [], {}, 0
        result = None
        try:
            result = part(**arguments)
        except Exception as error:  # The inputs are guesses. What ran before this still counts.
            if self._entered > self._furthest:
                self.failure, self._furthest = error.with_traceback(None), self._entered
        for layer, calls in self._found.items():
            if layer not in self.seen:
                self.seen[layer], self.entries[layer] = calls, part
        return result

    def _enter(self, module: nn.Module, _: Any) -> None:
        self._running.append((module, []))
        self._entered += 1

    def _leave(self, module: nn.Module, *_: Any) -> None:
        while self._running:  # A model may have caught an error from a layer within.
            left, calls = self._running.pop()
            if left is module:
                self._pending.discard(module)
                if calls:
                    self._found.setdefault(module, []).extend(_joined(calls))
                return

    def _hear(self, call: Call) -> None:
        self._running[-1][1].append(call)

    @contextmanager
    def _listening(self) -> Iterator[None]:
        with ExitStack() as stack, torch.no_grad(), sdpa_kernel(SDPBackend.MATH):
            stack.enter_context(hooks.register_module_forward_pre_hook(self._enter))
            stack.enter_context(hooks.register_module_forward_hook(self._leave))
            stack.callback(lineage.listener.reset, lineage.listener.set(self._hear))
            mha = torch.backends.mha
            stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
            mha.set_fastpath_enabled(False)
            yield


def _joined(calls: list[Call]) -> list[Call]:
    """A layer that calls once for each piece of its tokens is one layer."""
    alike: dict[Call, list[Call]] = {}
    for call in calls:
        alike.setdefault(call._replace(queries=0, keys=call.keys != call.queries), []).append(call)
    longest = ((max(group, key=lambda x: x.queries), len(group)) for group in alike.values())
    return [call._replace(pieces=call.pieces or count > 1) for call, count in longest]
