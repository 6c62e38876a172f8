"""Shared libraries: what they add, and what happens when they are faulty."""

import os
import re

import pytest

import regard
from regard import _core


def assert_refused(path, cause):
    before = regard.backends(), regard.platforms()
    with pytest.raises(ValueError, match=f"was not loaded: .*{re.escape(cause)}"):
        regard.load_plugin(path)
    assert (regard.backends(), regard.platforms()) == before
    with pytest.raises(ValueError, match="known platforms"):
        regard.backends("absent")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("return NULL", "returned null"),
        ("plugin.major = 2", "built for version 2 of the plugin ABI"),
        ("plugin.start = start", "failed to start: no driver ?"),
        ("plugin.size = 0", "RegardPlugin has a size of 0"),
        ("plugin.name = NULL", "it has no name"),
        ("plugin.backends = NULL, plugin.platforms = NULL", "neither a backend nor a platform"),
        ("second.size = 0", "RegardBackend has a size of 0"),
        ("second.name = NULL", "a backend has no name"),
        ('second.name = "CPU"', "'CPU' is already registered"),
        ('second.name = "first"', "'first' is already registered"),
        ('second.name = "a b"', "letters, digits and underscores"),
        ('second.device = "tpu"', "'tpu', which is no platform's name"),
        ("second.run = NULL", "has no run function"),
        ("second.dtypes = REGARD_BIT(REGARD_INT32)", "dtypes holds int32"),
        ("sizes.step = -8", "head_sizes has a step of -8"),
        (
            "second.head_sizes = NULL, second.latent_value_sizes = &sizes, sizes.step = -8",
            "latent_value_sizes has a step of -8",
        ),
        ('platform.name = "cuda"', "already a platform named 'cuda'"),
        ("platform.dlpack_type = 2", "DLPack device type 2"),
        ("platform.upload = NULL", "lacks one of"),
        ("extern void nowhere(void); nowhere()", "undefined symbol: nowhere"),
    ],
)
def test_a_faulty_plugin_is_named_and_adds_nothing(faulty, fault, cause):
    assert_refused(faulty(fault), cause)


def test_a_file_that_is_no_plugin_is_named(tmp_path, example):
    path = tmp_path / os.fsdecode(b"caf\xe9.so")
    assert_refused(path, "No such file")
    assert_refused(tmp_path, "not a regular file")
    assert_refused(_core.__file__, "exports no regard_plugin")
    for contents, cause in [
        (b"", "not a shared library"),
        (b"text" * 100, "not a shared library"),
        (example.read_bytes()[:100], "cut short"),
        (example.read_bytes()[:5000], "cut short"),
    ]:
        path.write_bytes(contents)
        assert_refused(path, cause)
    os.mkfifo(pipe := tmp_path / "pipe")
    assert_refused(pipe, "not a regular file")
    assert_refused("libm.so.6", "No such file")  # No folder is searched.
    with pytest.raises(TypeError, match="path is None"):
        regard.load_plugin(None)


def test_the_example_adds_a_backend_and_a_platform_with_its_own_orders(python, example):
    python(f"""
        q = np.random.default_rng(0).standard_normal((2, 9, 4, 8), np.float32)
        want = regard.attention(q, q, q, causal=True)
        plugin = regard.load_plugin({str(example)!r})
        assert plugin == regard.load_plugin({str(example)!r})
        assert (plugin.name, plugin.version, plugin.platforms) == ("example", "1.0", ["example"])
        plan = regard.plan(q, q, q, causal=True)
        assert (plan.backend, plan.description) == ("example_cpu", "a row at a time, in float64")
        np.testing.assert_allclose(plan(q, q, q), want, atol=1e-5)
        assert regard.plan(q, q, q, softcap=5).backend == "cpu"

        assert regard.platforms()[-1] == "example:0"
        assert list(regard.backends("example")) == ["example_general", "example_vision"]
        for vision, first in [(False, "example_general"), (True, "example_vision")]:
            config = regard.Config(head_size=64, attn_type="encoder", vision=vision)
            assert regard.select(config, "example").backend == first
    """)


