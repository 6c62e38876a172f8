"""Where a library has never been run, its first plan of each kind is checked on a small case."""

import contextlib
import math

import pytest
import torch
from conformance import machine
from conformance.draw import Draw
from conformance.harness import Backend, RefusedError
from conformance.problems import normal

import regard

from . import stand_ins

only_flashinfer = pytest.mark.parametrize("adapter", ["flashinfer"], indirect=True)
DECODE = "trtllm_batch_decode_with_kv_cache"


@pytest.fixture(autouse=True)
def untried(monkeypatch):
    monkeypatch.setenv("REGARD_UNTRIED", "1")


def chosen(lengths=(40, 7), **options):
    sequences = normal("cpu", [1] * len(lengths), lengths, heads=4, kv_heads=2)
    problem = sequences.arranged("paged", causal=True, max_seqlen_q=1, **options)
    return regard.plan(*problem.arrays, **problem.options).selection


def spoil(monkeypatch, fault):
    """Has `fault(kv_cache, lengths, options)` precede each launch, and returns a list of those."""
    sound, launches = getattr(stand_ins, DECODE), []

    def launch(query, kv_cache, workspace, table, lengths, bound, **options):
        launches.append(len(query))
        lengths = lengths.clone()
        if len(query) > 1:  # Not the call that loads the kernel.
            fault(kv_cache, lengths, options)
        sound(query, kv_cache, workspace, table, lengths, bound, **options)

    monkeypatch.setattr(stand_ins, DECODE, launch)
    return launches


def reads_whole_blocks(kv_cache, lengths, options):
    lengths += -lengths % kv_cache[0].shape[1]


def scales_a_little_wrongly(kv_cache, lengths, options):
    options["bmm1_scale"] *= 1.02


def raises(kv_cache, lengths, options):
    raise RuntimeError("no kernel image")


@only_flashinfer
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (reads_whole_blocks, "nan"),
        (scales_a_little_wrongly, "differs from cpu's by 0.0"),
        (raises, "no kernel image"),
    ],
)
def test_a_faulty_library_is_set_aside_for_good(adapter, monkeypatch, caplog, fault, words):
    name, launches = adapter[0].name, spoil(monkeypatch, fault)
    for lengths in ([40, 7], [1000], [3, 3, 3]):
        selection = chosen(lengths)
        assert (selection.backend, words in selection.rejected[name][0]) == ("cpu", True)
    with pytest.raises(regard.Unsupported, match="failed a check"):
        chosen(backend=name)
    assert len(launches) == 2
    assert caplog.text.count(f"{name} is set aside") == 1


@only_flashinfer
def test_each_kind_is_checked_once(adapter, monkeypatch):
    launches = spoil(monkeypatch, lambda _, __, options: options.update(window_left=-1))
    assert [chosen(lengths).backend for lengths in ([40, 7], [500])] == [adapter[0].name] * 2
    assert len(launches) == 2
    assert chosen(window=(4096, 0)).backend == "cpu"
    assert chosen().backend == adapter[0].name


@only_flashinfer
def test_nothing_is_checked_where_it_has_been_run(adapter, monkeypatch):
    monkeypatch.setenv("REGARD_UNTRIED", "0")
    launches = spoil(monkeypatch, raises)
    assert (chosen().backend, len(launches)) == (adapter[0].name, 1)
    monkeypatch.setenv("REGARD_UNTRIED", "yes")
    with pytest.raises(ValueError, match="REGARD_UNTRIED is 'yes'; it must be 0 or 1"):
        chosen()


@only_flashinfer
def test_an_interrupt_is_no_verdict(adapter, monkeypatch):
    interrupts = [KeyboardInterrupt()]

    def interrupt(*_):
        if interrupts:
            raise interrupts.pop()

    spoil(monkeypatch, interrupt)
    with pytest.raises(KeyboardInterrupt):
        chosen()
    assert chosen().backend == adapter[0].name


def assert_all_kinds_pass(backend, draws, caplog):
    served = 0
    for seed in range(draws):
        with contextlib.suppress(RefusedError):
            backend.check(Draw(backend, seed).problem())
            served += 1
    assert "set aside" not in caplog.text
    assert served > draws / 2


@pytest.mark.parametrize("adapter", ["flash_attn", "flashinfer", "torch_sdpa"], indirect=True)
def test_a_sound_library_passes_in_every_kind(adapter, caplog):
    assert_all_kinds_pass(adapter[0], 20, caplog)


def on_gpu(name):
    if why := machine.why_no_gpu() or machine.why_unavailable(name):
        pytest.skip(why)
    return Backend(name, regard.backends("cuda")[name])


@pytest.mark.parametrize("name", ["cudnn", "flash_attn", "flashinfer", "torch_sdpa"])
def test_the_real_libraries_pass(name, caplog):
    assert_all_kinds_pass(on_gpu(name), 16, caplog)


@pytest.mark.parametrize("name", ["cudnn", "flash_attn"])
def test_a_first_call_can_be_captured(name):
    backend = on_gpu(name)
    problem = normal("cuda", [30, 200], heads=7).arranged()
    out = problem.new_out()
    options = problem.options | {"backend": name, "out": out}
    replay = backend.record(lambda: regard.attention(*problem.arrays, **options))
    out.fill_(math.nan)
    replay()
    backend.verify(problem, out)


def test_flashinfers_own_decoding_kernel_passes():
    backend = on_gpu("flashinfer")
    sequences = normal("cuda", [1, 1], [300, 70], heads=8, kv_heads=2, size=128)
    options = {"causal": True, "max_seqlen_q": 1, "return_lse": False}
    backend.check(sequences.arranged("paged", dtype=torch.bfloat16, **options))


@pytest.mark.parametrize("layout", ["ragged", "left_padded"])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (200, 30)}], ids=str)
def test_cudnn_is_told_the_bounds_and_outlives_false_ones(layout, options):
    backend = on_gpu("cudnn")
    sequences = normal("cuda", [5, 300, 1, 140], [40, 330, 700, 9], heads=4, kv_heads=2, size=72)
    problem = sequences.arranged(layout, spare=2000, **options)
    true = problem.with_options(max_seqlen_q=300, max_seqlen_k=700)
    assert "up to 512 queries and 1024 keys" in backend.plan(true).description
    backend.check(true)
    for bounds in ({"max_seqlen_q": 1}, {"max_seqlen_k": 400}):
        backend.check(true.with_options(**bounds))
