"""Models with random weights on an H100. test_half_precision.py runs the same code on the CPU."""

import pytest
import torch

import regard

from . import half_precision

pytestmark = pytest.mark.skipif(
    not (
        "cuda:0" in regard.platforms()
        and torch.cuda.is_available()
        and torch.cuda.get_device_capability() == (9, 0)
    ),
    reason="needs an SM 9.0 GPU such as the H100, and CUDA builds of Regard and PyTorch",
)


def test_full_size_qwen3_vl_tower_matches_sdpa():
    grids = [(1, 64, 64), (1, 40, 30), (1, 60, 60), (1, 68, 120)]
    drift = half_precision.qwen3_tower_drift(grids, "cuda")
    print(f"error against float32: Regard {drift.ours:.5f}, sdpa {drift.sdpa:.5f}")
    drift.check("hopper", count=27)
    assert all(call.config.vision and call.config.head_size == 72 for call in drift.calls)


def test_padded_bert_matches_sdpa():
    half_precision.padded_bert_drift("cuda").check("hopper", count=2)


def test_left_padded_llama_matches_sdpa():
    half_precision.left_padded_llama_drift("cuda").check("hopper", count=4)
