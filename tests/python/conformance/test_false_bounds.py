"""A `max_seqlen_q` or `max_seqlen_k` that is too small, which only the host can check."""

import pytest
import torch

from .limits import BOUNDS_ARE_HINTS
from .problems import normal


def check_or_raise(backend, problem, name):
    if backend.device == "cpu":
        with pytest.raises(ValueError, match=name):
            backend.run(problem)
    elif backend.name in BOUNDS_ARE_HINTS:
        backend.check(problem)
    else:
        pytest.skip("this backend needs true bounds")


@pytest.mark.parametrize("name", ["max_seqlen_q", "max_seqlen_k"])
@pytest.mark.parametrize("mask", [None, "boolean", "additive", "by_key"])
@pytest.mark.parametrize("layout", ["ragged", "dense", "paged"])
def test_no_query_or_key_is_dropped(backend, layout, mask, name):
    problem = normal(backend.device, [5, 300, 1], [40, 330, 700]).arranged(layout, causal=True)
    if mask is not None:
        shape = (3, 1, 1 if mask == "by_key" else 300, 700)
        terms = torch.randn(shape, device=backend.device)
        problem.options["mask"] = terms if mask == "additive" else terms < 1
    for bound in (1, 16):
        check_or_raise(backend, problem.with_options(**{name: bound}), name)


def test_no_key_is_dropped_from_more_than_a_million(backend):
    keys = 2**20 + 300 if backend.device != "cpu" else 2000
    sequences = normal(backend.device, [3], [keys], heads=1, size=16)
    sequences.v[-300:] += 1000
    problem = sequences.arranged(dtype=torch.bfloat16, max_seqlen_k=1000)
    check_or_raise(backend, problem, "max_seqlen_k")
