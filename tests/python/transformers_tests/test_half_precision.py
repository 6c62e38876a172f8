"""The GPU tests' checks on the CPU, and proof that their bound catches wrong attention."""

import pytest
import torch

from . import half_precision, qwen, qwen_checks
from .models import DECODERS, MODELS

GRIDS = [(1, 8, 8), (1, 6, 4), (1, 8, 6), (1, 8, 12)]
# The full tower's depth and head size at an eighth of its width, with the same gain in each layer.
NARROW = {
    "hidden_size": 144,
    "num_heads": 2,
    "intermediate_size": 538,
    "out_hidden_size": 32,
    "patch_size": 6,
    "initializer_range": 0.02 * 8**0.5,
}


def test_tower_is_within_the_bound():
    half_precision.qwen3_tower_drift(GRIDS, "cpu", **NARROW).check("cpu", count=27)


@pytest.mark.parametrize(
    "offsets",
    [[0, 232], [0, 64, 136, 232], [0, 64, 88, 136, 184, 232], [0, 64, 88, 137, 232]],
    ids=["all joined", "two joined", "one split", "off by one"],
)
def test_wrong_segments_break_the_bound(offsets):
    wrong = {"cu_seqlens": torch.tensor(offsets, dtype=torch.int32)}
    drift = half_precision.qwen3_tower_drift(GRIDS, "cpu", wrong, **NARROW)
    assert drift.ours > 2 * half_precision.DRIFT_FACTOR * drift.baseline


def test_padded_bert_is_within_the_bound():
    half_precision.padded_bert_drift("cpu").check("cpu", count=2)


def test_left_padded_llama_is_within_the_bound():
    half_precision.left_padded_llama_drift("cpu").check("cpu", count=4)


@pytest.mark.parametrize("name", MODELS)
def test_each_model_is_within_the_bound(name):
    half_precision.model_drift(name, "cpu").check("cpu", count=4 if name in DECODERS else 2)


@pytest.mark.parametrize("family", qwen.FAMILIES)
@pytest.mark.parametrize(
    "check", [qwen_checks.check_tower, qwen_checks.check_forward, qwen_checks.check_generation]
)
def test_qwen_vl_is_within_the_bound(check, family):
    check(family, "cpu", "cpu")
