"""Addresses that need 64 bits, and indices that point nowhere."""

import mmap

import pytest
import torch

import regard

from .problems import Problem, normal

MAP_NORESERVE = 0x4000


def vast(elements, device):
    """float16 memory of which only the pages in use are ever touched."""
    if device == "cuda":
        if torch.cuda.mem_get_info()[0] < 4 * elements:
            pytest.skip(f"the GPU has less than {4 * elements / 1e9:.0f} GB free")
        return torch.empty(elements, dtype=torch.float16, device=device)
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE
    return torch.frombuffer(mmap.mmap(-1, 2 * elements, flags=flags), dtype=torch.float16)


def far_apart(arrays, axis):
    """Copies in one buffer, each with its last entry along `axis` beyond element 2^31."""
    period = (2**31 // (min(array.shape[axis] for array in arrays) - 1) // 64 + 2) * 64
    buffer = vast(
        period * (max(array.shape[axis] for array in arrays) - 1) + 2**20, arrays[0].device.type
    )
    copies, start = [], 0
    for array in arrays:
        entry = array.select(axis, 0).contiguous()
        strides = list(entry.stride())
        strides.insert(axis, period)
        copies.append(buffer.as_strided(array.shape, strides, start).copy_(array))
        start += entry.numel()
    return copies


@pytest.mark.parametrize(
    ("layout", "axis"),
    [("dense", 0), ("dense", 1), ("dense", 2), ("ragged", 0), ("ragged", 1), ("paged", 0)],
)
def test_offsets_beyond_32_bits(backend, layout, axis):
    near = normal(backend.device, [40, 40]).arranged(layout)
    out = near.new_out()
    backend.options_for(near, out)  # A refusal ends the test before it takes gigabytes.
    if layout == "paged":
        q, (k, v) = near.q, far_apart([near.k, near.v], axis)
    else:
        q, k, v, out = far_apart([*near.arrays, out], axis)
    options = backend.options_for(Problem(q, k, v, near.options), out)
    backend.verify(near, regard.attention(q, k, v, out=out, **options))


# A layout, and the index array of it to spoil.
FAULTS = [
    ("ragged", "cu_seqlens_q"),
    ("ragged", "cu_seqlens_k"),
    ("dense", "seq_lens"),
    ("dense", "seq_lens_q"),
    ("left_padded", "seq_starts"),
    ("left_padded", "seq_starts_q"),
    ("paged", "seq_lens"),
    ("paged", "block_table"),
    ("ragged", "indices"),
]
GARBAGE = {
    torch.int32: [-7, 100_000, 2**31 - 1, -(2**31)],
    torch.int64: [2**32 + 5, 2**63 - 1, -(2**63)],
}


def sound_problem(backend, layout, name, index_dtype, length):
    q_lens, k_lens = backend.fit([length, 9, length - 5], [20, length, 7], heads=2, size=64)
    problem = normal(backend.device, q_lens, k_lens).arranged(layout, index_dtype=index_dtype)
    if name == "indices":
        indices = torch.zeros(len(problem.q), 2, dtype=index_dtype, device=backend.device)
        problem.options["indices"] = indices
    return problem


def spoilt(problem, name, place, value):
    array = problem.options[name].clone()
    array[place] = value
    return problem.with_options(**{name: array})


@pytest.mark.parametrize("index_dtype", GARBAGE, ids=str)
@pytest.mark.parametrize(("layout", "name"), FAULTS)
def test_validate_names_a_bad_index(backend, layout, name, index_dtype):
    problem = sound_problem(backend, layout, name, index_dtype, 40)
    out = problem.new_out()
    backend.options_for(problem, out)
    for value in GARBAGE[index_dtype]:
        options = backend.options_for(spoilt(problem, name, 1, value), out)
        with pytest.raises(ValueError, match=rf"{name}\[1(, 0)?\] is {value}\b"):
            regard.attention(*problem.arrays, out=out, validate=True, **options)
    assert out.isnan().all()


def run_or_raise(backend, problem, name):
    """The host always checks its indices. A device may compute nonsense, but stays in bounds."""
    if backend.device == "cpu":
        with pytest.raises(ValueError, match=name):
            backend.run(problem)
    else:
        backend.run(problem)


@pytest.mark.parametrize("length", [40, 700])
@pytest.mark.parametrize("index_dtype", GARBAGE, ids=str)
@pytest.mark.parametrize(("layout", "name"), FAULTS)
def test_a_bad_index_does_no_harm(backend, layout, name, index_dtype, length):
    problem = sound_problem(backend, layout, name, index_dtype, length)
    for place in (0, 1, -1):
        for value in GARBAGE[index_dtype]:
            run_or_raise(backend, spoilt(problem, name, place, value), name)
    backend.check(problem)


def test_offsets_in_disorder_do_no_harm(backend):
    """Sequences that overlap add up to far more tiles than the arrays could hold."""
    problem = normal(backend.device, [10] * 60, heads=1).arranged()
    zigzag = torch.tensor([0, 600] * 30 + [0], dtype=torch.int32, device=backend.device)
    run_or_raise(backend, problem.with_options(cu_seqlens_q=zigzag), "cu_seqlens_q")
    backend.check(problem)


@pytest.mark.parametrize("name", ["max_seqlen_q", "max_seqlen_k"])
@pytest.mark.parametrize("bound", [0, 16])
def test_a_false_length_bound_does_no_harm(backend, name, bound):
    problem = normal(backend.device, [5, 150], heads=1, size=16).arranged()
    run_or_raise(backend, problem.with_options(**{name: bound}), name)
    with pytest.raises(ValueError, match=f"{name} is {bound}"):
        backend.run(problem.with_options(**{name: bound}, validate=True))
    backend.check(problem)
