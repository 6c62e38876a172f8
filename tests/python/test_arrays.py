"""NumPy and DLPack arrays, Python values, and the lifetimes and threads of a call."""

import gc
import resource
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import regard


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def qkv(dtype=np.float32):
    return [normal(6, 2, 8, dtype=dtype, seed=seed) for seed in range(3)]


def assert_attends(out, q, k, v, tolerance=1e-5):
    q, k, v = (np.asarray(x, np.float64) for x in (q, k, v))
    weights = np.exp(np.einsum("ihc,jhc->hij", q, k) / np.sqrt(q.shape[-1]))
    wanted = np.einsum("hij,jhc->ihc", weights / weights.sum(-1, keepdims=True), v)
    assert np.linalg.norm(np.asarray(out, np.float64) - wanted) < tolerance * np.linalg.norm(wanted)


def run_python(code):
    return subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=120, check=True
    )


def unaligned(x):
    shifted = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    shifted[...] = x
    return shifted


LAYOUTS = {
    "reversed": lambda x: x[::-1, ::-1, ::-1].copy()[::-1, ::-1, ::-1],
    "fortran": np.asfortranarray,
    "stepped": lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    "unaligned": unaligned,
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_layouts_are_read_and_written_in_place(layout):
    inputs = qkv()
    out = layout(np.zeros_like(inputs[0]))
    assert regard.attention(*map(layout, inputs), out=out) is out
    assert_attends(out, *inputs)


def test_read_only_inputs():
    q, k, v = qkv()
    q.flags.writeable = False
    k = np.broadcast_to(k[:, :1], k.shape)
    assert_attends(regard.attention(q, k, v), q, k, v)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(np.float64, 1e-12), (np.float16, 1e-3), (ml_dtypes.bfloat16, 5e-3)]
)
def test_results_have_the_dtype_of_q(dtype, tolerance):
    inputs = qkv(dtype)
    out, lse = regard.attention(*inputs, return_lse=True)
    assert (type(out), out.dtype, lse.dtype, lse.shape) == (np.ndarray, dtype, np.float32, (6, 2))
    assert_attends(out, *inputs, tolerance)


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_fp8_keys(dtype):
    q, k, v = qkv()
    k, v = k.astype(dtype), v.astype(dtype)
    assert_attends(regard.attention(q, k, v), q, k, v)


def in_a_record(x):
    records = np.zeros(x.shape, [("value", x.dtype), ("tag", np.uint8)])
    return records["value"]


@pytest.mark.parametrize(
    ("spoil", "error", "words"),
    [
        (lambda x: x.astype(x.dtype.newbyteorder()), TypeError, "has dtype .f4.*byte order"),
        (lambda x: x.astype(np.complex64), TypeError, "has dtype complex64"),
        (lambda x: x.astype(object), TypeError, "has dtype object"),
        (lambda x: x.astype(ml_dtypes.float8_e4m3), TypeError, "has dtype float8_e4m3"),
        (lambda x: x.astype(ml_dtypes.float8_e4m3fnuz), TypeError, "has dtype float8_e4m3fnuz"),
        (np.ma.masked_array, TypeError, "is .*not masked"),
        (lambda x: x.tolist(), TypeError, r"is .*\(list\); expected a NumPy array"),
        (lambda x: "x", TypeError, "is 'x'"),
        (in_a_record, ValueError, "has a stride of 5 bytes"),
        (lambda x: x[None, None], ValueError, r"has shape \[1, 1, 6, 2, 8\]"),
        (lambda x: np.zeros((), x.dtype), ValueError, r"has shape \[\]"),
    ],
)
@pytest.mark.parametrize("name", ["q", "k", "v", "out"])
def test_unusable_arrays_are_named(name, spoil, error, words):
    arguments = dict(zip("qkv", qkv(), strict=True), out=np.zeros((6, 2, 8), np.float32))
    arguments[name] = spoil(arguments[name])
    with pytest.raises(error, match=f"(?s)^{name} ({words})"):
        regard.attention(**arguments)