def test_an_array_on_a_plugins_device_reaches_its_backend(python, example):
    python(
        """
        import ctypes, pytest
        pointer = ctypes.pythonapi.PyCapsule_GetPointer
        pointer.restype, pointer.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]

        def moved(array, sign, device_type):
            capsule = array.__dlpack__()
            tensor = pointer(capsule, b"dltensor")
            ctypes.c_int64.from_address(tensor).value += sign * 2**62
            ctypes.c_int32.from_address(tensor + 8).value = device_type
            return type("Array", (), {"__dlpack__": lambda *a, **k: capsule})()

        q = np.random.default_rng(0).standard_normal((9, 4, 8), np.float32)
        there = moved(q, -1, 12)
        out = regard.attention(there, there, there, causal=True)
        assert out.__dlpack_device__() == (12, 0)
        want = regard.attention(q, q, q, causal=True, backend="reference")
        np.testing.assert_allclose(np.from_dlpack(moved(out, 1, 1)), want, atol=1e-5)
        with pytest.raises(ValueError, match="k is on cpu.*example:0"):
            regard.attention(there, q, q)
        lse = moved(q[..., 0].copy(), -1, 12)
        with pytest.raises(ValueError, match="example:0.* no merge"):
            regard.merge([there, there], [lse, lse])
        """,
        REGARD_PLUGINS=example,
    )


def test_a_plugins_runs_get_the_schedule_that_it_prepared(python, faulty):
    python(
        """
        import pytest
        one, offsets = np.ones((4, 1, 8), np.float32), np.array([0, 3, 4], np.int32)
        with pytest.raises(RuntimeError, match="backend 'first' failed: nothing to prepare"):
            regard.plan(one, one, one, causal=True).prepare()
        plan = regard.plan(one, one, one, causal=True, cu_seqlens_q=offsets)
        with pytest.raises(RuntimeError, match="overheated"):
            plan(one, one, one)
        for length in (3, 1):
            offsets[1] = length
            plan.prepare()
            with pytest.raises(RuntimeError, match=f"prepared for {length}"):
                plan(one, one, one)
        """,
        REGARD_PLUGINS=faulty("(void)0"),
    )


def test_a_loaded_plugins_failures_are_reported_at_each_step(python, faulty):
    python(
        """
        import pytest
        one, two = np.ones((4, 1, 8), np.float32), np.ones((4, 2, 8), np.float32)
        choice = regard.plan(two, two, two, causal=True).selection
        assert choice.backend == "cpu"
        assert choice.rejected["first"] == ["too many heads"]
        assert choice.rejected["second"] == ["no licence"]

        with pytest.raises(RuntimeError, match="backend 'first' failed: overheated"):
            regard.attention(one, one, one, causal=True)
        with pytest.raises(MemoryError):
            regard.attention(one, one, one, causal=True, scale=2)
        assert regard.plan(one, one, one, causal=True).description == "1 alive"
        with pytest.raises(ValueError, match="absent:0 is not available: its plugin found no"):
            regard.backends("absent")
        """,
        REGARD_PLUGINS=faulty("(void)0"),
    )


def test_the_variable_loads_what_it_can(python, example):
    done = python("print(*regard.backends())", REGARD_PLUGINS=f"missing.so::{example}")
    assert "example_cpu" in done.stdout
    assert done.stderr.count("REGARD_PLUGINS: the plugin missing.so was not loaded") == 1


VENDOR = """
import regard

class Mine(regard.Backend):
    name = "mine"
    def attend(self, q, k, v, **options):
        return v

def register():
    assert "cpu" in regard.backends()
    return {path!r}

def broken():
    raise OSError("no driver")
"""


@pytest.mark.parametrize("first", ["regard", "vendor"])
def test_entry_points_load_whichever_module_comes_first(python, tmp_path, example, first):
    (tmp_path / "vendor.py").write_text(VENDOR.format(path=str(example)))
    (info := tmp_path / "vendor-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: vendor\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[regard.plugins]\na = vendor:broken\nb = gone:it\nc = vendor:Mine\nd = vendor:register\n"
    )
    done = python("-c", f"import {first}, regard; print(*regard.backends(), *regard.backends())")
    assert {"mine", "example_cpu"} < set(done.stdout.split())
    assert done.stderr.splitlines() == [
        "the plugin a (vendor:broken) was not loaded: OSError: no driver",
        "the plugin b (gone:it) was not loaded: ModuleNotFoundError: No module named 'gone'",
    ]
