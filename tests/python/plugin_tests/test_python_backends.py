"""`regard.register_backend`."""

import concurrent.futures
import gc
import pickle

import numpy as np
import pytest
import torch

import regard

EVERYTHING = regard.backends()["reference"]


class Relay(regard.Backend):
    """Hands each call to `reference`, and keeps what it was given."""

    name = "relay"
    capabilities = EVERYTHING

    def attend(self, q, k, v, **options):
        self.q, self.options = q, options
        return regard.attention(q, k, v, backend="reference", **options)


@pytest.fixture
def register():
    names = []

    def add(base=Relay, **members):
        backend = type("Mine", (base,), members)()
        regard.register_backend(backend)
        names.append(backend.name)
        return backend

    yield add
    for name in names:
        regard.unregister_backend(name)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def fails_with(error):
    def method(*arguments, **options):
        raise error

    return method


@pytest.mark.parametrize(("arrays", "kind"), [("numpy", np.ndarray), ("torch", torch.Tensor)])
@pytest.mark.parametrize(
    "options",
    [
        {"causal": True, "window": (2, 0), "softcap": 3.0, "k_scale": 0.5, "v_scale": [2.0, 3.0]},
        {"cu_seqlens_q": [0, 2, 6], "indices": [[0, -1]] * 6, "sinks": [1.0, 2.0]},
        {"mask": [True, False] * 3, "prefix_ranges": [[[0, 4]]], "attn_type": "decoder"},
    ],
    ids=["scores", "ragged", "masks"],
)
def test_a_call_arrives_as_its_caller_made_it(register, arrays, kind, options):
    backend = register(arrays=arrays)
    q, k, v = normal(3, 6, 2, 8)[:, ::-1]
    out = np.full_like(q, np.nan)[::-1]
    _, lse = regard.attention(q, k, v, out=out, return_lse=True, **options)
    want = regard.attention(q, k, v, backend="reference", return_lse=True, **options)
    np.testing.assert_array_equal(out, want[0])
    np.testing.assert_array_equal(lse, want[1])
    assert isinstance(backend.q, kind)


def test_options_that_ask_for_nothing_are_left_out(register):
    backend = register()
    regard.attention(*normal(3, 5, 1, 4), window=(-1, -1), k_scale=1, validate=True, vision=True)
    assert backend.options == {"causal": False, "scale": 0.5, "max_seqlen_q": 5, "max_seqlen_k": 5}
    assert not backend.q.flags.writeable


@pytest.mark.parametrize("arrays", ["numpy", "torch"])
def test_bfloat16_and_fp8_are_lent(register, arrays):
    register(arrays=arrays)
    q, cache = torch.randn(4, 1, 16).bfloat16(), torch.randn(4, 1, 16).to(torch.float8_e4m3fn)
    want = regard.attention(q, cache, cache, backend="reference")
    assert torch.equal(regard.attention(q, cache, cache, backend="relay"), want)


def test_a_plan_reads_its_options_afresh_on_any_thread_and_outlives_its_backend():
    regard.register_backend(Relay())
    q, k, v = normal(3, 1, 6, 1, 8)
    lengths = np.array([6])
    plan = regard.plan(q, k, v, seq_lens=lengths)
    regard.unregister_backend("relay")
    lengths[0] = 1
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for out in pool.map(lambda _: plan(q, k, v), range(8)):
            np.testing.assert_array_equal(out[0, -1], v[0, 0])
    assert (plan.backend, regard.plan(q, k, v).backend) == ("relay", "cpu")


def test_an_array_that_a_backend_keeps_stays_valid(register):
    backend = register()
    q = np.full((2**18, 1, 64), 7, np.float32)  # So large that freeing it unmaps it.
    regard.attention(q[-1:], q[:1], q[:1])
    del q
    gc.collect()
    assert backend.q.min() == 7


def test_it_gets_nothing_that_it_did_not_declare(register):
    register(capabilities=regard.Capabilities())
    q = normal(4, 1, 8)
    assert regard.plan(q, q, q, causal=True).backend == "relay"
    choice = regard.plan(q, q, q, softcap=1).selection
    assert [reason.code for reason in choice.rejected["relay"]] == ["attn_type", "softcap"]


@pytest.mark.parametrize(
    ("method", "code"), [("probe", "unavailable"), ("load", "unavailable"), ("plan", "plan_failed")]
)
@pytest.mark.parametrize(
    ("error", "words"), [(regard.Declined("not now"), "not now"), (KeyError(3), "KeyError: 3")]
)
def test_what_it_raises_before_a_run_is_a_reason(register, method, code, error, words):
    register(**{method: fails_with(error)})
    q = normal(4, 1, 8)
    choice = regard.plan(q, q, q).selection
    assert choice.backend == "cpu"
    assert [(reason.code, reason) for reason in choice.rejected["relay"]] == [(code, words)]
    with pytest.raises(regard.Unsupported, match=words):
        regard.attention(q, q, q, backend="relay")


