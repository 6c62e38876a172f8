"""The operations as PyTorch operators: opcheck, `torch.compile`, other tracers and autograd."""

import re
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch._functorch.config
import torch._inductor.config
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import regard
import regard._ops


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.manual_seed(0)
    torch.compiler.reset()
    # PyTorch's disk caches do not notice that an operator's Python code has changed.
    with (
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


def compiled(function, **settings):
    """Traced and functionalised as by default, but with no C++ to compile."""
    return torch.compile(function, fullgraph=True, backend="aot_eager", **settings)


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def qkv(tokens=10):
    return torch.randn(tokens, 4, 16), torch.randn(tokens, 2, 16), torch.randn(tokens, 2, 8)


def tables(tokens=10, pairs=8):
    angles = torch.randn(tokens, pairs)
    return angles.cos(), angles.sin()


def caches(dtype=torch.float32):
    return torch.zeros(8, 4, 2, 16, dtype=dtype), torch.zeros(8, 4, 2, 8, dtype=dtype)


OPERATOR_CALLS = {
    "attention": lambda: (qkv(), {"cu_seqlens_q": torch.tensor([0, 3, 10]), "max_seqlen_q": 7}),
    "attention with lse": lambda: (
        [x.transpose(0, 1).contiguous().transpose(0, 1)[None].bfloat16() for x in qkv()],
        {"return_lse": True, "window": (3, 1), "sinks": torch.randn(4), "scale": 0.3},
    ),
    "attention_into": lambda: ((*qkv(), torch.zeros(10, 4, 8)), {"return_lse": True}),
    "write_kv": lambda: (
        (*qkv()[1:], *caches(), torch.arange(10)),
        {"k_scale": 2.0, "v_scales": torch.tensor([1.0, 3.0])},
    ),
    "merge": lambda: (([qkv()[0], qkv()[0]], [torch.randn(10, 4), torch.randn(10, 4)]), {}),
    "rotary": lambda: ((*qkv()[:2], *tables(pairs=4)), {"rotary_size": 8, "interleaved": True}),
    "rotary_inplace": lambda: ((*qkv()[:2], *tables()), {}),
}


@pytest.mark.parametrize("call", OPERATOR_CALLS)
def test_opcheck(call):
    operator = getattr(torch.ops.regard, call.split()[0]).default
    results = torch.library.opcheck(operator, *OPERATOR_CALLS[call]())
    assert set(results.values()) == {"SUCCESS"}


def test_opcheck_with_autograd_recording():
    q, k, v = qkv()
    # The fourth check runs a backward pass.
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    results = torch.library.opcheck(
        torch.ops.regard.attention.default, (q.requires_grad_(), k, v), test_utils=checks
    )
    assert results == dict.fromkeys(checks, "SUCCESS")


OPTION_CALLS = {
    "ragged": lambda: (
        qkv(),
        {
            "cu_seqlens_q": [0, 3, 9],
            "cu_seqlens_k": np.array([0, 5, 10]),
            "max_seqlen_q": 6,
            "max_seqlen_k": torch.tensor(5),
            "attn_type": "decoder",
            "alibi_slopes": [1, 0.1, 0.2, 0.3],
            "prefix_ranges": [[[2, 5]], [[0, 0]]],
            "mask": [0.1, -0.7, 0.3, 0.0, 1.1],
            "backend": "reference",
            "softcap": None,
        },
    ),
    "dense": lambda: (
        [x.unflatten(0, (2, 5)) for x in qkv()],
        {
            "seq_lens": torch.tensor([4, 3]),
            "seq_lens_q": [2, 4],
            "seq_starts": (1, 0),
            "seq_starts_q": [0, 1],
            "window": [2, 1],
            "scale": 1,
            "softcap": 1.5,
            "sinks": torch.randn(4),
            "mask": [True, False, True, True, True],
            "prefix_ranges": torch.zeros(2, 0, 2, dtype=torch.int32),
            "vision": True,
            "return_lse": True,
        },
    ),
    "paged": lambda: (
        (qkv(2)[0], *(torch.randn_like(x).to(torch.float8_e4m3fn) for x in caches())),
        {
            "block_table": [[5, 2]],
            "seq_lens": [7],
            "indices": [[0, 6, -1], [6, 2, 3]],
            "k_scale": 0.5,
            "v_scale": [2, 3],
            "causal": True,
            "batch_invariant": True,
            "validate": True,
        },
    ),
}


@pytest.mark.parametrize("call", OPTION_CALLS)
def test_options_give_the_eager_bits(call):
    inputs, options = OPTION_CALLS[call]()
    assert_same(
        compiled(regard.attention)(*inputs, **options), regard.attention(*inputs, **options)
    )


def decoder_step(fused, cos, sin, cache, slots, block_table, seq_lens, out):
    """All six operators, on views of a fused projection and of a cache that holds k beside v."""
    q, k, v = fused.unbind(1)
    k_cache, v_cache = cache.split(16, -1)
    q, k = regard.rotary(q, k, cos, sin, inplace=True)
    regard.write_kv(k, v, k_cache, v_cache, slots)
    paged = {"block_table": block_table, "seq_lens": seq_lens, "causal": True}
    first = regard.attention(q, k_cache, v_cache, **paged, out=out, return_lse=True)
    q, k = regard.rotary(q, k, cos, sin, interleaved=True)
    second = regard.attention(q, k, v, max_seqlen_q=q.shape[0], return_lse=True)
    return regard.merge([first[0], second[0]], [first[1], second[1]])


def step_inputs(tokens):
    torch.manual_seed(tokens)
    return (
        torch.randn(tokens, 3, 2, 16),
        *tables(tokens),
        torch.randn(9, 4, 2, 32),
        torch.arange(tokens) + 3,
        torch.arange(9)[None],
        torch.tensor([tokens + 3]),
        torch.zeros(tokens, 2, 16),
    )


def assert_steps_match(step, lengths):
    for tokens in lengths:
        inputs, eager_inputs = step_inputs(tokens), step_inputs(tokens)
        assert_same(step(*inputs), decoder_step(*eager_inputs))
        assert_same(inputs, eager_inputs)


def test_one_graph_serves_every_length():
    counter = CompileCounterWithBackend("aot_eager")
    step = torch.compile(decoder_step, fullgraph=True, dynamic=True, backend=counter)
    assert_steps_match(step, [5, 11, 30])
    assert counter.frame_count == 1


def whole_step(q, k, v, cos, sin, k_cache, v_cache, slots, table, lengths):
    """Only Regard's operators, so that Inductor has no C++ to compile."""
    q, k = regard.rotary(q, k, cos, sin)
    old = regard.attention(
        q, k_cache, v_cache, block_table=table, seq_lens=lengths, return_lse=True
    )
    regard.write_kv(k, v, k_cache, v_cache, slots)
    new = regard.attention(q, k, v, causal=True, return_lse=True)
    return regard.merge([old[0], new[0]], [old[1], new[1]])


def test_inductor_with_reduced_overhead():
    step = torch.compile(whole_step, fullgraph=True, dynamic=True, mode="reduce-overhead")
    ours, eager, cached = caches(), caches(), 0
    for stance, tokens in (("default", 5), ("fail_on_recompile", 11), ("fail_on_recompile", 7)):
        inputs = *qkv(tokens), *tables(tokens)
        places = torch.arange(tokens) + cached, torch.arange(8)[None], torch.tensor([cached])
        with torch.compiler.set_stance(stance):
            assert_same(step(*inputs, *ours, *places), whole_step(*inputs, *eager, *places))
        assert_same(ours, eager)
        cached += tokens


def test_a_replayed_step_follows_its_inputs(device):
    """On a GPU, the first call warms up, the second captures a CUDA graph and the rest replay."""

    def placed(arrays):
        return [x.to(device, torch.bfloat16 if x.is_floating_point() else None) for x in arrays]

    counters.clear()
    step = torch.compile(whole_step, fullgraph=True, mode="reduce-overhead")
    ours, eager = placed(caches()), placed(caches())
    for cache in ours:
        torch._dynamo.mark_static_address(cache)
    for cached in range(0, 30, 5):
        inputs = placed([*qkv(5), *tables(5)])
        places = placed([torch.arange(5) + cached, torch.arange(8)[None], torch.tensor([cached])])
        torch.compiler.cudagraph_mark_step_begin()
        assert_same(step(*inputs, *ours, *places), whole_step(*inputs, *eager, *places))
        assert_same(ours, eager)
    assert device == "cpu" or counters["inductor"]["cudagraph_skips"] == 0


@pytest.mark.slow
def test_inductor_on_views():
    step = torch.compile(decoder_step, fullgraph=True, dynamic=True, mode="reduce-overhead")
    assert_steps_match(step, [5])
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_steps_match(step, [11, 30])


@pytest.mark.slow
def test_inductor_turns_a_dense_projection_in_place():
    linear = torch.nn.Linear(12, 3 * 2 * 16)

    def block(x, cos, sin):
        q, k, v = linear(x).unflatten(-1, (3, 2, 16)).unbind(2)
        regard.rotary(q, k, cos, sin, inplace=True)
        return regard.attention(q, k, v)

    step = torch.compile(block, fullgraph=True, dynamic=True)
    for stance, batch, tokens in (("default", 4, 5), ("fail_on_recompile", 7, 11)):
        inputs = torch.randn(batch, tokens, 12), *tables(tokens)
        with torch.no_grad(), torch.compiler.set_stance(stance):
            assert_close(step(*inputs), block(*inputs))


@pytest.mark.slow
def test_inductor_defers_the_refusal_of_a_backward_pass():
    linear, (q, _, _) = torch.nn.Linear(16, 16), qkv()
    out = torch.compile(lambda: regard.attention(q, linear(q), q), fullgraph=True)()
    assert_close(out, regard.attention(q, linear(q), q))
    with pytest.raises(RuntimeError, match="no backward pass"):
        out.sum().backward()


@pytest.mark.slow
def test_inductor_does_not_copy_a_cache_to_write_to_a_view_of_it():
    call, inputs = VIEW_WRITES["a layer's halves"]
    memory = torch.zeros(4, 2, 5, 7, 2, 16)
    step = torch.compile(call, fullgraph=True)
    _, (code,) = run_and_get_code(step, qkv(6)[1], torch.arange(6), *inputs(memory))
    assert "_stage_kv" in code
    assert not re.search(r"empty_strided_cpu\(\([^)]*5, 7, 2, 16", code)


def write(k, k_cache, v_cache, slots):
    regard.write_kv(k, -k, k_cache, v_cache, slots, k_scale=0.5, v_scale=[2.0, 4.0])


# A call, and its inputs within memory of `[layers, 2, blocks, block_size, heads, size]`.
VIEW_WRITES = {
    "a layer's halves": (
        lambda k, slots, cache: write(k, cache[2, 0], cache[2, 1], slots),
        lambda memory: [memory[1:]],
    ),
    "split rows": (
        lambda k, slots, cache: write(k, *cache.split(16, -1), slots),
        lambda memory: [memory[1].view(5, 7, 2, 32)],
    ),
    "halves of a strided input": (
        lambda k, slots, cache: write(k, cache[0], cache[1], slots),
        lambda memory: [memory[1].transpose(1, 2)],
    ),
    "inputs that share memory": (
        lambda k, slots, *halves: write(k, *halves, slots),
        lambda memory: [memory[1, 0], memory[1, 1]],
    ),
    "out": (
        lambda k, slots, out: regard.attention(k, k, k, out=out[len(k) : 2 * len(k)]),
        lambda memory: [memory[1].view(-1, 2, 16)],
    ),
    "rotary": (
        lambda k, slots, x: regard.rotary(x[:, 0], x[:, 1], k[:, 0, :8], k[:, 1, :8], inplace=True),
        lambda memory: [memory[1].view(-1, 2, 2, 16)[:6]],
    ),
}


@pytest.mark.parametrize(
    ("name", "backend", "dynamic"),
    [
        *((name, "aot_eager", False) for name in VIEW_WRITES),
        *(
            pytest.param(
                name, "inductor", dynamic, marks=pytest.mark.slow if index or dynamic else ()
            )
            for index, name in enumerate(VIEW_WRITES)
            for dynamic in (False, True)
        ),
    ],
)
def test_a_write_to_a_view_lands_in_its_place(name, backend, dynamic):
    call, inputs = VIEW_WRITES[name]
    step = torch.compile(call, fullgraph=True, dynamic=dynamic, backend=backend)
    memory = torch.randn(4, 2, 5, 7, 2, 16)
    eager_memory = memory.clone()
    for slots in ([3, 34, 0, 9, 8, 20], [-1, 5, -1, 7, 1, -1], [-1] * 6):
        k, slots = qkv(6)[1], torch.tensor(slots)
        with torch.inference_mode():
            step(k, slots, *inputs(memory))
        call(k, slots, *inputs(eager_memory))
        assert_same(memory, eager_memory)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_view_of_an_fp8_cache_checks_its_slots(backend):
    def call(k, cache, slots):
        write(k, cache[0], cache[1], slots)

    step = torch.compile(call, fullgraph=True, backend=backend)
    k, cache = qkv(3)[1] * 200, torch.zeros(2, 3, 4, 2, 16, dtype=torch.float8_e4m3fn)
    eager_cache = cache.clone()
    step(k, cache, torch.tensor([11, -1, 2]))
    call(k, eager_cache, torch.tensor([11, -1, 2]))
    for slots, words in (([0, 12, 1], r"slots\[1\] is 12"), ([4, 1, 4], "are both 4")):
        with pytest.raises(ValueError, match=words):
            step(k, cache, torch.tensor(slots))
    assert_same(cache.float(), eager_cache.float())


def test_a_latent_cache():
    def step(q, k, cache):
        regard.write_kv(k, k[..., :8], cache, cache[..., :8], [4, 5, 6])
        return regard.attention(q, cache, cache[..., :8], block_table=[[1]], seq_lens=[3])

    q, k, _ = qkv(3)
    assert_close(compiled(step)(q, k, caches()[0]), regard.attention(q, k, k[..., :8]))


class Layer(torch.nn.Module):
    def forward(self, q, k, v):
        return regard.attention(q, k, v, causal=True)


def exported(layer, inputs):
    tokens = {0: torch.export.Dim("tokens")}
    return torch.export.export(layer, inputs, dynamic_shapes=[tokens] * 3).module()


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*:DeprecationWarning")
@pytest.mark.parametrize(
    "trace",
    [exported, getattr(torch.jit, "trace", None), lambda layer, inputs: make_fx(layer)(*inputs)],
)
def test_other_tracers_record_the_operator(trace):
    if trace is None:
        pytest.skip("this PyTorch has no torch.jit.trace")
    inputs = qkv(7)
    assert_same(trace(Layer(), qkv())(*inputs), Layer()(*inputs))


def test_eager_calls_skip_the_dispatcher():
    def operators(function):
        with torch.autograd.profiler.profile() as profile:
            function(*step_inputs(5))
        return {event.name for event in profile.function_events if "regard::" in event.name}

    assert operators(decoder_step) == set()
    assert len(operators(make_fx(decoder_step)(*step_inputs(5)))) == 6


def test_torch_is_not_imported_for_numpy_arrays():
    program = """
import sys, numpy, regard
x = numpy.ones((3, 1, 4), "f4")
regard.merge([regard.attention(x, x, x)], [x[..., 0]])
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.slow
def test_the_first_call_may_be_a_compiled_one():
    program = """
import regard, torch
x = torch.ones(3, 1, 4)
attend = torch.compile(lambda x: regard.attention(x, x, x), fullgraph=True, backend="eager")
attend(x)
with torch.compiler.set_stance("fail_on_recompile"):
    assert torch.allclose(attend(x), x)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"cu_seqlens_q": [0, 11]}, ValueError, r"cu_seqlens_q\[1\] is 11"),
        ({"cu_seqlens_q": [0.0, 10.0]}, TypeError, "cu_seqlens_q has dtype"),
        ({"out": torch.zeros(1, 4, 8)}, ValueError, "out has shape"),
        ({"backend": "hopper"}, regard.Unsupported, "hopper"),
        ({"dropout": None}, TypeError, "unknown option 'dropout'"),
        ({"k_scales": torch.ones(2)}, TypeError, "unknown option 'k_scales'"),
    ],
)
def test_a_compiled_call_raises_the_eager_error(options, error, words):
    with pytest.raises(error, match=words):
        torch.compile(lambda *x: regard.attention(*x, **options), backend="aot_eager")(*qkv())


