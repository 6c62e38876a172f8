"""`block_mask`, where whole tiles are skipped."""

import math

import pytest
import torch

from .compare import assert_same_bits
from .problems import normal
from .steps import paged, requests


def pattern(kind, heads, rows, columns):
    row, column = torch.arange(rows)[:, None], torch.arange(columns)
    return {
        "band": (row * columns // rows - column).abs() <= 1,
        "first": (column == 0).expand(rows, -1),
        "last": (column == columns - 1).expand(rows, -1),
        "none": torch.zeros(1, 1, dtype=torch.bool),
        "heads": (row + column) % heads == torch.arange(heads)[:, None, None],
    }[kind]


@pytest.mark.parametrize("size", [(64, 64), (128, 256), (1, 16), (50, 3)], ids=str)
@pytest.mark.parametrize("kind", ["band", "first", "last", "none", "heads"])
@pytest.mark.parametrize("head_size", [64, 128])
def test_a_pattern(backend, kind, size, head_size):
    q_lens, k_lens = backend.fit([700, 130], [3000, 1100], heads=4, size=head_size)
    sequences = normal(backend.device, q_lens, k_lens, heads=4, kv_heads=2, size=head_size)
    shape = math.ceil(q_lens[0] / size[0]), math.ceil(k_lens[0] / size[1])
    blocks = pattern(kind, 4, *shape).to(backend.device)
    problem = sequences.arranged("ragged", block_mask=blocks, block_mask_size=size)
    assert_same_bits(backend.check(problem), backend.run(problem))


@pytest.mark.parametrize("extras", ["plain", "window", "sinks softcap e4m3", "sparse"])
def test_decoding_on_a_few_blocks_of_a_long_sequence(backend, extras):
    sequences = requests(backend, [(1, 40000), (2, 900)], heads=8, kv_heads=2, size=128)
    blocks = torch.rand(2, 8, 1, math.ceil(max(sequences.k_lens) / 128)) < 0.03
    blocks[..., -1] = True
    options = {"block_mask": blocks.to(backend.device), "block_mask_size": (4, 128)}
    problem = paged(sequences, *extras.split(), **options)
    backend.check(problem)
    backend.check_prepared(problem)


def test_a_plan_reads_it_afresh(backend):
    blocks = torch.ones(3, 3, dtype=torch.bool, device=backend.device)
    sequences = normal(backend.device, [150], size=64)
    problem = sequences.arranged(block_mask=blocks, block_mask_size=(64, 64))
    plan = backend.prepared(problem)
    blocks.triu_()
    backend.verify(problem, backend.run_plan(plan, problem))
