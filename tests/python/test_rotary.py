"""The rotary embedding, against complex multiplication in float64."""

import re

import numpy as np
import pytest
import torch

import regard

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


def arguments(device, dtype=torch.bfloat16, *, rows=(7,), heads=(4, 2), size=16, pairs=None):
    """A sound call. `rows` are the axes before the heads."""
    torch.manual_seed(0)
    q, k = (torch.randn(*rows, n, size, dtype=torch.float64).to(device, dtype) for n in heads)
    angles = torch.rand(*rows, size // 2 if pairs is None else pairs) * 2 * torch.pi
    return {"q": q, "k": k, "cos": angles.cos().to(device), "sin": angles.sin().to(device)}


def rotated(x, cos, sin, interleaved):
    x = x.cpu().double().clone()
    turn = torch.complex(cos.cpu().double(), sin.cpu().double()).unsqueeze(-2)
    pairs = turn.shape[-1]
    real = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
    imaginary = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    product = torch.complex(x[..., real], x[..., imaginary]) * turn
    x[..., real], x[..., imaginary] = product.real, product.imag
    return x


def check(call, **options):
    """The bound is one rounding to the dtype, and the error of the arithmetic before it."""
    interleaved = options.get("interleaved", False)
    before = [call[name].clone() for name in "qk"]
    results = regard.rotary(**call, **options)
    for name, original, result in zip("qk", before, results, strict=True):
        assert (result.dtype, result.device) == (original.dtype, original.device)
        torch.testing.assert_close(
            result.cpu().double(),
            rotated(original, call["cos"], call["sin"], interleaved),
            rtol=torch.finfo(result.dtype).eps / 2,
            atol=1e-14 if result.dtype == torch.float64 else 2e-6,
        )
        assert result is call[name] if options.get("inplace") else torch.equal(call[name], original)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_head_size(device, dtype, interleaved):
    for size in (2, 6, 12, 64, 72, 80, 128, 514, 2056):
        check(arguments(device, dtype, size=size), interleaved=interleaved)


@pytest.mark.parametrize("table_dtype", DTYPES, ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_tables_of_any_dtype(device, dtype, table_dtype):
    call = arguments(device, dtype)
    check(call | {name: (call[name].double() / 3).to(table_dtype) for name in ("cos", "sin")})


@pytest.mark.parametrize("heads", [(1, 1), (16, 16), (5, 3), (1, 8), (3, 0), (131, 67)], ids=str)
def test_any_numbers_of_heads_and_tokens(device, heads):
    for rows in ((1,), (101,), (3, 1), (2, 35)):
        check(arguments(device, rows=rows, heads=heads, size=72))


@pytest.mark.parametrize("rows", [(70_000,), (70_000, 1)], ids=str)
def test_more_rows_than_a_grid_axis_holds(device, rows):
    check(arguments(device, rows=rows, heads=(1, 1), size=2))


@pytest.mark.parametrize("rows", [(0,), (0, 3), (2, 0)], ids=str)
def test_no_tokens(device, rows):
    check(arguments(device, rows=rows))


@pytest.mark.parametrize("row", [0, slice(1)], ids=["no batch axis", "a batch of one"])
def test_one_table_for_the_whole_batch(device, row):
    call = arguments(device, rows=(3, 5))
    check(call | {"cos": call["cos"][row], "sin": call["sin"][row]})


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
def test_part_of_a_head(device, interleaved, inplace):
    for size, rotary_size in ((128, 32), (80, 20), (9, 4), (18, 16), (64, 64)):
        call = arguments(device, size=size, pairs=rotary_size // 2)
        check(call, interleaved=interleaved, rotary_size=rotary_size, inplace=inplace)


LAYOUTS = {
    "heads first": lambda x: x.transpose(-2, -3).contiguous().transpose(-2, -3),
    "every other element": lambda x: torch.stack([x, x], -1)[..., 0],
    "odd rows": lambda x: torch.nn.functional.pad(x, (0, 1))[..., :-1],
    "odd address": lambda x: torch.nn.functional.pad(x, (1, 7))[..., 1:-7],
}


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(device, layout, inplace):
    for name in ("q", "k", "cos", "sin"):
        call = arguments(device, rows=(2, 7))
        check(call | {name: LAYOUTS[layout](call[name])}, inplace=inplace)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("size", [64, 72, 80])
def test_views_of_a_fused_projection(device, size, inplace):
    call = arguments(device, rows=(33,), heads=(8, 2), size=size)
    fused = torch.cat([call["q"], call["k"], torch.full_like(call["k"], 7)], 1)
    call["q"], call["k"], v = fused.split([8, 2, 2], 1)
    for name in ("cos", "sin"):
        call[name] = call[name].repeat(1, 2)[:, : size // 2]
    check(call, inplace=inplace)
    assert (v == 7).all()


def test_q_and_k_may_be_one_array(device):
    call = arguments(device)
    check(call | {"k": call["q"]})


def test_a_quarter_turn_of_numpy_arrays():
    q = np.array([[[4.0, 3.0, 2.0, 1.0]]], np.float32)[..., ::-1]
    cos, sin = np.array([[0.0, 1.0]]), np.array([[1.0, 0.0]])
    assert regard.rotary(q, q, cos, sin)[0].tolist() == [[[-3, 2, 1, 4]]]
    assert regard.rotary(q, q, cos, sin, interleaved=True)[1].tolist() == [[[-2, 1, 3, 4]]]


def test_a_graph_can_capture_it(why_no_gpu):
    if why_no_gpu:
        pytest.skip(why_no_gpu)
    call = arguments("cuda")
    expected, _ = regard.rotary(**call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        q, _ = regard.rotary(**call)
    call["q"].neg_()
    graph.replay()
    assert torch.equal(q, -expected)


FAULTS = {
    "q has shape [4, 16]; expected [batch, tokens,": lambda c: {"q": c["q"][0]},
    "k has shape [6, 2, 16]": lambda c: {"k": c["k"][1:]},
    "k has shape [7, 2, 8]": lambda c: {"k": c["k"][..., :8]},
    "k has shape [1, 7, 2, 16]": lambda c: {"k": c["k"][None]},
    "q has head size 15, which is odd": lambda c: {name: c[name][..., 1:] for name in "qk"},
    "cos has shape [7, 16], but 16 elements": lambda c: {"cos": c["cos"].repeat(1, 2)},
    "cos has shape [7, 4], but 16 elements": lambda c: {"cos": c["cos"][:, :4]},
    "cos has shape [7, 8], but 8 elements": lambda c: {"rotary_size": 8},
    "cos has shape [1, 8]; expected [tokens, pairs]": lambda c: {"cos": c["cos"][:1]},
    "cos has shape [8]; expected [tokens, pairs]": lambda c: {"cos": c["cos"][0]},
    "cos has shape [2, 7, 8]; expected [batch, tokens, pairs]": lambda c: {
        name: x.expand(3 if name in "qk" else 2, *x.shape) for name, x in c.items()
    },
    "sin has shape [6, 8]": lambda c: {"sin": c["sin"][1:]},
    "rotary_size is 0": lambda c: {"rotary_size": 0},
    "rotary_size is 7": lambda c: {"rotary_size": 7},
    "rotary_size is 18": lambda c: {"rotary_size": 18},
    "q shares memory with k": lambda c: {"k": c["q"][:, :2], "inplace": True},
    "k shares memory with sin": lambda c: {
        "cos": c["cos"].bfloat16(),
        "sin": c["k"][:, 0, :8],
        "inplace": True,
    },
    "so its elements overlap": lambda c: {"k": c["k"][:1].expand(7, 2, 16), "inplace": True},
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named_before_anything_is_written(device, message):
    call = arguments(device)
    with pytest.raises(ValueError, match=re.escape(message)):
        regard.rotary(**call | FAULTS[message](call))
    assert all(torch.equal(call[name], x) for name, x in arguments(device).items())


WRONG_TYPES = {
    "q has dtype int32": lambda c: {"q": c["q"].int()},
    "k has dtype float32": lambda c: {"k": c["k"].float()},
    "cos has dtype int64": lambda c: {"cos": c["cos"].long()},
    "sin has dtype float16": lambda c: {"sin": c["sin"].half()},
    "cos is": lambda c: {"cos": None},
    "rotary_size is": lambda c: {"rotary_size": 0.5},
    "interleaved is": lambda c: {"interleaved": "yes"},
}


@pytest.mark.parametrize("message", WRONG_TYPES)
def test_a_wrong_type_is_named(message):
    call = arguments("cpu")
    with pytest.raises(TypeError, match=f"^{message}"):
        regard.rotary(**call | WRONG_TYPES[message](call))


def test_a_read_only_array_is_not_overwritten():
    call = {name: x.numpy() for name, x in arguments("cpu", torch.float32).items()}
    call["q"].flags.writeable = False
    with pytest.raises(ValueError, match=r"^q is read-only"):
        regard.rotary(**call, inplace=True)
