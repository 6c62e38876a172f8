"""tests/machine_code.py, on the instructions that once read a null pointer on an H100."""

import runpy
from pathlib import Path

import pytest

faults = runpy.run_path(str(Path(__file__).parents[1] / "machine_code.py"))["faults"]


def listing(architecture, *code):
    yield f"\tcode for {architecture}"
    yield "\t\tFunction : kernel"
    for n, (text, stall) in enumerate(code):
        yield f"        /*{16 * n:04x}*/     {text} ;     /* 0x{0:016x} */"
        yield f"                                          /* 0x{stall << 41:016x} */"


def shadowed(stall, predicate="@!P0 "):
    yield "CS2R R8, SRZ", 2
    yield f"{predicate}IMAD.WIDE R8, R17, 0x14, R2", stall
    yield "ISETP.NE.U32.AND P0, PT, R9, RZ, PT", 4


def test_a_read_is_early_until_the_zero_has_landed():
    for stall in (3, 4):
        assert faults(listing("sm_90a", *shadowed(stall))) == [
            "sm_90a kernel+0x0020 reads a zero too soon"
        ]
    assert faults(listing("sm_90a", *shadowed(5))) == []
    assert faults(listing("sm_80", *shadowed(4))) == []


def test_a_write_that_always_happens_replaces_the_zero():
    assert faults(listing("sm_90", *shadowed(3, predicate=""))) == []


def test_a_library_without_gpu_code_does_not_pass():
    with pytest.raises(ValueError, match="no GPU code"):
        faults([])
