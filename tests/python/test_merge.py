"""Joining attention over disjoint sets of keys."""

import math
import re

import pytest
import torch

import regard


def parts(device, count, shape, dtype=torch.float32):
    torch.manual_seed(0)
    outs = [torch.randn(shape).to(device, dtype) for _ in range(count)]
    return outs, [3 * torch.randn(shape[:-1]).to(device) for _ in range(count)]


def assert_merges(outs, lses):
    out, lse = regard.merge(outs, lses)
    sums = torch.stack(lses).double()
    want = (sums.softmax(0)[..., None] * torch.stack(outs).double()).sum(0)
    torch.testing.assert_close(out, want.to(outs[0].dtype))
    torch.testing.assert_close(lse, sums.logsumexp(0).float())


@pytest.mark.parametrize("count", [1, 2, 5, 70])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_parts_are_weighted_by_their_sums(device, dtype, count):
    assert_merges(*parts(device, count, (9, 3, 72), dtype))


@pytest.mark.parametrize("shape", [(5,), (4, 1), (2, 7, 3, 576), (0, 2, 8), (1500, 4, 16)], ids=str)
def test_any_shape(device, shape):
    assert_merges(*parts(device, 2, shape))


def test_each_part_has_its_own_strides(device):
    outs, lses = parts(device, 3, (6, 6, 6))
    outs[0], outs[1] = outs[0].transpose(0, 2), outs[1][:1].expand(6, 6, 6)
    lses[2] = lses[2].T
    assert_merges(outs, lses)


@pytest.mark.parametrize("offset", [-3000, 3000])
def test_sums_far_from_one(device, offset):
    outs, lses = parts(device, 3, (4, 8))
    lses[0][0] += 500
    assert_merges(outs, [lse + offset for lse in lses])


def constant(device, value, lse):
    return torch.full((1, 1, 64), value, device=device), torch.full((1, 1), lse, device=device)


def merged_constants(*pairs):
    out, lse = regard.merge(*zip(*pairs, strict=True))
    return out.unique().tolist(), lse.item()


@pytest.mark.parametrize("leftover", [0.0, math.nan, math.inf])
def test_an_empty_part_adds_nothing(device, leftover):
    empty, full = constant(device, leftover, -math.inf), constant(device, 3.0, 0.5)
    assert merged_constants(empty, empty) == ([0], -math.inf)
    assert merged_constants(empty, full) == ([3], pytest.approx(0.5))
    assert merged_constants(full, empty, empty) == ([3], pytest.approx(0.5))


def test_split_keys_merge_into_whole_attention():
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 50, 4, 32)
    pieces = [slice(0, 13), slice(13, 13), slice(13, 50)]
    partial = [regard.attention(q, k[:, keys], v[:, keys], return_lse=True) for keys in pieces]
    merged = regard.merge(*zip(*partial, strict=True))
    torch.testing.assert_close(merged, regard.attention(q, k, v, return_lse=True))


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_replay_reads_the_parts_afresh(device):
    outs, lses = parts(device, 2, (4, 8))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, _ = regard.merge(outs, lses)
    lses[0].fill_(-math.inf)
    graph.replay()
    torch.testing.assert_close(out, outs[1])


@pytest.mark.parametrize(
    ("error", "message", "spoil"),
    [
        (ValueError, "outs is empty", lambda o, s: ([], [])),
        (ValueError, "lses", lambda o, s: (o, s[:1])),
        (ValueError, "outs[1] has shape [3, 8]", lambda o, s: ([o[0], o[1][:3]], s)),
        (ValueError, "lses[1] has shape [4, 1]", lambda o, s: (o, [s[0], s[1][:, None]])),
        (TypeError, "outs[0] has dtype int32", lambda o, s: ([x.int() for x in o], s)),
        (TypeError, "outs[1] has dtype float16", lambda o, s: ([o[0], o[1].half()], s)),
        (TypeError, "lses[0] has dtype float64", lambda o, s: (o, [s[0].double(), s[1]])),
    ],
)
def test_a_bad_argument_is_named(device, error, message, spoil):
    with pytest.raises(error, match=re.escape(message)):
        regard.merge(*spoil(*parts(device, 2, (4, 8))))
