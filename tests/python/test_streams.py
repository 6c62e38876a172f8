"""Memory that only Regard keeps alive, when its work is on another stream or in a graph.

Each test holds a stream up with a kernel that spins, lets go of an array, and tries to get that
array's memory back and fill it with other lengths before the work reads it.
"""

import ctypes
import gc
import time
import weakref

import pytest
import torch

import regard

KEYS, TRUE_LENGTH, OTHER_LENGTH = 256, 200, 10
SPIN_CYCLES = 200_000_000  # A tenth of a second.


@pytest.fixture(params=["hopper", "cuda", "cudnn"])
def backend(request, why_no_gpu):
    if why_no_gpu:
        pytest.skip(why_no_gpu)
    try:
        regard.select(regard.Config(head_size=64), "cuda", backend=request.param)
    except regard.Unsupported as refusal:
        pytest.skip(str(refusal))
    return request.param


@pytest.fixture
def arrays(backend):
    """All scores are 0 and key j has the value j, so the result tells the length that was read."""
    q = torch.zeros(1, 1, 1, 64, dtype=torch.float16, device="cuda")
    k = q.new_zeros(1, KEYS, 1, 64)
    v = k + torch.arange(KEYS, device="cuda")[:, None, None]
    # Loading a kernel, or taking memory from the driver, would wait for the stream that is held up.
    regard.attention(q, k, v, seq_lens=[1], backend=backend)
    reuse_small_blocks()
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    return q, k, v


def length_read(out):
    torch.cuda.synchronize()
    return round(2 * float(out.float().mean()) + 1)


def lengths(value=TRUE_LENGTH):
    return torch.full((1,), value, device="cuda")


def reuse_small_blocks():
    return [lengths(OTHER_LENGTH) for _ in range(500)]


def busy_stream():
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        lengths()  # Gives the stream memory of its own, as above.
        torch.cuda._sleep(SPIN_CYCLES)
    return stream


def is_let_go(reference, backend, arrays):
    """Whether dropping other plans ends an array's life. Another thread tells a graph's end."""
    torch.cuda.synchronize()
    for _ in range(500):
        regard.plan(*arrays, backend=backend)
        if reference() is None:
            return True
        time.sleep(0.01)
    return False


