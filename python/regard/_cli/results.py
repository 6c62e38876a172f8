"""Selections and measurements, as several commands print them."""

import dataclasses
import math
from typing import Any

import regard
from regard._workloads import Measurement

CHECK_FAILED = 1


def reasons(selection: regard.Selection) -> dict[str, list[dict[str, str]]]:
    """Return the JSON of `selection.rejected`."""
    return {
        backend: [{"code": reason.code, "message": reason.message} for reason in against]
        for backend, against in selection.rejected.items()
    }


def measurement_record(one: Measurement) -> dict[str, Any]:
    """Return a measurement's JSON, which has no NaN."""
    return {**dataclasses.asdict(one), "error": one.error if math.isfinite(one.error) else None}


def duration(seconds: float) -> str:
    """Spell a time in the unit that suits it."""
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} us"
    return f"{seconds * 1e3:.2f} ms" if seconds < 1 else f"{seconds:.2f} s"


def rate(measurement: Measurement) -> float:
    """Return the operations a second."""
    return measurement.operations / measurement.seconds


def speed(measurement: Measurement) -> str:
    """Spell the operations a second."""
    flops = rate(measurement)
    if flops < 1e9:
        return f"{flops / 1e9:.2g} GFLOP/s"
    return f"{flops / 1e9:.1f} GFLOP/s" if flops < 1e12 else f"{flops / 1e12:.1f} TFLOP/s"
