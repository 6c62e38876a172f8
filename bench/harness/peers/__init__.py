"""The kernels that a user would pick in Regard's place."""

import functools
from collections.abc import Sequence

from harness.call import Call, Library, Refused
from harness.case import Case
from harness.peers import flashinfer, pytorch, vllm
from harness.results import PEERS


def load(
    names: Sequence[str] | None, device: str = "cuda", vllm_kernels: str | None = None
) -> tuple[dict[str, Library], dict[str, str]]:
    """The peers named, or else all that are here, and then why each of the others is not.

    `vllm_kernels` names a package that holds vLLM's kernels, to be used in place of vLLM.
    """
    wanted = [name for name in PEERS if names is None or name in names]
    if vllm_kernels is not None and not {"fa3", "flashmla"} & set(wanted):
        raise ValueError("--vllm-kernels is given, but neither fa3 nor flashmla is to be timed")
    found, absent = {}, {}
    for name in wanted:
        try:
            found[name] = functools.partial(_tried, _load(name, device, vllm_kernels))
        except ImportError as error:
            if names is not None or (vllm_kernels is not None and name in ("fa3", "flashmla")):
                raise ValueError(f"the peer {name} cannot be timed: {error}") from None
            absent[name] = str(error)
    return found, absent


def _load(name: str, device: str, vllm_kernels: str | None) -> Library:
    if device == "cpu" and name != "sdpa":
        raise ImportError("it needs a GPU")
    if name == "fa3":
        return vllm.load_fa3(vllm_kernels)
    if name == "flashmla":
        return vllm.load_flashmla(vllm_kernels)
    return flashinfer.load() if name == "flashinfer" else getattr(pytorch, name)


def _tried(library: Library, case: Case) -> Call:
    """These libraries declare nothing: they refuse a call by raising when it is made."""
    try:
        call = library(case)
        call.run()
    except (AssertionError, RuntimeError, ValueError) as refusal:
        raise Refused(str(refusal)) from None
    return call
