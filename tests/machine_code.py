#!/usr/bin/env python3
"""Looks through a library's GPU code for a fault of ptxas 13.0. It needs cuobjdump and nvdisasm.

`CS2R` zeroes two registers, and takes longer than other instructions to do it. If a predicated
instruction then writes one of them, ptxas waits only for that one. Where its predicate is false,
the next reader gets what the register held before. Any small change to the source moves the fault.
"""

import argparse
import dataclasses
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator

LINE = re.compile(r"\s+/\*(\w+)\*/\s+(@\S+ )?([\w.]+) ?(.*?) ?;")
SECOND_WORD = re.compile(r"\s+/\* 0x(\w{16}) \*/")
STALL_SHIFT = 41
# The cycles that ptxas leaves before a read with no such write between: from SM 9.0, and before.
WAIT = 7
EARLIER_WAIT = 6
JUMPS = ("BRA", "BRX", "BSYNC", "CALL", "EXIT", "RET")
MEMORY = ("ST", "LD", "RED", "ATOM", "SHFL")  # They read their operands later.


@dataclasses.dataclass(frozen=True)
class Instruction:
    address: str
    predicated: bool
    opcode: str
    operands: str
    stall: int  # Cycles before the next one is issued.

    def registers(self) -> tuple[set[int], set[int]]:
        """Those that it writes, and those that it names to read."""
        first, _, rest = self.operands.partition(",")
        if not re.fullmatch(r"R\d+", first):
            first, rest = "", self.operands
        written = {int(first[1:])} if first else set()
        if re.search(r"CS2R|WIDE|\.64", self.opcode):
            written |= {number + 1 for number in written}
        return written, set(map(int, re.findall(r"\bR(\d+)", rest)))


def kernels(listing: Iterable[str]) -> Iterator[tuple[str, str, list[Instruction]]]:
    architecture = name = ""
    code: list[Instruction] = []
    first = None
    for line in listing:
        if first and (second := SECOND_WORD.match(line)):
            stall = int(second[1], 16) >> STALL_SHIFT & 15
            code.append(Instruction(first[1], bool(first[2]), first[3], first[4], stall))
        elif "code for sm_" in line or "Function :" in line:
            yield architecture, name, code
            code, word = [], line.split()[-1]
            architecture, name = (architecture, word) if "Function" in line else (word, "")
        first = LINE.match(line)
    yield architecture, name, code


def early_read(code: list[Instruction], wait: int) -> Instruction | None:
    """Of the zeros that the first instruction writes."""
    zeros, cycles = code[0].registers()[0], code[0].stall
    for later in code[1:]:
        if cycles >= wait or later.opcode.startswith(JUMPS):
            break
        written, read = later.registers()
        if read & zeros and not later.opcode.startswith(MEMORY):
            return later
        if not later.predicated:
            zeros -= written
        cycles += later.stall
    return None


def faults(listing: Iterable[str]) -> list[str]:
    found, checked = [], 0
    for architecture, name, code in kernels(listing):
        wait = EARLIER_WAIT if architecture.startswith(("sm_7", "sm_8")) else WAIT
        checked += len(code)
        for place, first in enumerate(code):
            zeroes = first.opcode == "CS2R" and first.operands.endswith("SRZ")
            if zeroes and (read := early_read(code[place : place + wait + 1], wait)):
                found.append(f"{architecture} {name}+0x{read.address} reads a zero too soon")
    if checked == 0:
        raise ValueError("it has no GPU code")
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library")
    library = parser.parse_args().library
    try:
        command = ["cuobjdump", "--dump-sass", library]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as dump:
            found = faults(dump.stdout or [])
        if dump.returncode != 0:
            raise ValueError("cuobjdump failed")
    except (OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: {library}: {error}\n")
    print(*found or ["No instruction reads a zero too soon."], sep="\n")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
