"""One step of a serving engine: prefill, decode and drafts on a paged cache."""

import dataclasses
import math

import pytest
import torch

from .compare import assert_matches, assert_rows, assert_same_bits
from .problems import normal, ramp
from .steps import MIXED, SKEWED, latent_requests, paged, requests
from .test_addresses import GARBAGE, run_or_raise, vast

# Each option alone, then as gpt-oss and the Gemmas have them, then all at once.
each_model = pytest.mark.parametrize(
    ("size", "extras"),
    [
        (128, "plain"),
        (128, "sinks"),
        (96, "window"),
        (128, "softcap"),
        (64, "alibi"),
        (128, "sequence_alibi"),
        (128, "block_mask"),
        (128, "prefix_ranges"),
        (128, "e4m3"),
        (64, "e5m2"),
        (64, "sinks narrow_window"),
        (256, "softcap window"),
        (256, "prefix_ranges narrow_window e4m3"),
        (128, "sinks window softcap alibi prefix_ranges e4m3"),
    ],
)


@each_model
@pytest.mark.parametrize("lengths", [MIXED, SKEWED], ids=["mixed", "skewed"])
def test_a_step_is_right_and_repeats_its_bits(backend, lengths, size, extras):
    problem = paged(requests(backend, lengths, size=size), *extras.split(), spare=3)
    assert_same_bits(backend.check(problem), backend.run(problem))


@pytest.mark.parametrize("size", [8, 40, 72, 112, 136, 160, 192, 200, 248, 256])
def test_a_mixed_step_at_other_head_sizes(backend, size):
    sequences = requests(backend, MIXED, heads=6, size=size)
    backend.check(paged(sequences, dtype=torch.float16, index_dtype=torch.int64, block_size=32))


@pytest.mark.parametrize("extras", ["sinks e4m3", "window prefix_ranges", "alibi"])
def test_decode_on_one_very_long_sequence(backend, extras):
    sequences = requests(backend, [(1, 70001)], heads=4, kv_heads=1, size=64)
    backend.check(paged(sequences, *extras.split(), layout="paged_dense", block_size=48))


def test_a_sink_counts_once_however_the_keys_are_split(backend):
    sequences = ramp(backend.device, [1], [6000])
    sequences.v[:] = 1
    sinks = torch.tensor([math.log(6000)], device=backend.device)
    assert_rows(backend.check(paged(sequences, sinks=sinks))[0], [0.5])


@pytest.mark.parametrize("others", [0, -700])
def test_one_part_of_the_keys_outweighs_the_rest(backend, others):
    """Each KV head has its heavy key elsewhere, from the first to the last."""
    sequences = requests(backend, [(1, 9000)], heads=8, kv_heads=4, size=64)
    sequences.q[:, :, 0], sequences.k[:, :, 0] = 8, others
    places = torch.linspace(0, sequences.k_lens[0] - 1, 4).long()
    sequences.k[places, torch.arange(4), 0] = others + 200
    backend.check(paged(sequences, dtype=torch.float16), largest_score=700)


@pytest.mark.parametrize(
    ("group", "queries"),
    [(1, 1), (1, 5), (3, 3), (5, 4), (7, 1), (7, 3), (12, 6), (16, 4), (16, 5), (71, 1), (71, 2)],
)
def test_drafts_with_any_group_size(backend, group, queries):
    """Just past 4,096 keys, the first queries see nothing of the last tile or part."""
    lengths = [(queries, 4097), (queries, queries), (1, 900), (queries, 258)]
    sequences = requests(backend, lengths, heads=2 * group, size=64 if group % 2 else 128)
    backend.check(paged(sequences, max_seqlen_q=queries))
    backend.check(paged(sequences, "sinks", "alibi", "window"))


@pytest.mark.parametrize("queries", [1, 5, 200])
def test_cross_attention_on_a_paged_cache(backend, queries):
    sequences = requests(backend, [(queries, 1500)] * 3, heads=5, kv_heads=5, size=64)
    backend.check(paged(sequences, layout="paged_dense", attn_type="encoder_decoder", causal=False))


def test_a_decode_batch_of_many_requests(backend):
    lengths = [(1, [3, 70, 0, 260, 129][index % 5]) for index in range(330)]
    lengths[301] = (1, 6000)
    backend.check(paged(requests(backend, lengths, heads=4, size=32), max_seqlen_q=1))


# The axes of one buffer, outermost first: keys or values, Block, Token and Head. Channels are last.
CACHE_AXES = ["kBHT", "kHBT", "BkTH", "BkHT", "BTkH", "BTHk", "BHTk"]


