"""Each GPU adapter as a backend for the CPU, over a stand-in for its library."""

import dataclasses
import importlib
import sys
import types

import pytest
import torch
from conformance.harness import Backend

import regard
from regard._adapters import padded

from . import stand_ins

LIBRARIES = {
    "flash_attn.flash_attn_interface": {
        "_flash_attn_varlen_forward": stand_ins.flash_attn_varlen_forward
    },
    "flashinfer": {
        "__version__": "0.7.8",
        "BatchPrefillWithPagedKVCacheWrapper": stand_ins.BatchPrefillWithPagedKVCacheWrapper,
    },
}


@pytest.fixture
def imported(monkeypatch):
    """A function that imports an adapter's module afresh, over the stand-ins."""
    for name, members in LIBRARIES.items():
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(**members))

    def load(name):
        spec = importlib.util.find_spec(f"regard._adapters.{name}")
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    return load


@pytest.fixture
def adapter(request, imported, monkeypatch):
    """(the conformance harness's view of it, its module)."""
    monkeypatch.setattr(padded, "is_needed", lambda q, options: True)
    torch.manual_seed(0)
    module = imported(request.param)

    class OnTheHost(regard.Backend):
        name, arrays = "on_the_host", "torch"
        capabilities = dataclasses.replace(
            regard.backends("cuda:sm90")[request.param], device="cpu"
        )
        plan = staticmethod(module.plan)

    regard.register_backend(OnTheHost())
    yield Backend(OnTheHost.name, OnTheHost.capabilities), module
    regard.unregister_backend(OnTheHost.name)
