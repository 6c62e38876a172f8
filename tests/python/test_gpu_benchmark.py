"""The parts of bench/gpu.py that need no GPU."""

import importlib
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import torch

BENCH = Path(__file__).resolve().parents[2] / "bench"
ROW = {"name": "row", "group": "test", "type": "encoder", "heads": 4, "kv_heads": 2}
ROW |= {"head_size": 32, "seqs": [[2, 20, 20], [1, 9, 9]]}


@pytest.fixture(scope="module")
def gpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(BENCH)
        yield importlib.import_module("gpu")


def test_floors_count_useful_work_only(gpu):
    floors = {row.name: row.floor for row in gpu.load_workloads(gpu.WORKLOADS, ["encoder", "mla"])}
    assert floors["whisper-encoder"] == pytest.approx(4 * 16 * 1500**2 * 20 * 64 / 800e6)
    assert floors["modernbert-local"] == pytest.approx(61.3, abs=0.05)
    assert floors["mla-decode-16h"] == pytest.approx(202.1, abs=0.05)
    assert floors["mla-prefill"] == pytest.approx(429.6, abs=0.05)


def test_an_unknown_row_lists_the_known_ones(gpu):
    with pytest.raises(ValueError, match=r"--only has nothing; known: .*vit-base"):
        gpu.load_workloads(gpu.WORKLOADS, ["vision", "nothing"])


def test_records_apply_to_the_standard_rows_on_an_h100_only(gpu):
    records = gpu.h100_records("NVIDIA H100 80GB HBM3")
    groups = ["vision", "encoder", "prefill", "decode", "mla"]
    assert set(records) == set(gpu.load_workloads(gpu.WORKLOADS, groups))
    assert not set(records) & set(gpu.load_workloads(BENCH / "neighbours.json", []))
    assert gpu.h100_records("NVIDIA H200") == {}


@pytest.mark.parametrize(
    "fields",
    [
        {"fused_qkv": True, "window": [3, 5]},
        {"type": "decoder", "block_size": 16, "seqs": [[2, 3, 40], [1, 1, 16]]},
        {"type": "decoder", "block_size": 8, "mla": True, "value_size": 16},
    ],
)
def test_the_check_accepts_a_right_result_and_no_other(gpu, fields):
    inputs = gpu.Inputs(gpu.Workload.parse(ROW | fields), "cpu")
    out = gpu.KERNELS["regard"](inputs).run()
    assert inputs.error(out) < 5e-3
    for spoilt in (out.roll(1, 0), torch.full_like(out, torch.nan)):
        timing = gpu.time_one(lambda _, spoilt=spoilt: gpu.Kernel(lambda: spoilt), [inputs])
        assert (timing.wrong, timing.microseconds) == (True, None)


@pytest.mark.parametrize("peer", ["fa2", "cudnn"])
def test_pytorch_accepts_the_arguments_for_its_kernels(gpu, peer):
    inputs = gpu.Inputs(gpu.Workload.parse(ROW | {"kv_heads": 4}), "cpu")
    with pytest.raises(NotImplementedError, match="arguments from the 'CPU' backend"):
        gpu.KERNELS[peer](inputs).run()


def test_fa3_gets_a_latent_cache_in_two_parts(gpu, monkeypatch):
    stand_in = types.SimpleNamespace(
        get_scheduler_metadata=lambda *sizes, **_: sizes[:6],
        flash_attn_with_kvcache=lambda *arrays, **options: (arrays, options),
    )
    monkeypatch.setitem(sys.modules, "flash_attn_interface", stand_in)
    workload = gpu.Workload.parse(ROW | {"block_size": 8, "mla": True, "value_size": 24})
    arrays, options = gpu.KERNELS["fa3"](gpu.Inputs(workload, "cpu")).run()
    assert [array.shape[-1] for array in (*arrays, options["qv"])] == [8, 8, 24, 24]
    assert options["scheduler_metadata"] == (3, 20, 24, 4, 2, 8)


@pytest.fixture
def flashinfer(gpu, monkeypatch):
    """Installs a stand-in, and returns it."""
    kernels = sys.modules["gpu_kernels"]
    monkeypatch.setattr(kernels, "FLASHINFER_WORKSPACE_BYTES", 16)
    monkeypatch.setattr(kernels, "_imports", kernels._imports.__wrapped__)
    monkeypatch.setitem(sys.modules, "flashinfer", mock.Mock())
    return sys.modules["flashinfer"]


def test_flashinfer_takes_part_in_decoders_and_paged_rows_if_installed(gpu, flashinfer):
    rows = [gpu.Workload.parse(ROW | x) for x in ({}, {"type": "decoder"}, {"block_size": 8})]
    assert ["flashinfer" in gpu.contenders_for(row) for row in rows] == [False, True, True]
    sys.modules["flashinfer"] = None
    assert not any("flashinfer" in gpu.contenders_for(row) for row in rows)


def test_flashinfer_gets_the_block_table_as_lists(gpu, flashinfer):
    workload = gpu.Workload.parse(ROW | {"block_size": 8, "seqs": [[1, 1, 16], [1, 1, 17]]})
    inputs = gpu.Inputs(workload, "cpu")
    gpu.KERNELS["flashinfer"](inputs)
    plan = flashinfer.BatchDecodeWithPagedKVCacheWrapper.return_value.plan
    offsets, pages, last = plan.call_args.args[:3]
    assert (offsets.tolist(), last.tolist()) == ([0, 2, 5], [8, 1])
    assert torch.equal(inputs.paged[0][pages].flatten(0, 1)[:33], inputs.k)


def test_a_recorded_time_is_marked_and_never_replaces_a_measured_one(gpu):
    workload, record = gpu.Workload.parse(ROW), {"fa3": 30.0, "target": 1.6}
    timings = {"fa2": gpu.Timing(80), "cudnn": gpu.Timing(detail="no"), "regard": gpu.Timing(20)}
    recorded = gpu.with_record(workload, timings, record)
    measured = gpu.with_record(workload, timings | {"fa3": gpu.Timing(120)}, record)
    assert recorded.cells()[2:] == ["80.0", "–", "30.0†", "–", "20.0", "1.50", "1.60", "no"]
    assert measured.cells()[2:] == ["80.0", "–", "120.0", "–", "20.0", "4.00", "1.60", "yes"]
    footer = gpu.gpu_report.footer([recorded, measured])
    assert "2 of 2 rows: 2.45×" in footer
    assert "† Recorded" in footer
    assert "row, cudnn: no" in footer


def test_the_fallback_stands_beside_fa2_and_is_no_peer(gpu):
    timings = {"fa2": gpu.Timing(80), "regard": gpu.Timing(20), "cuda": gpu.Timing(10)}
    result = gpu.Result("row", 1, timings)
    assert result.cells()[6:] == ["20.0", "4.00", "–", "–", "10.0", "8.00"]
    assert "`cuda` on 1 rows: 8.00× FA2" in gpu.gpu_report.footer([result])
    assert len(gpu.gpu_report.header(False, True)) == len(
        gpu.gpu_report.line(result.cells(), False)
    )
    assert gpu.Result("row", 1, timings | {"cuda": gpu.Timing(wrong=True)}).wrong
