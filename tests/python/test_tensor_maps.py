"""`hopper` reaches any array through tensor maps that are based elsewhere.

src/backends/hopper/tensor_map.hpp describes them. They rely on the copy engine adding strides
modulo 2^64, so arrays must be right on either side of the base, and far from it.
"""

import dataclasses

import pytest
import torch
from conformance import compare, machine
from conformance.harness import Backend
from conformance.problems import normal

import regard

HIGH_STEP = 2**34  # The bytes that a map's last axis steps by.


@pytest.fixture
def hopper(why_no_gpu):
    if why := why_no_gpu or machine.why_unavailable("hopper"):
        pytest.skip(why)
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("hopper does not run on this GPU")
    return Backend("hopper", regard.backends("cuda")["hopper"])


def placed(problem, memory, offset):
    """The problem, with q, k and v copied to `offset` bytes into `memory`."""
    arrays = {}
    for name, array in zip("qkv", problem.arrays, strict=True):
        end = offset + array.nbytes
        arrays[name] = memory[offset:end].view(array.dtype).view(array.shape).copy_(array)
        offset = end
    return dataclasses.replace(problem, **arrays)


@pytest.mark.parametrize("layout", ["ragged", "paged"])
def test_arrays_anywhere_in_the_address_space(hopper, layout):
    """The driver tends to hand out addresses downwards: newer arrays are reached by wrapping."""
    older = torch.empty(2**22, dtype=torch.uint8, device="cuda")
    problem = normal("cuda", [200, 77], [300, 77]).arranged(layout)
    want = hopper.check(problem)
    if torch.cuda.mem_get_info()[0] < 1.1 * HIGH_STEP:
        pytest.skip("too little free memory to cross a step of the last axis")
    newer = torch.empty(HIGH_STEP + 2**22, dtype=torch.uint8, device="cuda")
    places = [(older, 16)] + [(newer, n * HIGH_STEP // 8 + 16 * n) for n in range(9)]
    for memory, offset in places:
        compare.assert_same_bits(hopper.run(placed(problem, memory, offset)), want)
    del places, memory, newer
    torch.cuda.empty_cache()
