"""A table whose lines are printed as they are measured, in columns or as Markdown."""

from collections.abc import Iterable, Sequence

NOTHING = "–"
_LEAST_WIDTH = 8


class Table:
    """Prints its headings. The first column holds `labels`, and the others numbers."""

    def __init__(self, headings: Sequence[str], labels: Iterable[str], markdown: bool) -> None:
        self._markdown = markdown
        self._widths = [max(map(len, [headings[0], *labels]))]
        self._widths += [max(len(heading), _LEAST_WIDTH) for heading in headings[1:]]
        print()
        self.add(headings)
        if markdown:
            self.add(["---"] + ["--:"] * (len(headings) - 1))

    def add(self, cells: Sequence[str]) -> None:
        if self._markdown:
            print(f"| {' | '.join(cells)} |", flush=True)
            return
        label, *numbers = zip(cells, self._widths, strict=True)
        line = "  ".join([str.ljust(*label), *(str.rjust(*number) for number in numbers)])
        print(line.rstrip(), flush=True)


def number(value: float | None, decimals: int) -> str:
    return NOTHING if value is None else f"{value:.{decimals}f}"