def test_read_only_outputs_are_refused():
    q, k, v = qkv()
    frozen = np.zeros_like(q)
    frozen.flags.writeable = False
    with pytest.raises(ValueError, match="out is read-only"):
        regard.attention(q, k, v, out=frozen)
    with pytest.raises(ValueError, match="out is read-only"):
        regard.attention(q, k, v, out=Foreign(frozen))
    with pytest.raises(ValueError, match="v_cache is read-only"):
        regard.write_kv(k, v, np.zeros_like(q)[None], frozen[None], np.arange(6))
    assert not frozen.any()


class Bare:
    """An array of a library that Regard has never heard of."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **keywords):
        return self.array.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class Old(Bare):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class Foreign(Bare):
    def __array_namespace__(self):
        return Foreign.Namespace

    class Namespace:
        @staticmethod
        def from_dlpack(array):
            return Foreign(np.from_dlpack(array))


@pytest.mark.parametrize("kind", [Bare, Old, Foreign])
def test_dlpack(kind):
    inputs = [x[::-1] for x in qkv()]
    out, lse = regard.attention(*map(kind, inputs), return_lse=True)
    assert_attends(np.from_dlpack(out), *inputs)
    merged, doubled = regard.merge([out, out], [lse, lse])
    assert_attends(np.from_dlpack(merged), *inputs)
    np.testing.assert_allclose(np.from_dlpack(doubled), np.from_dlpack(lse) + np.log(2), 1e-6)


def test_a_dlpack_result_is_of_the_kind_of_q():
    q, k, v = qkv()
    assert type(regard.attention(Foreign(q), k, v)) is Foreign
    assert type(regard.attention(q, Foreign(k), Foreign(v))) is np.ndarray
    out = Foreign(np.zeros_like(q))
    assert regard.attention(q, k, v, out=out) is out
    assert_attends(out.array, q, k, v)


@pytest.mark.parametrize("kind", [np.asarray, Old, Foreign])
def test_a_plan_keeps_its_options_and_nothing_else(kind):
    q, k, v = qkv()
    offsets = np.array([0, 6, 6])
    plan = regard.plan(kind(q), k, v, cu_seqlens_q=kind(offsets))
    plan(kind(q), k, v)
    watched = [weakref.ref(x) for x in (q, k, v, offsets)]
    del q, k, v, offsets
    gc.collect()
    assert [ref() is not None for ref in watched] == [False, False, False, True]
    watched[-1]()[1] = 2
    inputs = qkv()
    assert_attends(plan(*inputs)[:2], *(x[:2] for x in inputs))
    del plan
    assert watched[-1]() is None


def test_a_plan_writes_to_the_out_that_it_was_made_with():
    inputs = qkv()
    out, other = np.zeros_like(inputs[0]), np.zeros_like(inputs[0])
    plan = regard.plan(*inputs, out=out, return_lse=True)
    assert plan(*inputs, out=other)[0] is other
    assert not out.any()
    assert plan(*inputs)[0] is out
    assert_attends(out, *inputs)


@pytest.mark.parametrize(
    "options",
    [
        {"cu_seqlens_q": [0, 2, 6]},
        {"sinks": [1, 2.5], "alibi_slopes": (0.5, 0.25), "k_scale": [0.5, 2.0]},
        {"mask": [True, False] * 3},
        {"mask": [0.0, -np.inf] * 3},
        {"indices": [[0, -1, 3]] * 6},
    ],
)
def test_lists_stand_for_arrays(options):
    arrays = {name: np.array(value) for name, value in options.items()}
    out = regard.attention(*qkv(), **options)
    np.testing.assert_array_equal(out, regard.attention(*qkv(), **arrays))
    assert not np.allclose(out, regard.attention(*qkv()))


def test_numpy_scalars_stand_for_numbers():
    given = {"scale": np.float32(0.5), "causal": np.True_, "window": [np.int32(2), 0]}
    np.testing.assert_array_equal(
        regard.attention(*qkv(), **given, v_scale=np.float16(2)),
        regard.attention(*qkv(), scale=0.5, causal=True, window=(2, 0), v_scale=2),
    )


def test_the_typed_options_are_the_known_ones_and_none_leaves_each_out():
    typed = {*regard.Options.__annotations__, "return_lse"}
    with pytest.raises(TypeError, match="unknown option 'dropout_p'") as refusal:
        regard.attention(*qkv(), dropout_p=None)
    assert set(str(refusal.value).partition("known options: ")[2].split(", ")) == typed
    assert_attends(regard.attention(*qkv(), **dict.fromkeys(typed)), *qkv())


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"causal": "false"}, TypeError, "causal is 'false'"),
        ({"causal": 1}, TypeError, "causal is 1"),
        ({"scale": "1"}, TypeError, "scale is '1'"),
        ({"scale": True}, TypeError, "scale is True"),
        ({"scale": 10**400}, ValueError, "scale is 1000"),
        ({"k_scale": "1"}, TypeError, "k_scale is '1'"),
        ({"window": 4}, TypeError, "window is 4"),
        ({"window": (1, 2, 3)}, TypeError, r"window is \(1, 2, 3\)"),
        ({"window": (1.5, 0)}, TypeError, r"window\[0\] is 1.5"),
        ({"max_seqlen_q": 2**64}, ValueError, "max_seqlen_q is 18446744073709551616"),
        ({"cu_seqlens_q": 6}, TypeError, "cu_seqlens_q is 6"),
        ({"cu_seqlens_q": [0, 5.5]}, TypeError, "cu_seqlens_q is a list of float64"),
        ({"mask": [1, 0] * 3}, TypeError, "mask is a list of int64"),
        ({"indices": [[0], [0, 1]]}, ValueError, "indices is not a rectangular list"),
    ],
)
@pytest.mark.parametrize("function", [regard.attention, regard.plan])
def test_wrong_python_values_are_named(function, options, error, words):
    with pytest.raises(error, match=words):
        function(*qkv(), **options)


def test_a_workspace_is_contiguous_and_apart_from_the_arrays():
    inputs = qkv()
    plan = regard.plan(*inputs)
    space = np.zeros(2 * plan.workspace_bytes + 1024, np.uint8)
    assert_attends(plan(*inputs, workspace=space[1:]), *inputs)
    with pytest.raises(ValueError, match=r"workspace.* is not contiguous"):
        plan(*inputs, workspace=space[::2])
    with pytest.raises(ValueError, match=r"workspace .*out"):
        plan(*inputs, workspace=space, out=space[:384].view(np.float32).reshape(6, 2, 8))


def test_a_result_too_large_is_a_memory_error():
    q = np.broadcast_to(np.float32(0), (2**29, 2**18, 8))
    for kind in (np.asarray, Foreign):
        with pytest.raises(MemoryError):
            regard.attention(kind(q), q[:1], q[:1], backend="reference")


def test_repeated_runs_touch_no_fresh_pages():
    q, k = normal(64, 8, 64), normal(8192, 8, 64)
    plan = regard.plan(q, k, k, out=np.zeros_like(q))
    plan(q, k, k)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(10):
        plan(q, k, k)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 200


def test_one_plan_on_many_threads():
    layers = [[normal(90, 2, 16, seed=3 * layer + n) for n in range(3)] for layer in range(16)]
    plan = regard.plan(*layers[0])
    with ThreadPoolExecutor(4) as pool:
        for out, layer in zip(pool.map(lambda x: plan(*x), layers), layers, strict=True):
            assert_attends(out, *layer)


def test_first_calls_may_race_and_torch_is_never_imported():
    result = run_python("""
import sys, concurrent.futures, numpy as np, regard
sys.setswitchinterval(1e-6)
q = np.ones((4, 1, 8), np.float32)
with concurrent.futures.ThreadPoolExecutor(8) as pool:
    print(sum(pool.map(lambda _: regard.attention(q, q, q, cu_seqlens_q=[0, 4]).sum(), range(8))))
kept = regard.plan(q, q, q)
print("torch" in sys.modules)
""")
    assert (result.stdout.split(), result.stderr) == (["256.0", "False"], "")
