import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]


@pytest.fixture(scope="session")
def compile_plugin(tmp_path_factory):
    def build(*sources, define="NOTHING"):
        library = tmp_path_factory.mktemp("plugin") / "libplugin.so"
        flags = ["-std=c11", "-O2", "-shared", "-fPIC", f"-I{ROOT / 'include'}", f"-D{define}"]
        subprocess.run(["cc", *flags, *sources, "-o", library, "-lm"], check=True)
        return library

    return build


@pytest.fixture(scope="session")
def example(compile_plugin):
    return compile_plugin(*(ROOT / "examples" / "plugin").glob("*.c"))


@pytest.fixture(scope="session")
def faulty(compile_plugin):
    """Builds faulty_plugin.c with a statement that spoils it."""
    return lambda fault: compile_plugin(
        Path(__file__).with_name("faulty_plugin.c"), define=f"FAULT={fault}"
    )


@pytest.fixture
def python(tmp_path):
    """Runs Python with these arguments, or a script. A plugin cannot be unloaded from this one."""

    def run(*arguments, status=0, **variables):
        if len(arguments) == 1:
            arguments = "-c", "import numpy as np, regard\n" + textwrap.dedent(arguments[0])
        paths = os.pathsep.join([str(tmp_path), *map(os.path.abspath, sys.path)])
        variables = {name: str(value) for name, value in variables.items()}
        environment = os.environ | {"PYTHONPATH": paths} | variables
        done = subprocess.run(
            [sys.executable, *arguments],
            env=environment,
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run
