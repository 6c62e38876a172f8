"""PyTorch tensors: dtypes, views, autograd, streams and graphs."""

import pytest
import torch

import regard


class Plain(torch.Tensor):
    """A tensor as releases without the C exchange interface have it."""

    __dlpack_c_exchange_api__ = None


def qkv(device="cpu", dtype=torch.float32):
    fused = torch.randn(40, 3, 2, 64, generator=torch.Generator().manual_seed(0))
    return fused.to(device, dtype).unbind(1)


def assert_attends(out, q, k, v):
    heads_first = (x.detach().cpu().double().transpose(0, 1) for x in (q, k, v))
    wanted = torch.nn.functional.scaled_dot_product_attention(*heads_first).transpose(0, 1)
    tolerance = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 5e-3}[out.dtype]
    assert (out.detach().cpu().double() - wanted).norm() < tolerance * wanted.norm()


def require_a_backend(inputs):
    try:
        regard.plan(*inputs)
    except regard.Unsupported:
        pytest.skip("no backend serves this GPU")
    return inputs


@pytest.fixture
def gpu_qkv(why_no_gpu):
    if why_no_gpu:
        pytest.skip(why_no_gpu)
    return require_a_backend(qkv("cuda", torch.float16))


@pytest.mark.parametrize("kind", [torch.Tensor, Plain])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_results_are_like_q(device, dtype, kind):
    inputs = [x.as_subclass(kind) for x in require_a_backend(qkv(device, dtype))]
    out, lse = regard.attention(*inputs, return_lse=True, cu_seqlens_q=[0, 40])
    assert (type(out), out.dtype, out.device.type) == (kind, dtype, device)
    assert (lse.dtype, lse.device, lse.shape) == (torch.float32, out.device, (40, 2))
    assert_attends(out, *inputs)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_results_are_ordinary_tensors_of_the_current_mode(device, mode):
    with mode():
        out = regard.attention(*require_a_backend(qkv(device, torch.float16)))
        assert out.is_inference() == torch.is_inference_mode_enabled()
        assert out.is_contiguous()
        assert out.resize_(2 * out.numel()).fill_(1).all()


@pytest.mark.parametrize("kind", [torch.Tensor, Plain])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_fp8_keys(dtype, kind):
    q, k, v = qkv()
    k, v = k.to(dtype), v.to(dtype)
    assert_attends(regard.attention(q, k.as_subclass(kind), v.as_subclass(kind)), q, k, v)


def test_libraries_mix_on_the_host():
    q, k, v = qkv()
    assert_attends(regard.attention(q, k.numpy(), v.numpy()), q, k, v)


def test_empty_tensors():
    q, k, v = qkv()
    assert regard.attention(q[:0], k, v).shape == (0, 2, 64)
    assert not regard.attention(q, torch.empty(0, 2, 64), torch.empty(0, 2, 64)).any()


def test_an_empty_workspace_serves_only_a_plan_that_needs_none():
    inputs, empty = qkv(), torch.empty(0, dtype=torch.uint8)
    plan = regard.plan(*inputs, backend="reference")
    assert plan.workspace_bytes == 0
    assert_attends(plan(*inputs, workspace=empty), *inputs)
    with pytest.raises(ValueError, match="workspace"):
        regard.plan(*inputs, backend="cpu")(*inputs, workspace=empty)


def test_lazily_negated_views():
    q, k, v = qkv()
    negated = torch.complex(v, v).conj().imag
    assert negated.is_neg()
    assert_attends(regard.attention(q, k, negated), q, k, -v)
    with pytest.raises(ValueError, match="out is a lazily negated view"):
        regard.attention(q, k, v, out=negated)
    with pytest.raises(ValueError, match="sinks is a lazily negated view"):
        regard.plan(q, k, v, sinks=negated[0, :, 0])


@pytest.mark.parametrize(
    ("spoil", "error", "words"),
    [
        (lambda x: x.to("meta"), ValueError, "k is on meta"),
        (lambda x: x.to_sparse(), TypeError, "k has layout torch.sparse_coo"),
        (lambda x: torch.nested.nested_tensor([x], layout=torch.jagged), TypeError, "k has layout"),
        (lambda x: x.to(torch.int16), TypeError, "k has dtype torch.int16"),
        (lambda x: x.to(torch.complex64), TypeError, "k has dtype torch.complex64"),
        (lambda x: x.to(torch.float8_e5m2fnuz), TypeError, "k has dtype torch.float8_e5m2fnuz"),
    ],
)
def test_unusable_tensors_are_named(spoil, error, words):
    q, k, v = qkv()
    with pytest.raises(error, match=words):
        regard.attention(q, spoil(k), v)


