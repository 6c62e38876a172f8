"""Run clang-tidy on C, C++ and CUDA sources: tidy.py BUILD_FOLDER FILE...

Clang reads neither nvcc's flags nor GCC's own headers, so each file's command is made here from
the build's. CUDA files are checked as the host compiles them, which covers kernel bodies too.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def shared_flags(words):
    """The macros, include paths and instruction sets of a compiler's command."""
    flags = []
    for word, following in zip(words, [*words[1:], ""], strict=True):
        if word in ("-isystem", "-include") and "cmake_pch" not in following:
            flags += [word, following]
        elif word.startswith(("-D", "-I", "-m", "-fopenmp")):
            flags.append(word)
    return flags


def needs_cuda(source):
    """For a file that the build does not compile."""
    return source.is_relative_to(ROOT / "src") or "#include <cuda" in source.read_text()


def cuda_flags(toolkit):
    return [
        *("-x", "cuda", "--cuda-host-only", "-nocudalib", "-Wno-unknown-cuda-version"),
        *(f"--cuda-path={toolkit}", "-isystem", str(toolkit / "include" / "cccl")),
    ]


def write_stand_ins(folder, compiler):
    # Clang's CUDA wrapper includes this header, which CUDA 13 no longer has.
    (folder / "texture_fetch_functions.h").touch()
    query = [compiler, "-print-file-name=include/omp.h"]
    omp = subprocess.run(query, capture_output=True, text=True, check=True).stdout.strip()
    (folder / "omp.h").symlink_to(omp)


def tidy(job):
    source, flags = job
    standard = "-std=c11" if source.suffix == ".c" else "-std=c++20"
    command = ["clang-tidy", "--quiet", str(source), "--", standard, *flags, f"-I{ROOT}/include"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(f"clang-tidy: {source}\n{result.stdout or result.stderr}", flush=True)
    return result.returncode == 0


def main(build, *names):
    commands = {}
    for entry in json.loads((Path(build) / "compile_commands.json").read_text()):
        source = Path(entry["file"]).resolve()
        if "later_host.dir" in entry["command"] and source.is_relative_to(ROOT / "src"):
            continue  # The same code as the library's.
        commands.setdefault(source, []).append(shlex.split(entry["command"]))
    compiler = os.environ.get("CXX", "c++")
    nvcc = next((built[0][0] for source, built in commands.items() if source.suffix == ".cu"), None)
    toolkit = nvcc and Path(nvcc).resolve().parent.parent
    plain = [compiler, f"-I{ROOT}/src", *(["-isystem", f"{toolkit}/include"] if toolkit else [])]

    with tempfile.TemporaryDirectory() as stand_ins:
        write_stand_ins(Path(stand_ins), compiler)
        jobs = []
        for source in (Path(name).resolve() for name in names):
            if source not in commands and not toolkit and needs_cuda(source):
                print(f"clang-tidy: skipped {source.relative_to(ROOT)}, as the build is CPU-only")
                continue
            # A file may be built once for each instruction set, or, as a fuzzer is, elsewhere.
            for words in commands.get(source, [plain]):
                cuda = cuda_flags(toolkit) if source.suffix == ".cu" else []
                jobs.append((source, [*shared_flags(words), *cuda, "-idirafter", stand_ins]))
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            passed = list(pool.map(tidy, jobs))
    print(f"clang-tidy: {sum(passed)} of {len(passed)} compilations are clean")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
