"""Regard as vLLM's attention backend. Set `REGARD_VLLM=1` where vLLM runs."""

import os

__all__: list[str] = []


def _register() -> None:
    """The entry point, which vLLM calls in each of its processes, asked for or not."""
    value = os.environ.get("REGARD_VLLM", "")
    if value in ("", "0"):
        return
    if value != "1":
        raise ValueError(f"REGARD_VLLM is {value!r}; expected 1 to use Regard in vLLM, or 0")

    from ._install import install

    install()