@pytest.mark.parametrize(("method", "error"), [("plan", KeyboardInterrupt), ("attend", OSError)])
def test_an_interrupt_or_a_failed_run_reaches_the_caller(register, method, error):
    register(**{method: fails_with(error())})
    with pytest.raises(error):
        regard.attention(*normal(3, 4, 1, 8))


def test_it_is_loaded_once_and_only_when_it_is_chosen(register):
    devices = []
    register(capabilities=regard.Capabilities(), load=lambda self, device: devices.append(device))
    regard.select(regard.Config(head_size=8, attn_type="encoder"), "cpu")
    assert devices == []
    for size in (8, 16):
        regard.select(regard.Config(head_size=size), "cpu")
    assert [device.name for device in devices] == ["cpu"]


@pytest.mark.parametrize("result", [None, np.ones(8), (np.ones((4, 1, 8)), np.ones((4, 1)))])
def test_a_result_of_the_wrong_shape_is_an_error(register, result):
    register(attend=lambda *arguments, **options: result)
    with pytest.raises(RuntimeError, match=r"'relay' returned .* expected \[\(4, 1, 8\)\]"):
        regard.attention(*normal(3, 4, 1, 8))


def test_one_backend_may_declare_for_several_devices(register):
    on_gpu = regard.Capabilities(device="cuda", head_sizes=regard.Sizes(step=64))
    register(arrays="torch", capabilities=[regard.Capabilities(), on_gpu])
    assert str(regard.backends("cuda:sm80")["relay"].head_sizes) == "multiples of 64 up to 576"
    assert regard.select(regard.Config(head_size=8), "cpu").backend == "relay"
    assert regard.select(regard.Config(head_size=8), "cuda:sm80").backend == "cuda"


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"name": ""}, "has no name"),
        ({"name": "Cpu"}, "already registered"),
        ({"name": "TRITON_ATTN"}, "vLLM's name for cuda"),
        ({"name": 3}, "name is 3"),
        ({"attend": regard.Backend.attend}, "overrides neither"),
        ({"arrays": "jax"}, "arrays is 'jax'"),
        ({"capabilities": []}, "capabilities is empty"),
        ({"capabilities": {}}, "expected a regard.Capabilities"),
        ({"capabilities": [EVERYTHING] * 2}, "two entries"),
        ({"capabilities": regard.Capabilities(device="cuda")}, "none on the device cuda"),
        ({"capabilities": regard.Capabilities(device="gpu"), "arrays": "torch"}, "device is 'gpu'"),
        ({"capabilities": regard.Capabilities(features={"windows"})}, "a feature is 'windows'"),
        ({"capabilities": regard.Capabilities(dtypes="float32")}, "dtypes is 'float32'"),
        ({"capabilities": regard.Capabilities(head_sizes=[64])}, "expected a regard.Sizes"),
    ],
)
def test_a_faulty_declaration_is_refused(register, members, words):
    with pytest.raises((TypeError, ValueError), match=words):
        register(**members)
    assert "relay" not in regard.backends()


def test_only_a_python_backend_can_be_unregistered():
    with pytest.raises(ValueError, match="name is 'cpu'"):
        regard.unregister_backend("cpu")


def test_sizes():
    sizes = regard.Sizes(least=16, most=100, powers_of_two=True)
    assert [size for size in range(200) if size in sizes] == [16, 32, 64]
    assert pickle.loads(pickle.dumps(sizes)) == sizes != regard.Sizes(least=16, most=100)
    with pytest.raises(ValueError, match="step is 0"):
        regard.Sizes(step=0)


def test_a_plans_function_may_have_a_prepare_method(register):
    seen = []

    def plan(self, q, k, v, **options):
        def attend(q, k, v):
            return q

        attend.prepare = lambda: seen.append(options["seq_lens"].tolist())
        return attend

    q, lengths = normal(1, 3, 1, 8), np.array([3])
    register(plan=plan)
    planned = regard.plan(q, q, q, seq_lens=lengths)
    lengths[0] = 2
    planned.prepare()
    assert seen == [[2]]


def test_a_backend_that_knows_nothing_of_steps_gets_the_turned_queries(register):
    backend = register()
    q, caches = normal(1, 1, 1, 2), np.zeros((2, 1, 3, 1, 2), np.float32)
    plan = regard.plan(q, *caches)
    plan.prepare()
    plan.step(q, *caches, q, q, cos=np.zeros((3, 1)), sin=np.ones((3, 1)))
    gc.collect()
    assert backend.q.ravel().tolist() == [-q[0, 0, 0, 1], q[0, 0, 0, 0]]
