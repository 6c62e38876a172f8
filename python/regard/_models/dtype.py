"""The dtype that a model will be loaded in, if its user asks for none."""

from pathlib import Path

from regard._core import Config
from regard._models import parts
from regard._models.section import Section

_STORED = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_ADVICE = "if you serve it in 16 bits, give --dtype"


def _of_weights(folder: Path) -> str | None:
    """Only a header is read."""
    file = min(folder.glob("*.safetensors"), default=None)
    if file is None:
        return None
    try:
        from safetensors import SafetensorError, safe_open
    except ImportError:
        return None
    try:
        with safe_open(file, "numpy") as weights:
            stored = [weights.get_slice(name).get_dtype() for name in weights.keys()]  # noqa: SIM118
    except (OSError, SafetensorError):  # As when Git LFS has left a pointer.
        return None
    return next((_STORED[name] for name in stored if name in _STORED), None)


def loaded_dtype(top: Section) -> str:
    """transformers takes the config's, or else the weights'. diffusers takes float32."""
    if top.has("_diffusers_version") and not top.has("model_type"):
        top.note(f"diffusers loads a model in float32 by default; {_ADVICE}")
        return "float32"
    for section in parts.main_sections(top):
        key = "dtype" if section.has("dtype") else "torch_dtype"
        name = section.text(key).removeprefix("torch.")
        if name in ("", "auto"):
            continue
        try:
            dtype = Config(head_size=1, dtype=name).dtype
        except (ValueError, TypeError):
            raise section.error(key, "attention cannot run in that: give --dtype") from None
        if dtype == "float32":
            top.note(f"the weights are float32; {_ADVICE}")
        return dtype
    if stored := _of_weights(Path(top.file).parent):
        top.note(f"the config gives no dtype, and the weights beside it are {stored}")
        return stored
    top.note(f"the config gives no dtype, so its weights are taken to be float32; {_ADVICE}")
    return "float32"
