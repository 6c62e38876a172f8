"""Each GPU adapter as a backend for the CPU, over a stand-in for its library."""

import dataclasses
import importlib
import sys
import types

import pytest
import torch
from conformance.harness import Backend

import regard
from regard._adapters import Adapter, once, padded

from . import stand_ins

LIBRARIES = {
    "flash_attn.flash_attn_interface": {
        "_flash_attn_varlen_forward": stand_ins.flash_attn_varlen_forward
    },
    "flashinfer": {
        "__version__": "0.7.8",
        "BatchPrefillWithPagedKVCacheWrapper": stand_ins.BatchPrefillWithPagedKVCacheWrapper,
        "decode": stand_ins,
        "prefill": stand_ins,
    },
}


@pytest.fixture
def imported(monkeypatch):
    """A function that imports an adapter's module afresh, over the stand-ins on SM 10.0."""
    for name, members in LIBRARIES.items():
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(**members))
    monkeypatch.setattr(once, "_built", {})
    monkeypatch.setattr(once, "_faults", {})
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (10, 0))

    def load(name):
        spec = importlib.util.find_spec(f"regard._adapters.{name}")
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        if name == "flashinfer":
            module.flashinfer_fa2 = load("flashinfer_fa2")
        return module

    yield load
    # Importing the adapter has left this one behind, bound to the stand-ins.
    sys.modules.pop("regard._adapters.flashinfer_fa2", None)
    vars(regard._adapters).pop("flashinfer_fa2", None)


@pytest.fixture
def adapter(request, imported, monkeypatch):
    """(the conformance harness's view of it, its module)."""
    monkeypatch.setattr(padded, "is_needed", lambda q, options: True)
    torch.manual_seed(0)
    module = imported(request.param)

    class OnTheHost(Adapter):
        def load(self, device):
            self._module = module

        def vet(self, q, k, v, **options):
            if why := module.detour(q, k, v, options):
                raise regard.Declined(why)

    declared = dataclasses.replace(regard.backends("cuda:sm90")[request.param], device="cpu")
    regard.register_backend(OnTheHost("on_the_host", "torch", declared))
    yield Backend("on_the_host", declared), module
    regard.unregister_backend("on_the_host")