def in_one_buffer(problem, axes):
    both = torch.stack([problem.k, problem.v])
    buffer = both.permute(*map("kBTH".index, axes), 4).contiguous()
    k, v = buffer.permute(*map(axes.index, "kBTH"), 4)
    return dataclasses.replace(problem, k=k, v=v)


@pytest.mark.parametrize(
    ("block_size", "extra"),
    [(1, "plain"), (8, "e4m3"), (16, "plain"), (24, "window"), (100, "plain"), (528, "e4m3")],
)
def test_each_cache_layout(backend, block_size, extra):
    problem = paged(requests(backend, MIXED, heads=4), extra, block_size=block_size)
    want = backend.expected(problem)
    for layer in [problem, *(in_one_buffer(problem, axes) for axes in CACHE_AXES)]:
        assert_matches(backend.run(layer), want)


@pytest.mark.parametrize("kind", ["bfloat16", "fp8", "latent"])
def test_a_cache_of_more_than_2_to_the_31_elements(backend, kind):
    """The blocks in use lie on both sides of that element. Values are in the block after keys."""
    lengths = [(1, 3000), (70, 200), (3, 33)]
    sequences = (latent_requests if kind == "latent" else requests)(backend, lengths)
    near = paged(sequences, "e4m3" if kind == "fp8" else "plain")
    backend.options_for(near, near.new_out())  # A refusal ends the test before it takes gigabytes.
    block = near.k[0]
    blocks = 2**31 // block.numel() + len(near.k) + 2
    cache = (
        vast(blocks * block.nbytes // 2, backend.device).view(block.dtype).view(-1, *block.shape)
    )
    first = blocks - 2 * len(near.k)
    cache[first::2] = near.k
    if kind == "latent":
        k, v = cache, cache[..., : near.v.shape[-1]]
    else:
        k, v = cache[:-1], cache[1:]
        v[first::2] = near.v
    far = near.with_options(block_table=first + 2 * near.options["block_table"])
    backend.verify(near, backend.run(dataclasses.replace(far, k=k, v=v)))


@pytest.mark.parametrize("lengths", [MIXED, SKEWED], ids=["mixed", "skewed"])
def test_blocks_that_no_query_sees_may_hold_and_be_anything(backend, lengths):
    sequences = requests(backend, lengths)
    problem = paged(sequences, "window", block_size=8)
    want, table = backend.check(problem), problem.options["block_table"]
    left, _ = problem.options["window"]
    for row, q_len, k_len in zip(table, sequences.q_lens, sequences.k_lens, strict=True):
        behind = row[: max(k_len - q_len - left, 0) // 8]
        problem.k[behind] = problem.v[behind] = math.nan
        behind[::2] = -1
        row[-(-k_len // 8) :] = 2**31 - 1
    assert_same_bits(backend.run(problem), want)


@pytest.mark.parametrize("kind", ["mixed", "skewed", "blocks", "latent", "sparse"])
def test_garbage_all_over_an_index_array_does_no_harm(backend, kind):
    if kind in ("mixed", "skewed"):
        problem = paged(requests(backend, MIXED if kind == "mixed" else SKEWED), "prefix_ranges")
    elif kind == "blocks":
        problem = paged(requests(backend, MIXED), "block_mask")
    else:
        sequences = latent_requests(backend, [(1, 3000), (2, 70), (1, 900)], heads=128)
        problem = paged(sequences, "sparse" if kind == "sparse" else "plain", block_size=64)
    garbage = torch.tensor([*GARBAGE[torch.int32], 0, 1], dtype=torch.int32, device=backend.device)
    for name in ("cu_seqlens_q", "seq_lens", "block_table", "indices", "prefix_ranges"):
        if name in problem.options:
            places = torch.arange(problem.options[name].numel()).view(problem.options[name].shape)
            for shift in range(3):
                spoilt = garbage[(places + 2 * shift) % len(garbage)]
                run_or_raise(backend, problem.with_options(**{name: spoilt}), name)
    backend.check(problem)


@pytest.mark.parametrize("seed", range(4))
def test_prefix_ranges_may_nest_overlap_and_come_in_any_order(backend, seed):
    torch.manual_seed(seed)
    begins = torch.randint(120, (2, 12, 1))
    ranges = torch.cat([begins, begins + torch.randint(25, begins.shape)], -1).to(backend.device)
    sequences = normal(backend.device, [100, 30], [100, 110], heads=1)
    backend.check(paged(sequences, window=(3, 0), prefix_ranges=ranges))
