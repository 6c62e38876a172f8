"""`Config` as a Python value."""

import ast
import copy
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

import regard
from regard import Config

FIELDS = [name for name, value in vars(Config).items() if isinstance(value, property)]
FLAGS = [name for name in FIELDS if getattr(Config(head_size=64), name) is False]


def test_defaults_follow_the_fields_given():
    config = Config(head_size=72, num_heads=16, dtype="bf16")
    assert (config.value_size, config.num_kv_heads) == (72, 16)
    assert (config.dtype, config.kv_cache_dtype) == ("bfloat16", "bfloat16")
    assert config.block_size is None
    assert config == Config(dtype="bfloat16", num_heads=16, value_size=None, head_size=72)


@pytest.mark.parametrize(
    ("given", "attn_type", "causal"),
    [
        ({}, "decoder", True),
        ({"causal": True}, "decoder", True),
        ({"causal": False}, "encoder", False),
        ({"vision": True}, "encoder", False),
        ({"attn_type": "encoder_only"}, "encoder_only", False),
        ({"attn_type": "encoder_only", "causal": True}, "encoder_only", True),
        ({"attn_type": "decoder", "causal": False}, "decoder", False),
        ({"attn_type": "decoder", "vision": True}, "decoder", True),
    ],
)
def test_type_and_causality(given, attn_type, causal):
    config = Config(head_size=64, **given)
    assert (config.attn_type, config.causal) == (attn_type, causal)


@pytest.mark.parametrize(
    ("dtype", "name"),
    [
        ("fp16", "float16"),
        (torch.bfloat16, "bfloat16"),
        (np.float32, "float32"),
        (np.dtype("float64"), "float64"),
        (ml_dtypes.bfloat16, "bfloat16"),
    ],
)
def test_dtype_in_any_form(dtype, name):
    assert Config(head_size=64, dtype=dtype).dtype == name


@pytest.mark.parametrize("dtype", ["fp8", torch.float8_e4m3fn, ml_dtypes.float8_e4m3fn])
def test_fp8_cache(dtype):
    assert Config(head_size=64, kv_cache_dtype=dtype).kv_cache_dtype == "float8_e4m3"


@pytest.mark.parametrize("flag", FLAGS)
def test_each_flag_is_kept_compared_hashed_printed_and_pickled(flag):
    plain, config = Config(head_size=64), Config(head_size=64, **{flag: True})
    assert getattr(config, flag) is True
    assert config != plain
    assert hash(config) != hash(plain)
    assert f"{flag}=True" in repr(config)
    assert pickle.loads(pickle.dumps(config)) == config


def test_is_a_value():
    config = Config(head_size=576, value_size=512, num_heads=16, num_kv_heads=1, block_size=48)
    assert eval(repr(config)) == config
    assert {config: "found"}[copy.deepcopy(config)] == "found"
    assert config != "config"
    with pytest.raises(AttributeError):
        config.head_size = 64
    with pytest.raises(AttributeError):
        config.colour = "red"


def test_the_stub_lists_every_field():
    stub = ast.parse(Path(regard.__file__).with_name("_core.pyi").read_text())
    body = next(node for node in stub.body if getattr(node, "name", "") == "Config").body
    init = next(node for node in body if isinstance(node, ast.FunctionDef))
    assert [node.target.id for node in body if isinstance(node, ast.AnnAssign)] == FIELDS
    assert [argument.arg for argument in init.args.kwonlyargs] == FIELDS


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        ({"head_size": None}, TypeError, "needs head_size"),
        ({"head_dim": 64}, TypeError, "no field 'head_dim'; known fields: head_size"),
        ({"head_size": "64"}, TypeError, "head_size is '64'"),
        ({"head_size": 64.0}, TypeError, "head_size is 64.0"),
        ({"head_size": True}, TypeError, "head_size is True"),
        ({"has_sink": "no"}, TypeError, "has_sink is 'no'"),
        ({"dtype": 16}, TypeError, "dtype is 16"),
        ({"attn_type": 0}, TypeError, "attn_type is 0"),
        ({"head_size": 0}, ValueError, "head_size is 0"),
        ({"head_size": 1025}, ValueError, "head_size is 1025"),
        ({"head_size": 2**32 + 64}, ValueError, "head_size is 4294967360"),
        ({"head_size": 2**70}, ValueError, "head_size is 1180591620717411303424"),
        ({"num_heads": 8, "num_kv_heads": 3}, ValueError, "num_kv_heads is 3"),
        ({"block_size": 0}, ValueError, "block_size is 0"),
        ({"dtype": "float17"}, ValueError, "dtype is 'float17'"),
        ({"dtype": torch.int32}, ValueError, "dtype is int32"),
        ({"kv_cache_dtype": "float32"}, ValueError, "kv_cache_dtype is float32"),
        ({"kv_cache_dtype": ml_dtypes.float8_e4m3}, ValueError, "ml_dtypes.float8_e4m3"),
        ({"attn_type": "cross"}, ValueError, "attn_type is 'cross'"),
    ],
)
def test_bad_fields_are_named(given, error, words):
    with pytest.raises(error, match=words):
        Config(**{"head_size": 64, **given})


def test_takes_keywords_only():
    with pytest.raises(TypeError, match="keywords only"):
        Config(64)
