"""Options that are valid but huge or tiny. Each gives the right result, or is refused."""

import pytest
import torch

import regard

from .compare import assert_matches
from .harness import DTYPES
from .problems import normal

FLOAT32_MAX = torch.finfo(torch.float32).max

each_shape = pytest.mark.parametrize(("queries", "keys"), [(1, 3000), (150, 400)])

# Scores stay within float32. A list has an entry for each of two heads.
WITHIN_FLOAT32 = [
    {"softcap": 3e38},
    {"softcap": 1e20},
    {"softcap": 1e6},
    {"softcap": 1e-6},
    {"softcap": 2e-38},
    {"scale": 1024.0},
    {"scale": 2.0**20},
    {"scale": 1e9},
    {"scale": -1e9},
    {"scale": 2.0**59},
    {"scale": 2e-38},
    {"scale": 1e-44},
    {"scale": 1e9, "softcap": 30.0},
    {"scale": 1e9, "softcap": 3e38},
    {"scale": 1e9, "softcap": 2e-38},
    {"scale": 1e-30, "softcap": 3e38},
    {"scale": 1024.0, "mask": True},
    {"scale": 1e9, "mask": True},
    {"scale": 1e-30, "mask": True},
    {"k_scale": 2.0**40},
    {"k_scale": [2.0**40, 2.0**-120]},
    {"scale": 2.0**100, "k_scale": 2.0**-103},
    {"scale": 2.0**-103, "k_scale": [2.0**100, 2.0**101]},
    {"scale": 1e-30, "k_scale": 1e-30},
    {"alibi_slopes": [2.0**50, 1e-40]},
    {"alibi_slopes": [-(2.0**50), 2.0**20]},
    {"sinks": [3e38, -3e38]},
    {"sinks": [1e9, -1e9]},
]

# Here a score or a factor leaves float32's range, so any backend may decline the plan.
BEYOND_FLOAT32 = [
    {"scale": 2.0**127},
    {"scale": -(2.0**127)},
    {"scale": 2.0**100, "k_scale": 2.0**100},
    {"scale": 2.0**127, "softcap": 30.0},
    {"alibi_slopes": [3e38, 1e30]},
]


def problem_for(backend, queries, keys, dtype, options):
    """Its dot products are exact in float32, so huge factors make no tie and break none."""
    if backend.device == "cpu":
        queries, keys = min(queries, 12), min(keys, 3000 if queries == 1 else 100)
    sequences = normal(backend.device, [queries] * 2, [keys, keys - 7])
    for array in (sequences.q, sequences.k):
        array.mul_(4).round_().div_(4)
    problem = sequences.arranged(dtype=DTYPES[dtype], causal=True)
    for name, value in options.items():
        if name == "mask":
            value = torch.rand(queries, keys, device=backend.device) < 0.8
        elif isinstance(value, list):
            value = torch.tensor(value, dtype=torch.float32, device=backend.device)
        problem.options[name] = value
    return problem


@each_shape
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("options", WITHIN_FLOAT32, ids=str)
def test_options_that_keep_the_scores_within_float32(backend, options, dtype, queries, keys):
    backend.check(problem_for(backend, queries, keys, dtype, options))


def run_unless_declined(backend, problem):
    """(out, lse), or None for a refusal that says why."""
    try:
        return backend.run(problem)
    except regard.Unsupported as refusal:
        (reason,) = refusal.selection.rejected[backend.name]
    assert reason.code == "plan_failed"
    assert any(name in reason for name in problem.options)
    return None


@each_shape
@pytest.mark.parametrize("options", BEYOND_FLOAT32, ids=str)
def test_options_that_carry_the_scores_beyond_float32(backend, options, queries, keys):
    problem = problem_for(backend, queries, keys, "bfloat16", options)
    if (result := run_unless_declined(backend, problem)) is None:
        return
    (out, lse), (want_out, want_lse) = result, backend.expected(problem)
    lse = None if lse is None else lse.clamp(max=FLOAT32_MAX)
    assert_matches((out, lse), (want_out, want_lse.clamp(-FLOAT32_MAX, FLOAT32_MAX)))


@each_shape
@pytest.mark.parametrize("power", [-125, -50, 50, 120])
@pytest.mark.parametrize("per_head", [False, True], ids=["number", "array"])
def test_a_v_scale_that_undoes_the_size_of_the_values(backend, per_head, power, queries, keys):
    scale = [2.0**power] * 2 if per_head else 2.0**power
    problem = problem_for(backend, queries, keys, "bfloat16", {"v_scale": scale})
    # Either way, every value and every sum of them is a normal float32.
    problem.v.mul_(2.0 ** max(min(-power, 100), -90))
    if (result := run_unless_declined(backend, problem)) is None:
        assert abs(power) > 60
        return
    want_out, want_lse = backend.expected(problem)
    size = 2.0 ** (power + max(min(-power, 100), -90))
    assert_matches((result[0] / size, result[1]), (want_out / size, want_lse))
