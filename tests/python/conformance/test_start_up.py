"""A built-in backend is ready as installed: it needs no compiler and no place to write."""

import os
import subprocess
import sys

import pytest

from .limits import BUILT_IN, COMPILE_THEIR_KERNELS
from .problems import ramp

ON_HOST = """
import numpy, regard
ones = numpy.ones((8, 1, 64), numpy.float16)
print(regard.attention(ones, ones, ones + ones, causal=True, backend={name!r}).mean())
"""
ON_GPU = """
import regard, torch
ones, twos = (torch.full((8, 1, 64), n, dtype=torch.float16).cuda() for n in (1, 2))
print(regard.attention(ones, ones, twos, causal=True, backend={name!r}).cpu().mean().item())
"""


def test_eight_processes_start_up_with_no_compiler_and_a_read_only_home(backend, tmp_path):
    if backend.name not in BUILT_IN:
        pytest.skip("only the built-in backends promise this")
    backend.plan(ramp(backend.device, [8]).arranged(causal=True))
    tmp_path.chmod(0o555)
    places = ("HOME", "PATH", "TMPDIR", "XDG_CACHE_HOME", "CUDA_HOME", "CUDA_PATH")
    environment = os.environ | dict.fromkeys(places, str(tmp_path))
    environment |= {
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
        "PYTHONDONTWRITEBYTECODE": "1",
        "CUDA_DISABLE_PTX_JIT": "1",
    }
    if backend.name in COMPILE_THEIR_KERNELS:
        # The CUDA driver caches those in any home that it can write to, as the superuser can.
        environment["HOME"] = "/proc"
    script = (ON_HOST if backend.device == "cpu" else ON_GPU).format(name=backend.name)
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", script],
            cwd=tmp_path,
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for _ in range(8)
    ]
    printed = [process.communicate()[0].strip() for process in processes]
    assert printed == ["2.0"] * 8
    # The superuser can write anyway, and the CUDA driver then makes an empty folder.
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []
