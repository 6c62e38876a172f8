"""Finds a model's config.json and parses it."""

import json
import os
from pathlib import Path
from typing import Any

from regard._models.section import Section, shown

CONFIG_NAME = "config.json"
MAX_BYTES = 8 * 2**20  # Room for a config with tens of thousands of class labels.
MAX_DEPTH = 32


def read_config(model: str) -> Section:
    """Return the top of the config of `model`: a file, a folder or a name on the hub."""
    path = _locate(model)
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path} is over {MAX_BYTES >> 20} MiB; give the model's {CONFIG_NAME}")
    notes: list[str] = []
    return Section(str(path), _parse(data, path, notes), notes)


def _locate(model: str) -> Path:
    if not model:
        raise ValueError(f"the model is ''; give a {CONFIG_NAME}, its folder or a name on the hub")
    path = os.path.expanduser(model)
    if os.path.isdir(path):
        return Path(path, CONFIG_NAME)
    only_a_path = model[0] in "./~" or model.count("/") > 1 or model.endswith(("/", ".json"))
    return Path(path) if only_a_path or os.path.lexists(path) else _download(model)


def _download(name: str) -> Path:
    absent = f"{name} is not a file or folder here"
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise ValueError(
            f"{absent}, and looking for it on the hub needs huggingface_hub: "
            "pip install 'regard[hub]'"
        ) from None
    try:
        return Path(hf_hub_download(name, CONFIG_NAME))
    except Exception as error:  # Its HTTP library's errors, which differ by release, come through.
        cause = " ".join(str(error).split())
        raise ValueError(f"{absent}, and the hub gave no {CONFIG_NAME} for it: {cause}") from None


def _parse(data: bytes, path: Path, notes: list[str]) -> dict[str, Any]:
    repeated: set[str] = set()

    def merge(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        merged = dict(pairs)
        if len(merged) < len(pairs):
            repeated.update(key for key, value in pairs if value != merged[key])
        return merged

    try:
        values = json.loads(data, object_pairs_hook=merge)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        rest = error.doc[error.pos : error.pos + 80].splitlines()
        found = shown(rest[0]) if rest else "the end of the file"
        raise ValueError(f"{path}, {place}: not JSON at {found}: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: not JSON: {error}") from None
    if _depth(values) > MAX_DEPTH:
        raise ValueError(f"{path} is nested more than {MAX_DEPTH} levels deep")
    if not isinstance(values, dict):
        raise ValueError(f"{path} holds {shown(values)}; a config is a JSON object")
    if repeated:
        notes.append(f"of a repeated key the last value is taken: {shown(sorted(repeated))}")
    return values


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while containers := [one for one in level if type(one) in (dict, list)]:
        level = [v for one in containers for v in (one.values() if type(one) is dict else one)]
        depth += 1
    return depth
