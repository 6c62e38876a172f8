"""Shows that the conformance suite can fail: plants one fault at a time, and expects it caught.

Run it with the Python of `make test`. It builds a copy of the library in build/faults.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
COPY, BUILD = ROOT / "build/faults/source", ROOT / "build/faults/build"


class Fault(NamedTuple):
    backend: str
    name: str
    path: str
    right: str
    wrong: str


REFERENCE = "src/backends/reference/backend.cpp"
WALK, ROWS = "src/backends/cpu/kernel/walk.hpp", "src/backends/cpu/kernel/rows.hpp"

FAULTS = [
    Fault("reference", "window", REFERENCE, "key < query.position", "key <= query.position"),
    Fault("reference", "scale", REFERENCE, "dot * batch_.scale", "dot"),
    Fault("reference", "v_scale", REFERENCE, " * scale_at(batch_.v_scale, kv_head)", ""),
    Fault(
        "reference",
        "32-bit offset",
        REFERENCE,
        "real_at(tensors_.v, outer, token, kv_head, c)",
        "load_real(tensors_.v.at(0) + static_cast<unsigned>(tensors_.v.at(outer, token, kv_head, c)"
        " - tensors_.v.at(0)), tensors_.v.dtype)",
    ),
    Fault("cpu", "window", WALK, "position - left,", "position - left + 1,"),
    Fault("cpu", "scale", WALK, "call.batch.scale * ", ""),
    Fault("cpu", "k_scale", WALK, " * scale_at(call.batch.k_scale, kv_head)", ""),
    Fault("cpu", "32-bit offset", ROWS, "starts[i] + offset", "starts[i] + unsigned(offset)"),
]


def copy_sources() -> None:
    shutil.rmtree(COPY.parent, ignore_errors=True)
    for folder in ("cmake", "include", "src"):
        shutil.copytree(ROOT / folder, COPY / folder)
    shutil.copy(ROOT / "CMakeLists.txt", COPY)
    subprocess.run(["cmake", "-S", COPY, "-B", BUILD, "-DREGARD_CUDA=OFF"], check=True, stdout=2)


def first_failure(backend: str) -> str | None:
    """Builds the copy and runs the suite on it. Returns the test that failed, if one did."""
    jobs = str(os.cpu_count())
    subprocess.run(["cmake", "--build", BUILD, "--parallel", jobs], check=True, stdout=2)
    command = [sys.executable, "-m", "pytest", "tests/python/conformance", "-xq", "-k", backend]
    environment = os.environ | {"LD_PRELOAD": str(BUILD / "libregard.so")}
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if run.returncode == 0:
        return None
    if failed := re.search(r"^FAILED \S+?::(\S+)", run.stdout, re.MULTILINE):
        return failed[1]
    raise RuntimeError(f"the suite ended with status {run.returncode}:\n{run.stdout}{run.stderr}")


def is_caught(fault: Fault) -> bool:
    path = COPY / fault.path
    text = path.read_text()
    if text.count(fault.right) != 1:
        raise RuntimeError(f"{fault.path} must hold '{fault.right}' exactly once")
    path.write_text(text.replace(fault.right, fault.wrong))
    test = first_failure(fault.backend)
    path.write_text(text)
    print(f"{fault.backend}, {fault.name}: {f'caught by {test}' if test else 'MISSED'}", flush=True)
    return test is not None


def main() -> int:
    known = sorted({fault.backend for fault in FAULTS})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=known, default=known)
    backends = parser.parse_args().only
    copy_sources()
    for backend in backends:
        if test := first_failure(backend):
            raise RuntimeError(f"{test} fails with no fault planted")
    caught = [is_caught(fault) for fault in FAULTS if fault.backend in backends]
    return 0 if all(caught) else 1


if __name__ == "__main__":
    sys.exit(main())
