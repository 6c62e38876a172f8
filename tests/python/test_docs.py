"""The docs hold what the code does."""

import functools
import re
import runpy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from transformers_tests import qwen

import regard
from regard._workloads import named_workloads, pick

ROOT = Path(__file__).resolve().parents[2]


def run_examples(page, **given):
    """Runs a page's Python blocks in order, with the names that they take for granted."""
    text = (ROOT / page).read_text(encoding="utf-8")
    examples = re.findall(r"^```python\n(.*?)^```", text, re.S | re.M)
    assert examples
    names = {"regard": regard} | given
    exec("\n".join(examples), names)
    return names


def test_the_capability_table_is_current():
    script = runpy.run_path(ROOT / "docs" / "capability_table.py")
    on_disk = script["PAGE"].read_text(encoding="utf-8")
    assert on_disk == script["current_page"](), "run python docs/capability_table.py"


@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("README.md", "cpu on cpu"),
        ("docs/backends.md", "cuda on cuda:sm90"),
        ("docs/plugins.md", ""),
    ],
)
def test_a_pages_examples_run(page, printed, capsys):
    run_examples(page, model=torch.nn.MultiheadAttention(16, 2))
    assert capsys.readouterr().out.startswith(printed)


def test_the_api_pages_examples_run(capsys):
    (q, k, v), caches, lse = torch.randn(3, 6, 2, 16), torch.zeros(2, 2, 4, 2, 16), torch.ones(6, 2)
    given = {"q": q, "k": k, "v": v, "offsets": torch.tensor([0, 2, 6])}
    given |= {"k_cache": caches[0], "v_cache": caches[1], "slots": torch.arange(6)}
    given |= {"out_a": q, "out_b": v, "lse_a": lse, "lse_b": lse}
    given |= {"new_k": k.clone(), "new_v": v.clone()}
    given |= {"cos_table": torch.ones(4, 8), "sin_table": torch.zeros(4, 8)}
    names = run_examples("docs/api.md", **given, cos=torch.ones(6, 8), sin=torch.zeros(6, 8))
    assert_close(caches[1].flatten(0, 1)[:6], v)
    assert_close(names["out"], (q + v) / 2)
    assert capsys.readouterr().out.startswith("hopper on cuda:sm90")


def test_the_pytorch_pages_examples_run():
    query, (key, value) = torch.randn(1, 4, 5, 16), torch.randn(2, 1, 2, 5, 16)
    names = run_examples("docs/pytorch.md", query=query, key=key, value=value)
    assert_close(names["out"][:, ::2, 0], value[:, :, 0])
    qkv, offsets = torch.randn(2, 3, 2, 16), torch.tensor([0, 1, 2])
    assert_close(names["attend"](qkv, torch.ones(2, 8), torch.zeros(2, 8), offsets), qkv[:, 2])


def test_the_transformers_pages_examples_run(capsys):
    inputs = {"input_ids": torch.tensor([[101, 2123, 102, 0]])}
    inputs["attention_mask"] = inputs["input_ids"] != 0
    run_examples("docs/transformers.md", inputs=inputs, tower=qwen.tower("qwen3-vl"))
    assert capsys.readouterr().out.startswith("{'cpu'} False\ncpu on cpu")


def test_the_models_pages_example_runs(capsys):
    run_examples("docs/models.md")
    assert capsys.readouterr().out.startswith("6 cpu on cpu")


def test_the_distributed_pages_example_runs_on_one_rank(monkeypatch):
    alone = {"backend": "gloo", "store": dist.HashStore(), "rank": 0, "world_size": 1}
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(
        dist, "init_process_group", functools.partial(dist.init_process_group, **alone)
    )
    q, k, v = torch.randn(3, 1, 6, 2, 16)
    try:
        names = run_examples("docs/distributed.md", q=q, k=k, v=v, new_q=q[:, -1:])
    finally:
        dist.destroy_process_group()
    assert_close(names["out"], regard.attention(q, k, v, causal=True)[:, -1:])


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_a_pages_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.S | re.M)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            slugs = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            assert anchor in slugs, f"{path}#{anchor}"


def test_the_chart_shows_the_pages_figures():
    page = (ROOT / "docs" / "performance.md").read_text(encoding="utf-8")
    section = page.partition("## The main rows\n")[2].partition("\n## ")[0]
    lines = [line.split(" | ") for line in re.findall(r"^\| (.*) \|$", section, re.M)]
    main = [row.name for row in pick(named_workloads(), ["main"])]
    ratios = {cells[0]: cells[lines[0].index("× best peer")] for cells in lines if cells[0] in main}
    assert list(ratios) == main, "the page needs the table of bench/run.py --markdown"

    drawn = re.findall(r">([^<>]+)</text>", (ROOT / "docs" / "h100.svg").read_text("utf-8"))
    assert [text for text in drawn if text in main] == main, "run docs/chart.py"
    labels = iter(drawn)  # In this order, among the others.
    assert all(ratio in labels for ratio in ratios.values()), "run docs/chart.py"
