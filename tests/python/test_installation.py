"""What the installed package holds, and how it meets a machine's driver."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from regard import _core

EXAMPLES = Path(__file__).parents[2] / "examples" / "cpp"


def output(*command, **variables):
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_cpp_project_builds_against_the_python_package(tmp_path):
    prefix = output(sys.executable, "-m", "regard", "--cmake-prefix").strip()
    output("cmake", "-S", EXAMPLES, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    output("cmake", "--build", tmp_path, "--target", "ragged_attention")
    assert f"regard_DIR:PATH={prefix}/cmake" in (tmp_path / "CMakeCache.txt").read_text()
    assert "cpu" in output(tmp_path / "ragged_attention")


def test_it_loads_beside_an_old_openmp_runtime():
    """PyTorch 2.6 brings one of OpenMP 4.5, which then serves the whole process."""
    library = Path(_core.__file__).with_name("libregard.so").read_bytes()
    assert (b"OMP_4." in library, b"OMP_5." in library) == (True, False)


@pytest.mark.skipif(not _core.built_with_cuda(), reason="Regard was built without CUDA")
def test_a_driver_that_is_too_old_is_named_and_leaves_the_cpu_working(tmp_path):
    source = tmp_path / "driver.c"
    source.write_text("int cuDriverGetVersion(int* version) { *version = 11040; return 0; }")
    output("cc", "-shared", "-fPIC", source, "-o", tmp_path / "libcuda.so.1")
    regard, found = (sys.executable, "-m", "regard"), {"LD_LIBRARY_PATH": str(tmp_path)}
    assert "driver is too old: it supports CUDA 11.4" in output(*regard, "backends", **found)
    shape = "--head-size=8", "--q-len=4"
    assert "Check passed" in output(*regard, "bench", *shape, **found)
