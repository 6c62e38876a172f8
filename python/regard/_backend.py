"""Backends that are written in Python."""

from __future__ import annotations

import dataclasses
import functools
import importlib.metadata
from collections.abc import Callable, Sequence
from typing import Any, Literal

from regard._loans import Loan, NumPyArrays, TorchArrays, adopt
from regard._reports import Capabilities, Declined, Device


class Backend:
    """Subclass this, override `attend` or `plan`, and give an instance to `register_backend`.

    Attributes:
        name: Up to 64 letters, digits and underscores.
        capabilities: What it serves; one for each kind of device, if there are several.
        arrays: The library whose arrays it takes and returns. NumPy is for the CPU alone.
        package: The distribution that it wraps, if any, for reports and profiles.
    """

    name: str = ""
    capabilities: Capabilities | Sequence[Capabilities] = Capabilities()
    arrays: Literal["numpy", "torch"] = "numpy"
    package: str = ""

    def attend(self, q: Any, k: Any, v: Any, **options: Any) -> Any:
        """Return what `regard.attention` would for these checked arguments.

        `causal`, `scale`, `max_seqlen_q` and `max_seqlen_k` are always among the options, and
        `cu_seqlens_k` is whenever ragged keys have offsets. The others are there only if they ask
        for something. Arrays are views of the caller's memory: do not write to them.
        """
        raise NotImplementedError(f"{type(self).__name__} has a plan but no attend")

    def plan(self, q: Any, k: Any, v: Any, **options: Any) -> Callable[[Any, Any, Any], Any]:
        """Return the function that each layer's q, k and v go to, or raise `Declined`.

        Its calls may find other values in the options' arrays. If it has a method `prepare`, a
        plan's `prepare` calls that, with no arguments.
        """
        return functools.partial(self.attend, **options)

    def probe(self, device: Device) -> None:
        """Raise `Declined` if it cannot run there. Every candidate is asked, so import nothing."""

    def load(self, device: Device) -> None:
        """Do the costly part of starting, or raise. Called when it is first about to be chosen."""

    def version(self) -> str:
        """Return what a tuning profile must have been made with; by default, `package`'s."""
        return importlib.metadata.version(self.package) if self.package else ""


class Wrapper(Backend):
    """The base of Regard's own adapters, whose results are always fresh memory.

    If the function that `plan` returns has a method `into`, that gets `out` too, and returns it
    filled or else another result.
    """

    def vet(self, q: Any, k: Any, v: Any, **options: Any) -> None:
        """Raise `Declined` for a call that it should get only when it is forced."""


def explain(error: Exception) -> str:
    """Return the words with which a report gives what a backend raised."""
    return str(error) if isinstance(error, Declined) else f"{type(error).__name__}: {error}"


class Bridge:
    """What the extension calls in a `Backend`'s place: it turns loans into arrays and back."""

    def __init__(self, backend: Backend) -> None:
        if not isinstance(backend, Backend):
            raise TypeError(f"backend is {backend!r}; expected an instance of regard.Backend")
        if all(
            getattr(getattr(backend, method), "__func__", None) is getattr(Backend, method)
            for method in ("attend", "plan")
        ):
            raise TypeError(f"{type(backend).__name__} overrides neither attend nor plan")
        if backend.arrays not in ("numpy", "torch"):
            raise ValueError(f"arrays is {backend.arrays!r}; expected 'numpy' or 'torch'")
        declared = backend.capabilities
        self.capabilities = declared if isinstance(declared, list | tuple) else [declared]
        for one in self.capabilities:
            device = getattr(one, "device", "cpu")
            if backend.arrays == "numpy" and device != "cpu":
                raise ValueError(f"arrays is 'numpy', which has none on the device {device}")
        self.name, self.package = backend.name, backend.package
        self.version, self.probe = backend.version, backend.probe
        self.is_adapter = isinstance(backend, Wrapper)
        self._backend = backend
        self._arrays = NumPyArrays() if backend.arrays == "numpy" else TorchArrays()
        self._faults: dict[Device, str | None] = {}

    def load(self, device: Device) -> None:
        """Load the backend the first time, and give the same answer from then on."""
        if device not in self._faults:
            try:
                self._backend.load(device)
                self._faults[device] = None
            except Exception as error:
                self._faults[device] = explain(error)
        if self._faults[device] is not None:
            raise Declined(self._faults[device])

    def vet(self, q: Loan, k: Loan, v: Loan, given: dict[str, Any]) -> None:
        """Ask an adapter whether it wants a call that does not force it."""
        assert isinstance(self._backend, Wrapper)
        self._backend.vet(*map(self._arrays.read, (q, k, v)), **self._options(given))

    def plan(self, q: Loan, k: Loan, v: Loan, given: dict[str, Any]) -> _Runner:
        """Return what the extension's plan calls at each run."""
        attend = self._backend.plan(*map(self._arrays.read, (q, k, v)), **self._options(given))
        if not callable(attend):
            raise Declined(f"its plan returned {attend!r}, which cannot be called")
        return _Runner(self.name, self._arrays, attend, self.is_adapter)

    def _options(self, given: dict[str, Any]) -> dict[str, Any]:
        return {
            name: self._arrays.hold(name, value) if isinstance(value, Loan) else value
            for name, value in given.items()
        }


@dataclasses.dataclass(frozen=True)
class _Runner:
    name: str
    arrays: NumPyArrays | TorchArrays
    attend: Callable[..., Any]
    of_adapter: bool

    def prepare(self, memory: Loan, stream: int) -> None:
        if hasattr(self.attend, "prepare"):
            with self.arrays.running(memory, stream):
                self.attend.prepare()

    def __call__(
        self, q: Loan, k: Loan, v: Loan, out: Loan, lse: Loan | None, spare: Any, stream: int
    ) -> None:
        """`spare` is the tensor of `out`, if Regard has just allocated it."""
        with self.arrays.running(out, stream):
            arrays = [self.arrays.read(loan) for loan in (q, k, v)]
            into = getattr(self.attend, "into", None) if self.of_adapter else None
            target = self.arrays.read(out) if into and min(out.strides) >= 0 else None
            returned = into(*arrays, target) if into else self.attend(*arrays)
            results = returned if isinstance(returned, tuple) else (returned,)
            loans = [out] if lse is None else [out, lse]
            shapes = [
                tuple(result.shape) if hasattr(result, "shape") else None for result in results
            ]
            # Storing would broadcast a wrong shape in silence.
            if shapes != [loan.shape for loan in loans]:
                raise RuntimeError(
                    f"backend '{self.name}' returned arrays of shapes {shapes}; "
                    f"expected {[loan.shape for loan in loans]}"
                )
            if results[0] is not target and not (self.of_adapter and adopt(spare, results[0])):
                self.arrays.write(out, results[0])
            if lse is not None:
                self.arrays.write(lse, results[1])
