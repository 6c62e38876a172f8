"""Heads over 256 wide, whose keys and values lie apart."""

import pytest
import torch

from .steps import MIXED, SKEWED, paged, requests

SIZES = [(160, 160), (264, 264), (512, 512), (512, 128), (568, 568), (640, 640), (1024, 1024)]


@pytest.mark.parametrize(("size", "value_size"), SIZES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_an_encoder(backend, size, value_size, dtype):
    shape = {"heads": 1, "kv_heads": 1, "size": size, "value_size": value_size}
    backend.check(requests(backend, [(700, 700), (33, 33)], **shape).arranged(dtype=dtype))


@pytest.mark.parametrize("extras", ["plain", "window sinks", "e4m3 softcap", "sparse"])
@pytest.mark.parametrize("lengths", [MIXED, SKEWED], ids=["mixed", "skewed"])
@pytest.mark.parametrize("size", [512, 1024])
def test_a_step(backend, size, lengths, extras):
    problem = paged(requests(backend, lengths, heads=4, size=size), *extras.split())
    backend.check(problem)
    backend.check_prepared(problem)
