"""What is particular to the cpu backend: its instruction sets, its threads and its workspace."""

import contextlib
import ctypes
import math
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conformance.compare import assert_same_bits
from conformance.draw import Draw
from conformance.harness import Backend
from conformance.problems import Problem, normal

import regard

CPU = Backend("cpu", regard.backends()["cpu"])
DTYPES = [torch.float32, torch.float16, torch.bfloat16]

# Best first, each with the flags that it needs beyond those of the next.
ISAS = {
    "amx_bf16": {"amx_tile", "amx_bf16"},
    "avx512_bf16": {"avx512_bf16"},
    "avx512": {"avx512f", "avx512bw", "avx512dq", "avx512vl"},
    "avx2": {"avx2", "fma", "f16c"},
    "portable": set(),
}

ASK_FOR_AMX = 158, 0x1023, 18  # arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)

# Queries that take the streamed kernel, and the tiled one, under two heads to a KV head.
KERNELS = pytest.mark.parametrize("queries", [3, 21], ids=["streamed", "tiled"])


def present_isas():
    if platform.machine() != "x86_64":
        return ["portable"]
    flags = set(Path("/proc/cpuinfo").read_text().split())
    if ctypes.CDLL(None).syscall(*ASK_FOR_AMX) != 0:
        flags -= ISAS["amx_bf16"]
    needs = list(ISAS.values())
    return [name for i, name in enumerate(ISAS) if set().union(*needs[i:]) <= flags]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=ISAS)
def isa(request, monkeypatch):
    if request.param not in present_isas():
        pytest.skip(f"this processor lacks {request.param}")
    monkeypatch.setenv("REGARD_CPU_ISA", request.param)
    return request.param


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def description():
    return CPU.plan(normal("cpu", [1]).arranged()).description


def test_the_best_instruction_set_is_the_default(monkeypatch):
    monkeypatch.delenv("REGARD_CPU_ISA", raising=False)
    assert description().startswith(f"{present_isas()[0]},")


def test_a_forced_instruction_set_is_used(isa):
    assert description().startswith(f"{isa},")


@pytest.mark.parametrize("name", ["sse9", "AVX2", *sorted(set(ISAS) - set(present_isas()))])
def test_an_instruction_set_that_cannot_run_is_an_error(name, monkeypatch):
    monkeypatch.setenv("REGARD_CPU_ISA", name)
    offered = ", ".join(present_isas())
    with pytest.raises(ValueError, match=f"REGARD_CPU_ISA is '{name}'.*it can be {offered}$"):
        regard.attention(*normal("cpu", [1]).arranged().arrays)


@pytest.mark.parametrize("seed", range(1000, 1060))
def test_a_drawn_case_is_right_with_the_same_bits_on_any_threads(isa, seed):
    problem = Draw(CPU, seed).problem()
    with threads(1):
        alone = CPU.check(problem)
    with threads(5):
        assert_same_bits(alone, CPU.run(problem))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "options",
    [{}, {"causal": True}, {"window": (4501, 2)}, {"sinks": torch.ones(2), "softcap": 2.0}],
    ids=["plain", "causal", "window", "sink"],
)
def test_split_keys_are_right_with_the_same_bits_on_any_threads(isa, dtype, options):
    sequences = normal("cpu", [1, 37, 4, 2], [9001, 4700, 1024, 3], kv_heads=1, size=24)
    problem = sequences.arranged("paged", dtype=dtype, block_size=48, **options)
    with threads(1):
        alone = CPU.check(problem)
    for count in (2, 7):
        with threads(count):
            assert_same_bits(alone, CPU.run(problem))


def test_much_padding_is_cleared_by_several_threads():
    sequences = normal("cpu", [3, 40, 0], heads=4)
    with threads(3):
        for layout in ("ragged", "left_padded"):
            CPU.check(sequences.arranged(layout, spare=1100))


def test_more_split_sequences_than_run_at_once(isa):
    sequences = normal("cpu", [32] * 13, [4096] * 13, heads=4, kv_heads=1, size=4)
    CPU.check(sequences.arranged(dtype=torch.float32))


@pytest.mark.parametrize("group", [2, 12], ids=["streamed", "tiled"])
def test_a_long_list_of_indices_is_split(isa, group):
    sequences = normal("cpu", [2], [5000], heads=group, kv_heads=1, size=16)
    indices = torch.randint(-1, 5000, (2, 2100))
    slopes = torch.rand(group) / 1000
    CPU.check(sequences.arranged(dtype=torch.float32, indices=indices, alibi_slopes=slopes))


@pytest.mark.parametrize("queries", [1, 20], ids=["streamed", "tiled"])
def test_long_sums_do_not_drift(isa, queries):
    """Equal terms all round the same way. With 64 KV heads, the keys are not split."""
    keys = 1 << 17
    q = torch.zeros(queries, 64, 1)
    v = torch.full((1, 1, 1), 0.1).expand(keys, 64, 1)
    out, lse = regard.attention(q, v, v, backend="cpu", return_lse=True)
    torch.testing.assert_close(out, torch.full_like(out, 0.1), rtol=3e-6, atol=0)
    torch.testing.assert_close(lse, torch.full_like(lse, math.log(keys)), rtol=1e-6, atol=0)