@pytest.mark.parametrize("start", [0, 1])
def test_a_tensor_whose_storage_was_freed(start):
    q, k, v = qkv()
    freed = k.clone()[start:]
    freed.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="k is a Tensor with no memory"):
        regard.attention(q, freed, v[start:])


def test_an_option_that_moved_after_planning():
    sinks = torch.nn.Parameter(torch.zeros(2))
    plan = regard.plan(*qkv(), sinks=sinks)
    sinks.data = torch.ones(2)
    with pytest.raises(ValueError, match="sinks was resized or moved"):
        plan(*qkv())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_parameters_are_plain_inputs_without_autograd(mode):
    inputs = [x.clone().requires_grad_() for x in qkv()]
    with mode():
        out = regard.attention(*inputs, out=torch.empty(40, 2, 64))
    assert not out.requires_grad
    assert_attends(out, *inputs)


@pytest.mark.parametrize("planned", [False, True])
@pytest.mark.parametrize("given_out", [False, True])
@pytest.mark.parametrize("name", ["q", "k", "v", "sinks"])
def test_backward_raises_where_it_would_lose_a_gradient(name, given_out, planned):
    arrays = dict(zip("qkv", qkv(), strict=True), sinks=torch.full((2,), -100.0))
    arrays[name] = arrays[name].clone().requires_grad_()
    q, k, v, sinks = arrays.values()
    options = {
        "sinks": sinks,
        "return_lse": True,
        "out": torch.empty(q.shape) if given_out else None,
    }
    run = regard.plan(q, k, v, **options) if planned else lambda *x: regard.attention(*x, **options)
    out, lse = run(q, k, v)
    assert_attends(out, q, k, v)
    for result in (out, lse):
        with pytest.raises(RuntimeError, match="no backward pass"):
            (result.sum() + arrays[name].sum()).backward()


def test_backward_raises_through_merge_and_write_kv():
    _, k, v = qkv()
    k = k.clone().requires_grad_()
    k_cache, v_cache = torch.zeros(1, 40, 2, 64), torch.zeros(1, 40, 2, 64)
    regard.write_kv(k, v, k_cache, v_cache, torch.arange(40))
    assert torch.equal(k_cache[0], k)
    for result in (k_cache, regard.merge([k], [torch.zeros(40, 2)])[0]):
        with pytest.raises(RuntimeError, match="no backward pass"):
            result.sum().backward()


def test_autograd_learns_that_out_was_overwritten():
    weight, saved = torch.ones(1, requires_grad=True), torch.ones(40, 2, 64)
    loss = (weight * saved).sum()
    regard.attention(*qkv(), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_planning_and_running_are_captured_on_the_current_stream(gpu_qkv):
    q, k, v = gpu_qkv
    offsets = torch.tensor([0, 40, 40], dtype=torch.int32, device="cuda")
    regard.attention(q, k, v, cu_seqlens_q=offsets)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, _ = regard.plan(q, k, v, cu_seqlens_q=offsets, return_lse=True)(q, k, v)
    v.mul_(2)
    offsets[1] = 15
    graph.replay()
    assert_attends(out[:15], q[:15], k[:15], v[:15])
    assert_attends(out[15:], q[15:], k[15:], v[15:])


def test_a_gpu_array_of_another_library(gpu_qkv):
    class Foreign:
        def __init__(self, tensor):
            self.__dlpack__ = tensor.__dlpack__
            self.__dlpack_device__ = tensor.__dlpack_device__

    out = torch.from_dlpack(regard.attention(*map(Foreign, gpu_qkv)))
    assert out.is_cuda
    assert_attends(out, *gpu_qkv)


def test_a_host_array_beside_gpu_ones_is_named(gpu_qkv):
    with pytest.raises(ValueError, match=r"cu_seqlens_q .*cpu"):
        regard.attention(*gpu_qkv, cu_seqlens_q=torch.tensor([0, 40]))
