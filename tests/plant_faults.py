"""Shows that the conformance suite can fail: plants one fault at a time, and expects it caught.

Run it with the Python of `make test`. It builds a copy of the library for each fault, and so that
a machine with no GPU can build them for one that has, `--step` does half of the work.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from regard import _core

ROOT = Path(__file__).resolve().parents[1]
COPY, BUILD = ROOT / "build/faults/source", ROOT / "build/faults/build"
LIBRARIES = ROOT / "build/faults/libraries"
SOUND = LIBRARIES / "sound.so"
ON_THE_CPU = ["cpu", "reference"]


class Fault(NamedTuple):
    backend: str
    name: str
    path: str
    right: str
    wrong: str

    @property
    def library(self) -> Path:
        return LIBRARIES / f"{self.backend}-{self.name.replace(' ', '-')}.so"


REFERENCE = "src/backends/reference/backend.cpp"
WALK, ROWS = "src/backends/cpu/kernel/walk.hpp", "src/backends/cpu/kernel/rows.hpp"
BLOCKS = "src/backends/cpu/kernel/blocks.hpp"
PASSES = "src/gpu/host/passes.cu"
PLAN, SHARING = "src/core/plan.cpp", "src/gpu/schedule/sharing.cuh"
MARKING = "src/gpu/schedule/marking.cuh"
GRAPH_KEY, SLOTS = "src/backends/cudnn/graph_key.cpp", "src/backends/cudnn/slots.cu"

VISIBILITY = "Visibility::of(request);"
WIDER = f"{VISIBILITY} ++job.visibility.band.left;"
SCALE = "batch.scale * batch.k_scale.value"
VALUES = "job.v = rows_of(tensors.v);"
NARROWED = f"{VALUES} for (auto& stride : job.v.strides) stride = static_cast<unsigned>(stride);"
SCHEDULE = "make_schedule(memory, stream);"
DIFFERS = "if (entry(own + offset) != entry(theirs + offset))"
OFFSET = "sequence * place.sequence_stride + start * place.token_stride"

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
    Fault("cpu", "skipped mask tile", BLOCKS, "first - first % tile_size", "first + tile_size"),
    *(
        Fault(backend, *fault)
        for backend in ("hopper", "cuda")
        for fault in (
            ("window", PASSES, VISIBILITY, WIDER),
            ("scale", PASSES, SCALE, "batch.k_scale.value"),
            ("32-bit offset", PASSES, VALUES, NARROWED),
            ("stale schedule", PLAN, SCHEDULE, f"if (!state.done) {SCHEDULE}"),
            ("wrong shared prefix", SHARING, DIFFERS, f"if (load % 2 == 0) {DIFFERS}"),
            ("skipped mask tile", MARKING, "(marks & kSeen) == 0 ? 0", "marks != kSeen ? 0"),
        )
    ),
    Fault("cudnn", "window", GRAPH_KEY, "kUnbounded : reach;", "kUnbounded : reach + (reach > 0);"),
    Fault("cudnn", "scale", GRAPH_KEY, ".scale = scale,", ".scale = 1,"),
    Fault("cudnn", "32-bit offset", SLOTS, f"{OFFSET};", f"({OFFSET}) & 0x7fffffff;"),
]


def compile_to(library: Path) -> None:
    jobs = str(os.cpu_count())
    subprocess.run(["cmake", "--build", BUILD, "--parallel", jobs], check=True, stdout=2)
    shutil.copy(BUILD / "libregard.so", library)


def build(faults: list[Fault]) -> None:
    shutil.rmtree(COPY.parent, ignore_errors=True)
    for folder in ("cmake", "include", "src"):
        shutil.copytree(ROOT / folder, COPY / folder)
    shutil.copy(ROOT / "CMakeLists.txt", COPY)
    LIBRARIES.mkdir()
    settings = ["-DREGARD_CUDA=ON", "-DREGARD_CUDA_ARCHITECTURES=90-real"]
    if all(fault.backend in ON_THE_CPU for fault in faults):
        # The installed extension needs the library's CUDA functions, if it was built with them.
        settings = [f"-DREGARD_CUDA={_core.built_with_cuda()}", "-DREGARD_HOPPER=OFF"]
        settings += ["-DREGARD_CUDNN=OFF", "-DREGARD_CUDA_ARCHITECTURES=80-virtual"]
    subprocess.run(["cmake", "-S", COPY, "-B", BUILD, *settings], check=True, stdout=2)
    compile_to(SOUND)
    for fault in faults:
        path = COPY / fault.path
        text = path.read_text()
        if text.count(fault.right) != 1:
            raise RuntimeError(f"{fault.path} must hold '{fault.right}' exactly once")
        path.write_text(text.replace(fault.right, fault.wrong))
        compile_to(fault.library)
        path.write_text(text)


def first_failure(library: Path, *tests: str) -> str | None:
    """Runs the tests on that build of the library. Returns the one that failed, if one did."""
    if not library.exists():
        raise RuntimeError(f"{library} has not been built")
    command = [sys.executable, "-m", "pytest", "-xq", *tests]
    environment = os.environ | {"LD_PRELOAD": str(library)}
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if run.returncode == 0:
        return None
    if failed := re.search(r"^FAILED (.+?)(?: - .*)?$", run.stdout, re.MULTILINE):
        return failed[1]
    raise RuntimeError(f"the suite ended with status {run.returncode}:\n{run.stdout}{run.stderr}")


def is_caught(fault: Fault) -> bool:
    test = first_failure(fault.library, "tests/python/conformance", "-k", fault.backend)
    if test and first_failure(SOUND, test):
        raise RuntimeError(f"{test} fails with no fault planted")
    verdict = f"caught by {test.partition('::')[2]}" if test else "MISSED"
    print(f"{fault.backend}, {fault.name}: {verdict}", flush=True)
    return test is not None


def main() -> int:
    known = sorted({fault.backend for fault in FAULTS})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=known, default=ON_THE_CPU, help="backends")
    parser.add_argument("--step", choices=["build", "run"], help="default: both")
    arguments = parser.parse_args()
    faults = [fault for fault in FAULTS if fault.backend in arguments.only]
    if arguments.step != "run":
        build(faults)
    if arguments.step == "build":
        return 0
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return 0 if all(list(pool.map(is_caught, faults))) else 1


if __name__ == "__main__":
    sys.exit(main())
