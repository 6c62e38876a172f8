"""Steps whose requests are alike, for which a backend may have schedules of their own."""

import pytest
import torch

from .compare import assert_same_bits
from .steps import paged, requests
from .test_addresses import GARBAGE, run_or_raise
from .test_plans import recorded
from .test_serving_loop import refill

# Long enough to share their keys between blocks. Some end with rows for only one of the two.
PROMPTS = [(2100, 2100), (1030, 3333), (1601, 2500), (1999, 2048)]

STEPS = {
    "one_long": [(1, 20011)],
    "one_short": [(1, 77)],
    "one_draft": [(5, 4099)],
    "a_few_short": [(1, 300), (1, 0), (0, 9), (1, 513), (2, 64)],
    "many": [(1, 700 + 13 * n) for n in range(40)],
}


def bounded(sequences, *extras, **options):
    bounds = {"max_seqlen_q": max(sequences.q_lens), "max_seqlen_k": max(sequences.k_lens)}
    return paged(sequences, *extras, **bounds, **options)


@pytest.mark.parametrize(
    ("size", "value_size", "extras"),
    [
        (128, 128, "plain"),
        (128, 128, "sinks softcap alibi prefix_ranges"),
        (64, 64, "sinks"),
        (96, 96, "plain"),
        (192, 128, "plain"),
    ],
)
@pytest.mark.parametrize("lengths", [PROMPTS, [(700, 30000)]], ids=["prompts", "chunk"])
def test_long_prompts(backend, lengths, size, value_size, extras):
    sequences = requests(backend, lengths, heads=6, size=size, value_size=value_size)
    problem = bounded(sequences, *extras.split())
    assert_same_bits(backend.check(problem), backend.run(problem))


@pytest.mark.parametrize(
    ("size", "kv_heads", "extras"),
    [
        (128, 2, "plain"),
        (128, 3, "sinks e4m3"),
        (64, 4, "plain"),
        (64, 2, "sinks window softcap alibi prefix_ranges"),
        (40, 6, "sinks"),
        (256, 1, "window"),
    ],
)
@pytest.mark.parametrize("step", STEPS)
def test_decoding(backend, step, size, kv_heads, extras):
    sequences = requests(backend, STEPS[step], heads=3 * kv_heads, kv_heads=kv_heads, size=size)
    problem = bounded(sequences, *extras.split())
    assert_same_bits(backend.check(problem), backend.run(problem))


@pytest.mark.parametrize("size", [64, 128])
def test_a_replay_of_one_request_follows_its_lengths(backend, size):
    sequences = requests(backend, [(3, 9000)], size=size)
    problem, keys = bounded(sequences, "sinks", filler=0.5), sequences.k_lens[0]
    replay = recorded(backend, problem)
    for lengths in [(1, 5), (3, keys), (0, keys), (2, keys // 7), (1, 0)]:
        refill(problem, [lengths])
        backend.verify(problem, replay())


def test_a_replay_of_prompts_takes_a_decoding_step(backend):
    sequences = requests(backend, PROMPTS)
    problem, keys = bounded(sequences, filler=0.5), max(sequences.k_lens)
    replay = recorded(backend, problem)
    refill(problem, [(1, keys), (0, 0), (max(sequences.q_lens) // 9, keys), (1, 1)])
    backend.verify(problem, replay())


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("step", ["one_long", "a_few_short", "prompts"])
def test_garbage_does_no_harm(backend, step, size):
    problem = bounded(requests(backend, STEPS.get(step, PROMPTS), size=size))
    garbage = torch.tensor([*GARBAGE[torch.int32], 0, 1], dtype=torch.int32, device=backend.device)
    for name in ("cu_seqlens_q", "seq_lens", "block_table"):
        places = torch.arange(problem.options[name].numel()).view(problem.options[name].shape)
        for shift in range(len(garbage)):
            spoilt = garbage[(places + shift) % len(garbage)]
            changed = problem.with_options(**{name: spoilt})
            if spoilt.tolist() in ([0], [1], [0, 1]):  # Valid for a single sequence.
                backend.check(changed)
            else:
                run_or_raise(backend, changed, name)
    backend.check(problem)