@pytest.mark.parametrize("group", [1, 9], ids=["streamed", "tiled"])
@pytest.mark.parametrize(
    "stored", [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2], ids=str
)
def test_every_stored_value_is_read_and_written_exactly(isa, stored, group):
    """A lone key's value is the result."""
    integers = {1: torch.int8, 2: torch.int16}[stored.itemsize]
    v = torch.arange(256**stored.itemsize).to(integers).view(stored).view(1, -1, 32)
    dtype = stored if stored.itemsize == 2 else torch.float32
    q = torch.zeros(1, v.shape[1] * group, 32, dtype=dtype)
    out = regard.attention(q, torch.zeros_like(v), v, backend="cpu")
    want = v.to(dtype).repeat_interleave(group, dim=1)
    # The bfloat16 dot product takes subnormal numbers as zero.
    flushed = torch.finfo(torch.float32).tiny
    torch.testing.assert_close(out, want, rtol=0, atol=flushed, equal_nan=True)


@KERNELS
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_masked_key_changes_no_bit(isa, queries, dtype, poison):
    hidden = torch.rand(150) < 0.3
    sequences = normal("cpu", [queries], [150], kv_heads=1)
    clean = CPU.check(sequences.arranged(dtype=dtype, mask=~hidden))
    sequences.k[hidden] = sequences.v[hidden] = poison
    assert_same_bits(clean, CPU.run(sequences.arranged(dtype=dtype, mask=~hidden)))


@KERNELS
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_nan_reaches_only_the_queries_that_see_it(isa, queries, dtype):
    sequences = normal("cpu", [queries], [70], kv_heads=1)
    sequences.v[-1] = math.nan
    out, _ = CPU.run(sequences.arranged(dtype=dtype, causal=True))
    assert out[:-1].isfinite().all()
    assert out[-1].isnan().all()


@KERNELS
@pytest.mark.parametrize(
    "options", [{"scale": 0.0}, {"scale": -0.2}, {"softcap": 1e-3}, {"softcap": 1e30}], ids=str
)
def test_unusual_scales_and_caps(isa, queries, options):
    sequences = normal("cpu", [queries], [100], kv_heads=1)
    CPU.check(sequences.arranged(dtype=torch.float32, causal=True, **options))


@KERNELS
def test_bits_ignore_the_batch_and_the_bounds(isa, queries):
    sequences = normal("cpu", [queries, 90, 1], [4097, 90, 9000], kv_heads=1)
    batch = sequences.arranged(dtype=torch.float32, causal=True, batch_invariant=True)
    alone = Problem(
        batch.q[:queries], batch.k[:4097], batch.v[:4097], {"causal": True, "batch_invariant": True}
    )
    want = CPU.check(alone)
    for problem in (batch, batch.with_options(max_seqlen_q=90, max_seqlen_k=9000)):
        assert_same_bits(want, [result[:queries] for result in CPU.run(problem)])


@pytest.mark.parametrize(("planned", "running"), [(1, 6), (6, 1), (6, 3)])
def test_threads_may_change_after_planning(planned, running):
    problem = normal("cpu", [200, 1], [200, 5000]).arranged(dtype=torch.float32)
    with threads(planned):
        plan = CPU.plan(problem)
    assert f"up to {planned} thread" in plan.description
    with threads(running):
        assert_same_bits(plan(*problem.arrays), CPU.check(problem))


@pytest.mark.parametrize("offset", [0, 1, 63])
def test_the_workspace_may_hold_anything_and_is_not_overrun(isa, offset):
    sequences = normal("cpu", [600, 1, 9], [600, 9000, 2000], kv_heads=1, size=33, value_size=7)
    problem = sequences.arranged(dtype=torch.bfloat16, causal=True)
    plan = CPU.plan(problem)
    end = offset + plan.workspace_bytes
    memory = torch.full((end + 4096,), 0xFF, dtype=torch.uint8)
    assert_same_bits(plan(*problem.arrays, workspace=memory[offset:end]), CPU.check(problem))
    assert (memory[:offset] == 0xFF).all()
    assert (memory[end:] == 0xFF).all()


def test_the_workspace_is_small_beside_long_keys():
    array = torch.zeros(1, 1, 1, 64, dtype=torch.bfloat16).expand(1, 32768, 2, 64)
    with threads(16):
        plan = regard.plan(array, array, array, backend="cpu", causal=True)
    assert plan.workspace_bytes <= 2 * array.numel() * array.element_size()


ONE_HEAD_DECODE = """
import glob, numpy, regard

def nanoseconds_run():
    paths = glob.glob("/proc/self/task/*/schedstat")
    return {path: int(open(path).read().split()[0]) for path in paths}

q, k = numpy.ones((1, 4, 128), "float32"), numpy.ones((32768, 1, 128), "float32")
before = nanoseconds_run()
for _ in range(20):
    regard.attention(q, k, k, backend="cpu")
print(*(after - before.get(path, 0) for path, after in nanoseconds_run().items()))
"""


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="needs Linux's schedstat")
def test_decoding_one_kv_head_uses_every_thread():
    """Idle threads sleep, so a thread's share of the processor time is its share of the work."""
    settings = {"OMP_NUM_THREADS": "4", "OMP_WAIT_POLICY": "passive", "OPENBLAS_NUM_THREADS": "1"}
    printed = subprocess.check_output(
        [sys.executable, "-c", ONE_HEAD_DECODE], env=os.environ | settings
    )
    shares = [int(word) for word in printed.split()]
    assert sum(share > sum(shares) / 40 for share in shares) == 4
