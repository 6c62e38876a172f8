"""Four gloo processes on loopback against one process. They are started once for a device."""

import itertools
import os
import re
import subprocess
import sys

import pytest
import sharded_cases
import torch
from conformance import machine
from sharded_cases import CASES, RANKS

import regard
from regard.distributed._pieces import common_window, piece

TOLERANCE = {torch.float64: 1e-5, torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 5e-3}


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and (why := machine.why_no_gpu()):
        pytest.skip(why)
    return request.param


@pytest.fixture(scope="module")
def results(tmp_path_factory, device):
    folder = tmp_path_factory.mktemp("ranks")
    environment = {name: x for name, x in os.environ.items() if not name.startswith("REGARD_")}
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen(
            [sys.executable, sharded_cases.__file__, str(rank), folder, device], env=environment
        )
        for rank in range(RANKS)
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0] * RANKS
    finally:
        for rank in ranks:
            rank.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]


@pytest.mark.parametrize("name", CASES)
def test_ranks_match_one_process(name, device, results):
    case = CASES[name]
    if not case.runs_on(device):
        pytest.skip("only `reference` serves it")
    options = case.options | {"backend": "reference", "return_lse": True}
    wholes = [regard.attention(*(x.double() for x in qkv), **options) for qkv in case.sequences()]
    outs, lses = zip(*wholes, strict=True)
    found = [results[process][name] for process in case.members or range(RANKS)]
    assert {x.device.type for result in found for x in result} == {device}
    found = [(out.cpu(), lse.cpu()) for out, lse in found]
    for rank, (out, lse) in enumerate(found):
        wanted = case.lay_out_queries(case.query_share(outs, rank), 0.0)[0]
        wanted_lse = case.lay_out_queries(case.query_share(lses, rank), -torch.inf)[0]
        assert (out.dtype, out.shape) == (case.dtype, wanted.shape)
        assert (out - wanted).norm() <= TOLERANCE[case.dtype] * wanted.norm()
        torch.testing.assert_close(lse, wanted_lse, rtol=0, atol=10 * TOLERANCE[case.dtype])
        if case.is_decode:
            torch.testing.assert_close((out, lse), found[0], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("lengths", r"ValueError: (rank 2's arguments are wrong: )?seq_lens\[0\] is 99"),
        ("scale", "ValueError: scale is 0.25 on rank 0, but 0.5 on rank 3"),
        ("queries", "ValueError: the queries' layout is .* on rank 1"),
        ("mask", "ValueError: mask was given"),
        ("unknown", "TypeError: unknown option 'dropout'"),
        ("group", "ValueError: group does not include this process"),
        ("prefill backward", "RuntimeError: .* no backward pass"),
        ("decode backward", "RuntimeError: .* no backward pass"),
    ],
)
def test_every_rank_raises(name, words, results):
    for found in results:
        assert re.match(words, found[name])


def test_the_bytes_received_follow_the_documented_formulas(results):
    heads, size, shard, token = 8, 16, 32, 2 * 8 * 16 * 2
    for rank, found in enumerate(results):
        assert found["traffic"] == {
            "full": (RANKS - 1) * shard * token,
            "causal": rank * shard * token,
            "window": min(rank, 1) * 5 * token,
            "decode": (RANKS - 1) * heads * (2 * size + 4),
        }


def visible(window, queries, keys, shift=0):
    left, right = (torch.inf if bound == -1 else bound for bound in window)
    return {
        (i, j)
        for i, j in itertools.product(range(queries), range(keys))
        if -left <= j - (keys - queries + i + shift) <= right
    }


def test_a_piece_sees_what_the_whole_sequence_would():
    bounds, counts = range(-1, 4), range(5)
    for left, right, queries, keys, shift in itertools.product(
        bounds, bounds, counts, counts, range(-8, 9)
    ):
        found = piece((left, right), queries, keys, shift)
        wanted = visible((left, right), queries, keys, shift)
        assert visible(found.window, found.queries, found.end) == wanted
        assert set(range(found.begin, found.end)) == {j for _, j in wanted}


@pytest.mark.parametrize(
    ("shifts", "window"), [([0, 0, 0], (-1, 0)), ([0, 3, 7], (-1, -1)), ([0, 1, 9], None)]
)
def test_sequences_share_a_call_where_one_window_fits(shifts, window):
    queries, keys = [1, 4, 6], [9, 9, 9]
    pieces = [piece((-1, 0), *lengths) for lengths in zip(queries, keys, shifts, strict=True)]
    assert common_window(pieces, queries, keys) == window
