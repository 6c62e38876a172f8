"""`mask`, at sizes where hidden tiles are skipped and clear ones read none of it."""

import math

import pytest
import torch

from .compare import assert_matches, assert_same_bits
from .harness import DTYPES
from .masks import as_dtype, visible
from .problems import normal
from .steps import paged, requests

ENTRIES = DTYPES | {"bool": torch.bool}
KINDS = ["segments", "gap", "stripes", "one_key", "one_entry", "nothing"]


def large(backend, q_lens=(2304, 130), k_lens=(4096, 1100), size=64):
    lengths = backend.fit(q_lens, k_lens, heads=4, size=size)
    return normal(backend.device, *lengths, heads=4, kv_heads=2, size=size)


def covering(sequences, kind, dtype=torch.bool):
    shape = max(sequences.q_lens), max(sequences.k_lens)
    return as_dtype(visible(kind, *shape, sequences.q.device), dtype)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("entries", "keys"), [("bool", 4096), ("bool", 4099), ("float16", 4096), ("float16", 4099)]
)
def test_a_structure(backend, kind, entries, keys):
    sequences = large(backend, k_lens=(keys, 1100))
    problem = sequences.arranged(mask=covering(sequences, kind, ENTRIES[entries]))
    assert_same_bits(backend.check(problem), backend.run(problem))


@pytest.mark.parametrize("entries", ["bfloat16", "float32", "float64"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_each_dtype_of_entry(backend, dtype, entries):
    sequences = large(backend, k_lens=(4097, 1100))
    mask = covering(sequences, "stripes", ENTRIES[entries])
    mask[:, : mask.shape[1] // 3] += torch.randn_like(mask[:, : mask.shape[1] // 3])
    backend.check(sequences.arranged("dense", dtype=DTYPES[dtype], mask=mask))


@pytest.mark.parametrize("axes", ["batch", "heads", "batch heads"])
def test_a_mask_that_differs_along_an_axis(backend, axes):
    sequences = large(backend, (2304, 2000), (4096, 3000))
    masks = torch.stack([covering(sequences, kind) for kind in ("segments", "stripes")])
    batch, heads = (2 if "batch" in axes else 1), (4 if "heads" in axes else 1)
    picks = (torch.arange(batch)[:, None] + torch.arange(heads)) % 2
    backend.check(sequences.arranged("left_padded", mask=masks[picks]))


@pytest.mark.parametrize("view", ["offset", "transposed", "every_other_key"])
def test_a_view_of_a_larger_mask(backend, view):
    """What lies around it would show every key."""
    sequences = large(backend)
    seen = covering(sequences, "segments")
    queries, keys = seen.shape
    around = seen.new_ones(2 * keys + 9, 2 * keys + 9)
    mask = {
        "offset": around[1 : queries + 1, 3 : keys + 3],
        "transposed": around.T[:queries, :keys],
        "every_other_key": around[:queries, : 2 * keys : 2],
    }[view]
    backend.check(sequences.arranged(mask=mask.copy_(seen)))


@pytest.mark.parametrize("block_size", [7, 16, 256])
@pytest.mark.parametrize("extras", ["plain", "window", "sinks softcap alibi e4m3", "block_mask"])
def test_on_a_paged_cache(backend, extras, block_size):
    sequences = requests(backend, [(1100, 5000), (3, 4000), (1, 50)], heads=8, kv_heads=2)
    mask = covering(sequences, "stripes")
    problem = paged(sequences, *extras.split(), mask=mask, block_size=block_size)
    backend.check(problem)
    backend.check_prepared(problem)


@pytest.mark.parametrize("layout", ["ragged", "paged"])
@pytest.mark.parametrize("block_size", [3, 16])
def test_poison_behind_a_window(backend, layout, block_size):
    """With `batch_invariant`, tiles are skipped at any size, and begin before the window does."""
    sequences = normal(backend.device, [100], [1000], heads=1, size=32)
    sequences.k[:736] = sequences.v[:736] = math.nan
    options = {"mask": torch.arange(1000, device=backend.device) % 5 != 0, "batch_invariant": True}
    backend.check(
        sequences.arranged(layout, block_size=block_size, causal=True, window=(150, 0), **options)
    )


@pytest.mark.parametrize("entries", ["bool", "float16", "float32"])
def test_a_hidden_key_may_have_any_score(backend, entries):
    if backend.name not in ("reference", "cpu", "cuda", "hopper"):
        pytest.skip("its library adds the mask to the score")
    sequences = normal(backend.device, [40], [90])
    mask = as_dtype(torch.arange(90, device=backend.device) % 7 != 0, ENTRIES[entries])
    want = backend.expected(sequences.arranged(mask=mask))
    sequences.k[::7] = math.nan
    assert_matches(backend.run(sequences.arranged(mask=mask)), want)


def test_a_plan_reads_it_afresh(backend):
    sequences = large(backend)
    problem = sequences.arranged(mask=covering(sequences, "segments"))
    plan = backend.prepared(problem)
    backend.run_plan(plan, problem)
    problem.options["mask"].logical_not_()
    backend.verify(problem, backend.run_plan(plan, problem))
