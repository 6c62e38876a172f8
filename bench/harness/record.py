"""A run as a JSON file: its `setting`, and `rows` beside the peers or `duels` of two builds."""

import dataclasses
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from harness.results import Duel, Outcome, Standing

Result = TypeVar("Result", Standing, Duel)


def kept(results: Iterable[Result], setting: str, path: Path | None) -> Iterator[Result]:
    """Passes the results on. The file is written after each, so a run that is cut short has one."""
    entries = []
    for result in results:
        if path is not None:
            entries.append(dataclasses.asdict(result) | _derived(result))
            key = "rows" if isinstance(result, Standing) else "duels"
            path.write_text(json.dumps({"setting": setting, key: entries}, indent=1) + "\n")
        yield result


def _derived(result: Standing | Duel) -> dict[str, Any]:
    if isinstance(result, Duel):
        return {"ratio": result.ratio, "noise": result.noise, "slower": result.is_slower}
    ratios = {backend: result.ratio(backend) for backend in result.backends}
    return {"best_peer": result.best_peer, "ratios": ratios}


def read(path: Path) -> tuple[str, list[Standing] | list[Duel]]:
    """The setting and the results."""
    try:
        run = json.loads(path.read_text(encoding="utf-8"))
        if "duels" in run:
            return run["setting"], [_duel(entry) for entry in run["duels"]]
        return run["setting"], [_standing(entry) for entry in run["rows"]]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a file that --json wrote: {error!r}") from None


def _standing(entry: dict[str, Any]) -> Standing:
    peers, backends = (
        {name: Outcome(**fields) for name, fields in entry[key].items()}
        for key in ("peers", "backends")
    )
    return Standing(entry["name"], entry["group"], entry["paged"], entry["floor"], peers, backends)


def _duel(entry: dict[str, Any]) -> Duel:
    outcomes = Outcome(**entry["this"]), Outcome(**entry["other"])
    return Duel(entry["name"], entry["group"], entry["backend"], *outcomes, entry["ratios"])
