"""`stream=`, for GPU arrays that are not PyTorch's."""

import gc

import numpy as np
import pytest
import torch

import regard

X = np.zeros((3, 1, 8), np.float32)


@pytest.mark.parametrize("array", [X, torch.zeros(3, 1, 8)], ids=["numpy", "torch"])
def test_it_is_refused_where_it_cannot_apply(array):
    plan = regard.plan(array, array, array)
    for call in (
        lambda: regard.attention(array, array, array, stream=0),
        lambda: regard.plan(array, array, array, stream=0),
        lambda: plan(array, array, array, stream=0),
        lambda: plan.prepare(stream=0),
        lambda: regard.merge([array], [array[..., 0]], stream=0),
        lambda: regard.rotary(array, array, array[:, 0, :4], array[:, 0, :4], stream=0),
        lambda: regard.write_kv(array, array, array[None], array[None], [0, 1, 2], stream=0),
    ):
        with pytest.raises(ValueError, match=r"^stream was given, but"):
            call()


@pytest.mark.parametrize("stream", ["default", -1, True, 2**64])
def test_what_is_no_stream(stream):
    with pytest.raises(TypeError, match="expected a CUDA stream or its handle"):
        regard.attention(X, X, X, stream=stream)


@pytest.fixture
def cupy(why_no_gpu):
    if why_no_gpu:
        pytest.skip(why_no_gpu)
    return pytest.importorskip("cupy")


class Foreign:
    """An array of a library that Regard does not know."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class Step:
    """Its keys are split, so it needs a workspace."""

    def __init__(self, cupy):
        dice = np.random.default_rng(0)
        shapes = (2, 1, 8, 64), (512, 16, 2, 64)
        q, cache = (dice.standard_normal(shape).astype(np.float16) for shape in shapes)
        self.arrays = [cupy.asarray(x) for x in (q, cache, -cache)]
        table = cupy.arange(512).reshape(2, 256)
        self.options = {"block_table": table, "seq_lens": cupy.array([4096, 1000])}
        cupy.cuda.Device().synchronize()

    def check(self, cupy, out):
        cupy.cuda.Device().synchronize()
        options = {name: x.get() for name, x in self.options.items()}
        expected = regard.attention(*(x.get() for x in self.arrays), **options)
        np.testing.assert_allclose(cupy.from_dlpack(out).get(), expected, atol=2e-3)


@pytest.mark.parametrize("form", [lambda x: x, lambda x: x.ptr], ids=["object", "handle"])
def test_a_call_follows_its_stream_and_does_not_wait(cupy, form):
    step = Step(cupy)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        for _ in range(2):  # The first loads the kernels and fills the pool.
            stream.synchronize()
            with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
                torch.cuda._sleep(10**9)
            step.arrays[0] *= 2
            out = regard.attention(*step.arrays, **step.options, stream=form(stream))
        assert not stream.done
    assert isinstance(out, cupy.ndarray)
    step.check(cupy, out)


@pytest.mark.parametrize("how", ["by itself", "named", "prepared", "foreign"])
def test_a_capture(cupy, how):
    step, stream = Step(cupy), cupy.cuda.Stream(non_blocking=True)
    arrays = list(map(Foreign, step.arrays)) if how == "foreign" else step.arrays
    options = step.options | ({} if how == "by itself" else {"stream": stream})
    with stream:
        stream.begin_capture()
        if how == "prepared":
            plan = regard.plan(*arrays, **options)
            plan.prepare()
            out = plan(*arrays)
            del plan
        else:
            out = regard.attention(*arrays, **options)
        graph = stream.end_capture()
        gc.collect()
        # These would take the workspace's memory, had it been given back.
        others = [cupy.full(2**size, 255, cupy.uint8) for size in range(8, 24) for _ in range(2)]
        step.options["seq_lens"][:] = cupy.array([77, 3000])
        graph.launch(stream)
    step.check(cupy, out)
    assert all(int(other.min()) == 255 for other in others)