class Foreign:
    """A tensor that Regard can reach only through DLPack."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


GIVEN_AS = {
    "list": lambda: [TRUE_LENGTH],
    "tensor": lengths,
    "dlpack": lambda: Foreign(lengths()),
}
each_form = pytest.mark.parametrize("given_as", GIVEN_AS)


@each_form
def test_a_plan_that_is_dropped_while_it_runs_on_another_stream(backend, arrays, given_as):
    plan = regard.plan(*arrays, seq_lens=GIVEN_AS[given_as](), backend=backend)
    torch.cuda.synchronize()
    with torch.cuda.stream(busy_stream()):
        out = plan(*arrays)
    del plan
    reuse_small_blocks()
    assert length_read(out) == TRUE_LENGTH


def test_a_plan_from_a_side_stream_that_is_dropped_while_it_runs_on_the_default(backend, arrays):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        plan = regard.plan(*arrays, seq_lens=[TRUE_LENGTH], backend=backend)
    torch.cuda._sleep(SPIN_CYCLES)
    out = plan(*arrays)
    del plan
    with torch.cuda.stream(side):
        reuse_small_blocks()
    assert length_read(out) == TRUE_LENGTH


def test_a_later_run_on_the_same_other_stream_counts_too(backend, arrays):
    plan = regard.plan(*arrays, seq_lens=[TRUE_LENGTH], backend=backend)
    with torch.cuda.stream(torch.cuda.Stream()):
        plan(*arrays)
        torch.cuda.synchronize()
        torch.cuda._sleep(SPIN_CYCLES)
        out = plan(*arrays)
    del plan
    reuse_small_blocks()
    assert length_read(out) == TRUE_LENGTH


def test_a_dropped_plans_out_is_not_written_over_other_tensors(backend, arrays):
    plan = regard.plan(*arrays, out=torch.empty_like(arrays[0]), backend=backend)
    with torch.cuda.stream(busy_stream()):
        plan(*arrays)
    del plan
    others = reuse_small_blocks()
    torch.cuda.synchronize()
    assert torch.cat(others).unique().tolist() == [OTHER_LENGTH]


def test_a_list_is_uploaded_before_a_run_on_an_idle_stream(backend, arrays):
    with torch.cuda.stream(busy_stream()):
        plan = regard.plan(*arrays, seq_lens=[TRUE_LENGTH], backend=backend)
    assert length_read(plan(*arrays)) == TRUE_LENGTH


def test_a_dlpack_array_is_ready_before_a_run_on_an_idle_stream(backend, arrays):
    given = lengths(OTHER_LENGTH)
    torch.cuda._sleep(SPIN_CYCLES)
    given.fill_(TRUE_LENGTH)
    plan = regard.plan(*arrays, seq_lens=Foreign(given), backend=backend)
    with torch.cuda.stream(torch.cuda.Stream()):
        out = plan(*arrays)
    assert length_read(out) == TRUE_LENGTH


@pytest.mark.parametrize("planned", [False, True], ids=["unplanned", "planned"])
def test_another_librarys_array_outlives_the_work_on_it(backend, arrays, planned):
    """That library does not know of the stream, even if it is the only one that Regard uses."""
    options = {"seq_lens": Foreign(lengths()), "backend": backend}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        plan = regard.plan(*arrays, **options) if planned else None
        torch.cuda._sleep(SPIN_CYCLES)
        out = plan(*arrays) if planned else regard.attention(*arrays, **options)
    del plan, options
    reuse_small_blocks()
    assert length_read(out) == TRUE_LENGTH


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
@pytest.mark.parametrize("given_as", ["list", "dlpack"])
def test_slots_outlive_the_write(arrays, given_as):
    new = torch.ones_like(arrays[0][0])
    caches = new.new_zeros(2, 1, KEYS, 1, 64)
    regard.write_kv(new, new, *caches, [-1])
    slots = GIVEN_AS[given_as]()
    torch.cuda.synchronize()
    with torch.cuda.stream(busy_stream()):
        regard.write_kv(new, new, *caches, slots)
    del slots
    reuse_small_blocks()
    torch.cuda.synchronize()
    assert caches[0, 0, :, 0, 0].nonzero().tolist() == [[TRUE_LENGTH]]


@each_form
@pytest.mark.parametrize("same_stream", [False, True], ids=["other_stream", "same_stream"])
def test_a_graph_outlives_the_plan_that_it_captured(backend, arrays, same_stream, given_as):
    home, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(home):
        plan = regard.plan(*arrays, seq_lens=GIVEN_AS[given_as](), backend=backend)
    with torch.cuda.graph(graph, stream=home if same_stream else torch.cuda.Stream()):
        out = plan(*arrays)
    del plan
    regard.plan(*arrays, backend=backend)
    with torch.cuda.stream(home):
        reuse_small_blocks()
    torch.cuda.synchronize()
    graph.replay()
    assert length_read(out) == TRUE_LENGTH


def test_dropping_a_plan_does_not_ruin_a_capture(backend, arrays):
    dropped, kept = (regard.plan(*arrays, seq_lens=[n], backend=backend) for n in (1, TRUE_LENGTH))
    with torch.cuda.stream(torch.cuda.Stream()):
        dropped(*arrays)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        del dropped
        out = kept(*arrays)
    graph.replay()
    assert length_read(out) == TRUE_LENGTH


@pytest.mark.parametrize("captured", [False, True], ids=["stream", "graph"])
def test_arrays_are_let_go_once_the_work_is_over(backend, arrays, captured):
    given, graph = lengths(), torch.cuda.CUDAGraph()
    plan, reference = regard.plan(*arrays, seq_lens=given, backend=backend), weakref.ref(given)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph) if captured else torch.cuda.stream(busy_stream()):
        plan(*arrays)
    del plan, given
    if captured:
        assert reference() is not None
    del graph
    gc.collect()
    assert is_let_go(reference, backend, arrays)


def test_a_plan_that_stays_on_its_stream_lets_go_at_once(backend, arrays):
    with torch.cuda.stream(busy_stream()):
        given = lengths()
        plan, reference = regard.plan(*arrays, seq_lens=given, backend=backend), weakref.ref(given)
        out = plan(*arrays)
        del plan, given
        assert reference() is None
        reuse_small_blocks()
    assert length_read(out) == TRUE_LENGTH


def test_a_stream_may_be_destroyed_before_the_plan(backend, arrays):
    driver, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    plan = regard.plan(*arrays, seq_lens=[TRUE_LENGTH], backend=backend)
    out = torch.empty_like(arrays[0])
    workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8, device="cuda")
    assert driver.cuStreamCreate(ctypes.byref(handle), 1) == 0
    with torch.cuda.stream(torch.cuda.ExternalStream(handle.value)):
        torch.cuda._sleep(SPIN_CYCLES)
        plan(*arrays, out=out, workspace=workspace)
    assert driver.cuStreamDestroy_v2(handle) == 0
    del plan
    reuse_small_blocks()
    assert length_read(out) == TRUE_LENGTH
