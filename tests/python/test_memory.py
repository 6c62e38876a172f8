"""Running out of memory can be recovered from, and a long run of calls holds on to none."""

import ctypes
import gc
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import regard

# Its first call starts the threads. Then the process may grow by 256 MiB.
UNDER_A_CAP = """
import resource, sys
import numpy as np
import regard

def ones(tokens):
    return np.broadcast_to(np.float32(1), (tokens, 2, 8))

backend, queries, keys = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
regard.attention(ones(300), ones(300), ones(300), backend=backend)
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + 2**28, size + 2**28))
try:
    regard.attention(ones(queries), ones(keys), ones(keys), backend=backend)
except MemoryError:
    print(regard.attention(ones(300), ones(300), ones(300), backend=backend).mean().round(3))
"""


@pytest.mark.parametrize(
    ("backend", "queries", "keys"),
    [("cpu", 10**8, 1), ("reference", 4, 10**8)],
    ids=["for the result", "inside the threads"],
)
def test_a_call_after_a_memory_error_is_right(backend, queries, keys):
    command = [sys.executable, "-c", UNDER_A_CAP, backend, str(queries), str(keys)]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert (finished.returncode, finished.stdout) == (0, "1.0\n"), finished.stderr


def flags_of_mapping(address):
    inside = False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        name, *values = line.split()
        if not name.endswith(":"):
            begin, end = (int(bound, 16) for bound in name.split("-"))
            inside = begin <= address < end
        elif inside and name == "VmFlags:":
            return values
    raise AssertionError(f"{address:#x} is not mapped")


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="the system has no huge pages"
)
def test_a_large_result_asks_for_huge_pages():
    q, kv = torch.ones(1, 1, 64).expand(2**17, 1, 64), torch.ones(1, 1, 64)
    out = regard.attention(q, kv, kv)
    assert torch.equal(out, q)
    assert "hg" in flags_of_mapping(out[2**16].data_ptr())


class HeapFigures(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _names = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in _names.split())


def in_use(device):
    """Bytes of the C heap, Python's own blocks, and bytes on the GPU."""
    mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if mallinfo is None:
        pytest.skip("counting the heap needs glibc 2.33")
    mallinfo.restype = HeapFigures
    gc.collect()
    heap, free, total = mallinfo(), 0, 0
    if device == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
    return heap.uordblks + heap.hblkhd, sys.getallocatedblocks(), total - free


class Traffic:
    """Every kind of call, with new shapes and arrays each time, and some that are refused."""

    def __init__(self, device):
        self.device, self.random = device, random.Random(0)
        self.kinds = [self.ragged, self.planned, self.paged, self.merged, self.turned, self.refused]

    def run(self, calls):
        for _ in range(calls):
            pick = self.random.randint
            shape = 3, pick(2, 24), pick(1, 6), 8 * pick(1, 16)
            arrays = torch.zeros(shape, dtype=torch.bfloat16, device=self.device)
            self.random.choice(self.kinds)(*arrays)

    def ragged(self, q, k, v):
        flags = {name: self.random.random() < 0.5 for name in ("causal", "return_lse", "vision")}
        regard.attention(q, k, v, cu_seqlens_q=[0, 1, len(q)], **flags)

    def planned(self, q, k, v):
        plan = regard.plan(q, k, v, mask=[True] * len(k), causal=True)
        plan(q, k, v)
        assert plan.selection.backend == plan.backend

    def paged(self, q, k, v):
        caches = k.new_zeros(2, 1, *k.shape)
        regard.write_kv(k, v, *caches, list(range(len(k))))
        regard.attention(q[:1], *caches, block_table=[[0]], seq_lens=[len(k)])

    def merged(self, q, k, v):
        regard.merge([k, v], [q[..., 0].float()] * 2)

    def turned(self, q, k, v):
        table = v[:, 0, ::2]
        regard.rotary(q, k, table, table)

    def refused(self, q, k, v):
        fault = self.random.choice([{"scale": "1"}, {"seq_lens": [1]}, {"backend": "hopper"}])
        with pytest.raises((TypeError, ValueError)):
            regard.attention(q.float(), k.float(), v.float(), **fault)


def test_100_000_calls_of_changing_shapes_leave_memory_flat(device):
    """A GPU's figure is the whole card's, so no other process may grow there meanwhile."""
    traffic = Traffic(device)
    traffic.run(20_000)  # Fills the bounded caches.
    before = in_use(device)
    traffic.run(100_000)
    heap, blocks, gpu = (now - then for now, then in zip(in_use(device), before, strict=True))
    assert heap < 2**21
    assert blocks < 1000
    assert gpu <= 2**21
