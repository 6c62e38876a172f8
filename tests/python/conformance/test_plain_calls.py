"""The commonest calls, with no log-sum-exp and no `out`: a library may serve them another way."""

import math

import pytest
import torch

from .harness import poisoned_allocations
from .problems import normal
from .steps import paged, requests

# A library may compile a kernel for each.
LAYERS = {
    "llama": ({"heads": 8, "kv_heads": 2, "size": 128}, {}),
    "cross": (
        {"heads": 3, "kv_heads": 3, "size": 64},
        {"attn_type": "encoder_decoder", "causal": False},
    ),
    "window": (
        {"heads": 4, "kv_heads": 1, "size": 128},
        {"dtype": torch.float16, "block_size": 32, "window": (99, 0)},
    ),
    "wide": ({"heads": 8, "kv_heads": 1, "size": 256}, {"dtype": torch.float16, "block_size": 64}),
}
STEPS = {
    "one": [(1, 5000)],
    "idle_places": [(1, 700), (0, 50), (1, 0), (1, 1), (0, 0), (1, 256), (1, 3001)],
    "many": [(1, 1 + 7 * n % 300) for n in range(200)],
    "prompts": [(70, 150), (33, 20), (0, 9), (9, 0), (1, 300)],
}


def step(backend, layer, lengths, **options):
    sizes, own = LAYERS[layer]
    lengths = lengths[: 12 if backend.device == "cpu" else None]
    sequences = requests(backend, lengths, **sizes)
    left, block = own.get("window", (math.inf,))[0], own.get("block_size", 16)
    first = 0
    for queries, keys in zip(sequences.q_lens, sequences.k_lens, strict=True):
        unseen = int(max(keys - queries - left, 0)) // block * block
        sequences.k[first : first + unseen] = sequences.v[first : first + unseen] = math.nan
        first += keys
    bound = max(sequences.q_lens)
    return paged(sequences, return_lse=False, max_seqlen_q=bound, **own, **options)


def check_without_out(backend, problem):
    plan = backend.plan(problem)
    with poisoned_allocations():
        results = [plan(*problem.arrays)]
        plan.prepare()
        results += [plan(*problem.arrays) for _ in range(2)]
    assert len({result.data_ptr() for result in results}) == len(results)
    for result in results:
        assert result.is_contiguous()
        backend.verify(problem, result)


@pytest.mark.parametrize("layout", ["paged", "paged_dense", "ragged"])
@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("layer", LAYERS)
def test_an_engines_step(backend, layer, name, layout):
    problem = step(backend, layer, STEPS[name], layout=layout, spare=1)
    backend.check(problem)
    check_without_out(backend, problem)


@pytest.mark.parametrize("scale", [0.0, -0.1, 0.3])
def test_any_scale_on_views_of_one_array(backend, scale):
    problem = step(backend, "llama", STEPS["idle_places"], scale=scale, style="fused")
    backend.check(problem, largest_score=20)


@pytest.mark.parametrize("prepared", [False, True])
def test_a_replay_follows_the_lengths(backend, prepared):
    problem = step(backend, "llama", [(1, 900), (1, 300), (1, 40)])
    plan, out = backend.plan(problem), problem.new_out()

    def work():
        if prepared:
            plan.prepare()
        plan(*problem.arrays, out=out)

    work()
    replay = backend.record(work)
    for offsets in ([0, 1, 2, 3], [0, 0, 1, 2], [0, 1, 1, 1]):
        problem.options["cu_seqlens_q"].copy_(torch.tensor(offsets))
        problem.options["seq_lens"] //= 2
        out.fill_(math.nan)
        replay()
        backend.verify(problem, out)


@pytest.mark.parametrize("name", ["cu_seqlens_q", "seq_lens", "block_table"])
def test_garbage_leaves_other_memory_alone(backend, name):
    problem = step(backend, "llama", STEPS["idle_places"], index_dtype=torch.int64)
    for value in (2**63 - 1, -(2**63), 2**32 + 5):
        spoilt = problem.with_options(**{name: problem.options[name].clone()})
        spoilt.options[name].view(-1)[1::2] = value
        if backend.device == "cpu":
            with pytest.raises(ValueError, match=name):
                backend.run(spoilt)
        else:
            backend.run(spoilt)
    backend.check(problem)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("queries", "keys", "causal"),
    [(197, 197, False), (300, 300, True), (1, 700, True), (9, 70, False)],
)
@pytest.mark.parametrize(("kv_heads", "style"), [(4, "contiguous"), (2, "head_major")])
def test_a_dense_batch(backend, kv_heads, style, queries, keys, causal, dtype):
    lengths = backend.fit([queries] * 3, [keys] * 3, heads=4, size=64)
    sequences = normal(backend.device, *lengths, heads=4, kv_heads=kv_heads)
    problem = sequences.arranged("dense", dtype=dtype, style=style, causal=causal, return_lse=False)
    check_without_out(backend, problem)
