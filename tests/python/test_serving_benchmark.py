"""bench/serving.py on the CPU, at tiny sizes and with a stand-in for its clock."""

import importlib
import math
from pathlib import Path

import pytest

BENCH = Path(__file__).resolve().parents[2] / "bench"


@pytest.fixture
def serving(monkeypatch):
    monkeypatch.syspath_prepend(BENCH)
    serving = importlib.import_module("serving")
    monkeypatch.setattr(serving.gpu, "time_in_graph", lambda *_: 100.0)
    monkeypatch.setattr(serving, "HOST_CALLS", 1)
    monkeypatch.setattr(serving, "TOP_K", 20)

    def tiny_layers(bench, case):
        serving.torch.manual_seed(0)
        queries = case.workload.q_lens[0]
        seqs = ((1, min(queries, 48), 64), (1, 1, 17))
        tiny = case.resized(heads=4, kv_heads=min(case.workload.kv_heads, 2), seqs=seqs)
        return [serving.Layer(tiny, bench.device)]

    monkeypatch.setattr(serving.Bench, "layers", tiny_layers)
    monkeypatch.setattr(serving.Case, "flops", 1e9)
    return serving


@pytest.mark.parametrize(
    ("section", "rows"),
    [("options", 14), ("caches", 18), ("host", 3), ("growth", 10), ("latent", 8)],
)
def test_each_section_prints_a_table_of_right_results(serving, capsys, section, rows):
    bench = serving.Bench("cpu")
    serving.print_table(serving.SECTIONS[section](bench))
    lines = capsys.readouterr().out.splitlines()
    assert (len(lines), bench.wrong) == (2 + rows, 0)
    assert len({line.count("|") for line in lines}) == 1


@pytest.mark.parametrize(
    "dropped", ["sinks", "softcap", "alibi_slopes", "prefix_ranges", "indices", "v_scale"]
)
def test_an_option_that_is_ignored_gives_no_time(serving, monkeypatch, dropped):
    plan = serving.regard.plan
    monkeypatch.setattr(
        serving.regard, "plan", lambda *arrays, **given: plan(*arrays, **given | {dropped: None})
    )
    case = serving.Case(
        serving.standard(serving.PAGED_PREFILL).workload,
        option=dropped if dropped in serving.OPTIONS else None,
        fp8=dropped == "v_scale",
        top_k=20 if dropped == "indices" else None,
    )
    bench = serving.Bench("cpu")
    measured = bench.measure(case)
    assert math.isnan(measured.microseconds)
    assert (bench.wrong, measured.cells()[2]) == (1, "wrong")


def test_the_neighbours_are_decoder_rows_with_names_of_their_own(serving):
    rows = serving.load_workloads(BENCH / "serving_neighbours.json", ["prefill", "decode", "mla"])
    assert all(row.causal and row.heads % row.kv_heads == 0 for row in rows)
    assert len({row.name for row in rows}) == len(rows)
