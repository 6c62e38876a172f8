"""Every list of options agrees with the one in src/core/option_list.hpp."""

import ast
import re
import typing
from pathlib import Path

import numpy as np
import pytest
import torch
from conformance.harness import _OPTION_FEATURES

import regard
from regard import _core, _ops, _options, _traced
from regard.distributed import _call
from regard.transformers import _operator

KINDS = _core.option_kinds()
API_PAGE = Path(__file__).resolve().parents[2] / "docs" / "api.md"

ARRAYS = ("indices", "reals", "reals_or_flags")
SCHEMA_TYPES = dict.fromkeys(ARRAYS, "Tensor") | {
    "scale": "float",
    "pair": "SymInt[]",
    "number": "float",
    "integer": "SymInt",
    "flag": "bool",
    "name": "str",
}
ANNOTATIONS = dict.fromkeys(ARRAYS, _options.ArrayOrList) | {
    "scale": float | _options.ArrayOrList,
    "pair": tuple[int, int],
    "number": float,
    "integer": int,
    "flag": bool,
    "result": _options.Array,
    "stream": object,
}

# For each option, a value that asks for something, in a call of two sequences of up to 4 tokens.
SAMPLES = {
    "cu_seqlens_q": [0, 1, 4],
    "cu_seqlens_k": [0, 3, 4],
    "seq_lens": [3, 2],
    "seq_lens_q": [2, 1],
    "seq_starts": [1, 2],
    "seq_starts_q": [2, 3],
    "block_table": [[1], [0]],
    "attn_type": "encoder_only",
    "causal": True,
    "scale": 0.75,
    "window": (2, 1),
    "softcap": 7.0,
    "alibi_slopes": [0.5],
    "sinks": [1.5],
    "mask": [[[[0.0, 1.0, 2.0, 3.0]] * 4]] * 2,
    "block_mask": [[[[True, False], [True, True]]]] * 2,
    "block_mask_size": (2, 3),
    "prefix_ranges": [[[0, 2]], [[1, 3]]],
    "indices": [[[0, 1]] * 4] * 2,
    "k_scale": 0.5,
    "v_scale": [0.25],
    "max_seqlen_q": 2,
    "max_seqlen_k": 3,
    "backend": "listener",
    "vision": True,
    "return_lse": True,
    "batch_invariant": True,
    "validate": True,
    "out": np.zeros((2, 4, 1, 8), np.float32),
    "stream": None,  # Any other needs a GPU.
}
NEEDS = {
    "cu_seqlens_k": "cu_seqlens_q",
    "block_table": "seq_lens",
    "block_mask": "block_mask_size",
    "block_mask_size": "block_mask",
    "max_seqlen_q": "seq_lens_q",
    "max_seqlen_k": "seq_lens",
}

# Selection or the core deals with these, so a backend in Python is not given them.
NOT_FOR_BACKENDS = {"attn_type", "backend", "vision", "validate", "out", "stream"}
# Every backend has always had these, or declares them otherwise than as a feature.
WITHOUT_A_FEATURE = NOT_FOR_BACKENDS | {
    *("cu_seqlens_q", "cu_seqlens_k", "seq_lens", "block_table"),
    *("causal", "scale", "max_seqlen_q", "max_seqlen_k"),
}

each_option = pytest.mark.parametrize("name", KINDS)


def plan_with(name):
    options = {x: SAMPLES[x] for x in (name, NEEDS.get(name, name), "backend")}
    q = np.zeros((4, 1, 8) if name.startswith("cu_") else (2, 4, 1, 8), np.float32)
    return regard.plan(q, q, q, **options)


class Listener(regard.Backend):
    name = "listener"

    def plan(self, q, k, v, **options):
        self.options = options
        return lambda q, k, v: q


@pytest.fixture
def listen():
    """A function that registers a `Listener` with these features."""

    def register(features):
        backend, everything = Listener(), regard.backends()["reference"]
        backend.capabilities = regard.Capabilities(
            attn_types=everything.attn_types, block_sizes=regard.Sizes(), features=features
        )
        regard.register_backend(backend)
        return backend

    yield register
    regard.unregister_backend(Listener.name)


@each_option
def test_an_option_reaches_a_backend_with_its_value(listen, name):
    """Through the bindings, `make_request`, `Batch` and `callers_options`."""
    backend = listen(regard.backends()["reference"].features)
    plan_with(name)
    if name in NOT_FOR_BACKENDS:
        assert name not in backend.options
    else:
        np.testing.assert_array_equal(backend.options[name], SAMPLES[name])


@each_option
def test_an_option_is_refused_for_a_backend_that_has_not_heard_of_it(listen, name):
    """Through `Config` and the table of features, which conformance must know too."""
    listen(frozenset({"padding"} if name == "max_seqlen_q" else ()))
    if name in WITHOUT_A_FEATURE:
        assert plan_with(name).backend == Listener.name
        return
    with pytest.raises(regard.Unsupported) as refusal:
        plan_with(name)
    reasons = refusal.value.selection.rejected[Listener.name]
    assert [reason.code for reason in reasons] == [_OPTION_FEATURES[name]]


def test_the_typed_dictionary_has_every_option_with_its_type_and_meaning():
    typed = typing.get_type_hints(regard.Options)
    assert typed.keys() == KINDS.keys() - {"return_lse"}  # The overloads of `attention` have it.
    assert re.findall(r"^ +(\w+): ", regard.Options.__doc__, re.M) == list(typed)
    for name, annotation in typed.items():
        if KINDS[name] != "name":
            assert annotation | None == ANNOTATIONS[KINDS[name]] | None, name


def test_the_pytorch_operator_has_every_option_with_its_type():
    wanted = {name: SCHEMA_TYPES[KINDS[name]] for name in KINDS.keys() - {"out", "stream"}}
    wanted |= {f"{name}s": "Tensor" for name, kind in KINDS.items() if kind == "scale"}
    assert wanted == _ops.ATTENTION_OPTIONS


@pytest.mark.parametrize("name", [name for name in KINDS if isinstance(SAMPLES.get(name), list)])
def test_a_traced_list_gets_the_dtype_of_an_eager_one(name):
    integers = KINDS[name] != "reals_or_flags"
    (tensor,) = _traced._arguments({name: [1] if integers else [1.0]}, torch.empty(0)).values()
    assert tensor.dtype == (torch.int64 if KINDS[name] == "indices" else torch.float64)


def test_the_integrations_lists_name_only_options():
    """Each refuses, or never passes, an option that it does not list."""
    assert set(_call._TAKEN) <= KINDS.keys()
    for name, schema in _operator._SCALARS.items():
        assert schema.removesuffix("?") == SCHEMA_TYPES[KINDS[name]]


def test_the_api_page_has_a_row_for_every_option():
    section = API_PAGE.read_text("utf-8").partition("\n## Options\n")[2].partition("\n## ")[0]
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", section, re.M))
    assert sorted(re.findall(r"`(\w+)", first_cells)) == sorted(KINDS)


def test_the_stub_has_every_field_of_a_config():
    stub = ast.parse(Path(regard.__file__).with_name("_core.pyi").read_text("utf-8"))
    (config,) = (node for node in stub.body if getattr(node, "name", "") == "Config")
    fields = re.findall(r"(\w+)=", repr(regard.Config(head_size=64)))
    assert [node.target.id for node in config.body if isinstance(node, ast.AnnAssign)] == fields
    (init,) = (node for node in config.body if getattr(node, "name", "") == "__init__")
    assert [argument.arg for argument in init.args.kwonlyargs] == fields
