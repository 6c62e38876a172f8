"""A call leaves its thread's CUDA context as it found it, and makes none on another GPU."""

import concurrent.futures
import contextlib
import ctypes
import os
import subprocess
import sys

import pytest
import torch

import regard


class Driver:
    """The few functions of the CUDA driver that these tests need."""

    def __init__(self):
        self.library = ctypes.CDLL("libcuda.so.1")

    def call(self, name, *arguments):
        assert getattr(self.library, name)(*arguments) == 0, name

    def current(self):
        handle = ctypes.c_void_p()
        self.call("cuCtxGetCurrent", ctypes.byref(handle))
        return handle.value

    @contextlib.contextmanager
    def own_context(self):
        handle = ctypes.c_void_p()
        self.call("cuCtxCreate_v2", ctypes.byref(handle), 0, 0)
        try:
            yield handle.value
        finally:
            self.call("cuCtxDestroy_v2", handle)


@pytest.fixture
def driver(why_no_gpu):
    if why_no_gpu:
        pytest.skip(why_no_gpu)
    return Driver()


@pytest.fixture(params=["hopper", "cuda", "cudnn"])
def backend(request, driver):
    try:
        regard.select(regard.Config(head_size=64), "cuda", backend=request.param)
    except regard.Unsupported as refusal:
        pytest.skip(str(refusal))
    return request.param


class DLTensor(ctypes.Structure):
    """With the two fields that make it a `DLManagedTensor`."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("dtype", ctypes.c_uint8 * 4),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.c_void_p),
        ("offset", ctypes.c_uint64),
        ("owner", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
    )


class Bare:
    """float16 `[tokens, 1, 64]` in the current context's memory, exported without CUDA."""

    def __init__(self, driver, value, tokens=300):
        self.driver, self.values = driver, torch.full((tokens, 1, 64), value, dtype=torch.float16)
        self.address, self.bytes = ctypes.c_uint64(), ctypes.c_size_t(self.values.nbytes)
        self.host = ctypes.c_void_p(self.values.data_ptr())
        driver.call("cuMemAlloc_v2", ctypes.byref(self.address), self.bytes)
        driver.call("cuMemcpyHtoD_v2", self.address, self.host, self.bytes)
        driver.call("cuCtxSynchronize")
        self.shape = (ctypes.c_int64 * 3)(*self.values.shape)
        self.tensor = DLTensor(self.address.value, (2, 0), 3, (2, 16, 1, 0), self.shape)

    def __dlpack__(self, **_):
        signature = ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
        new_capsule = ctypes.PYFUNCTYPE(*signature)(("PyCapsule_New", ctypes.pythonapi))
        return new_capsule(ctypes.addressof(self.tensor), b"dltensor", None)

    def distinct_values(self):
        self.driver.call("cuMemcpyDtoH_v2", self.host, self.address, self.bytes)
        return self.values.unique().tolist()


def layer(driver):
    """q, k and v, whose result is 2, and an `out` of zeros."""
    zeros = Bare(driver, 0)
    return (zeros, zeros, Bare(driver, 2)), Bare(driver, 0)


@pytest.fixture
def primary(driver):
    torch.ones(1, device="cuda")
    return driver.current()


def on_a_new_thread(work):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def test_a_new_thread_is_left_without_a_context(driver, primary, backend):
    arrays, out = layer(driver)

    def work():
        plan = regard.plan(*arrays, backend=backend)
        contexts = [driver.current()]
        plan(*arrays, out=out)
        contexts.append(driver.current())
        del plan
        return [*contexts, driver.current()]

    assert on_a_new_thread(work) == [None] * 3
    assert (driver.current(), out.distinct_values()) == (primary, [2])


def test_freeing_a_result_leaves_a_new_thread_without_a_context(driver, primary):
    arrays, _ = layer(driver)
    results = [regard.attention(*arrays)]
    assert on_a_new_thread(lambda: (results.clear(), driver.current())[1]) is None


def test_a_callers_own_context_is_used_and_stays_current(driver, primary, backend):
    arrays, out = layer(driver)
    regard.attention(*arrays, out=out, backend=backend)
    for _ in range(2):  # The second may get the first one's address.
        with driver.own_context() as own:
            arrays, out = layer(driver)
            if backend == "cudnn":
                with pytest.raises(regard.Unsupported, match="a CUDA context of its own"):
                    regard.attention(*arrays, out=out, backend=backend)
            else:
                regard.attention(*arrays, out=out, backend=backend)
            assert driver.current() == own
            assert out.distinct_values() == [0 if backend == "cudnn" else 2]
    arrays, out = layer(driver)
    regard.attention(*arrays, out=out, backend=backend)
    assert (driver.current(), out.distinct_values()) == (primary, [2])


def test_a_result_is_made_and_freed_in_a_callers_own_context(driver, primary):
    with driver.own_context() as own:
        arrays, out = layer(driver)
        result = regard.attention(*arrays)
        regard.attention(*arrays[:2], result, out=out)
        del result
        assert (driver.current(), out.distinct_values()) == (own, [2])


def test_a_plan_is_refused_in_another_context(driver, primary, backend):
    plan = regard.plan(*layer(driver)[0], backend=backend)
    with driver.own_context() as own:
        arrays, out = layer(driver)
        with pytest.raises(ValueError, match="another CUDA context"):
            plan(*arrays, out=out)
        assert (driver.current(), out.distinct_values()) == (own, [0])


# It prints, for each GPU, whether its primary context exists.
ACTIVE_CONTEXTS = """
import ctypes, regard, torch
{work}
driver, flags, active = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint(), ctypes.c_int()
for index in range(sum(name.startswith("cuda") for name in regard.platforms())):
    assert driver.cuDevicePrimaryCtxGetState(index, ctypes.byref(flags), ctypes.byref(active)) == 0
    print(active.value, end="")
"""
IN_AN_OWN_CONTEXT = """
from test_contexts import Driver, layer
driver = Driver()
driver.call("cuInit", 0)
with driver.own_context():
    regard.attention(*layer(driver)[0])
"""
ON_THE_SECOND_GPU = """
from test_contexts import on_a_new_thread
torch.cuda.set_device(1)
ones = torch.ones(8, 1, 64, dtype=torch.float16, device="cuda:1")
out = torch.empty_like(ones)
on_a_new_thread(lambda: regard.attention(ones, ones, ones, out=out, backend="cuda"))
"""


def active_contexts(work):
    done = subprocess.run(
        [sys.executable, "-c", ACTIVE_CONTEXTS.format(work=work)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_call_in_a_callers_own_context_makes_no_primary_one(driver):
    assert active_contexts(IN_AN_OWN_CONTEXT) == "0" * torch.cuda.device_count()


def test_a_new_thread_on_the_second_gpu_makes_no_context_on_the_first(driver):
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    assert active_contexts(ON_THE_SECOND_GPU)[:2] == "01"