def test_a_scale_cannot_be_given_twice():
    with pytest.raises(ValueError, match=r"k_scale is 2\.0, but k_scales was given too"):
        torch.ops.regard.attention(*qkv(), k_scale=2.0, k_scales=torch.ones(2))


def through_out(x, plain):
    out = torch.zeros_like(plain)
    regard.attention(plain, plain, x, out=out)
    return out


def through_cache(x, plain):
    cache = torch.zeros(2, 3, 4, 4, 16)
    regard.write_kv(plain, x, cache[0], cache[1], torch.arange(10))
    return cache


DIFFERENTIATED = {
    "attention": lambda x, plain: regard.attention(plain, x, plain),
    "lse": lambda x, plain: regard.attention(*[plain] * 3, sinks=x[0, :, 0], return_lse=True)[1],
    "out": through_out,
    "write_kv": through_cache,
    "merge": lambda x, plain: regard.merge([plain], [x[..., 0]])[0],
    "rotary": lambda x, plain: regard.rotary(plain, x, plain[:, 0, :8], plain[:, 1, :8])[1],
    "rotary_inplace": lambda x, plain: regard.rotary(
        plain.clone(), plain.clone(), x[:, 0, :8], x[:, 1, :8], inplace=True
    )[0],
}


@pytest.mark.parametrize(
    "prepare", [lambda function: function, compiled], ids=["eager", "compiled"]
)
@pytest.mark.parametrize("name", DIFFERENTIATED)
def test_forward_runs_and_backward_raises(name, prepare):
    x, plain = qkv()[0].requires_grad_(), qkv()[0]
    result = prepare(DIFFERENTIATED[name])(x, plain)
    assert_same(result.detach(), DIFFERENTIATED[name](x.detach(), plain))
    with pytest.raises(RuntimeError, match="no backward pass"):
        (result.sum() + x.sum()).backward()
