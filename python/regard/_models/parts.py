"""Walks a config's sections, and reads each by its family's rule."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from regard._models import guess
from regard._models.composites import COMPOSITES, Part
from regard._models.decoders import require_causal
from regard._models.families import FAMILIES, OPTIONAL_KEYS
from regard._models.layers import Layer, with_fields
from regard._models.section import MAX_LAYERS, Section, shown, spellings

MAX_PARTS = 32
_COUNTS_LAYERS = re.compile("(^|_)(layers?|depth)$")
# A model without one of these parts is not worth reporting on, so its errors are the file's.
_MAIN_PART = re.compile("(text|llm|language|thinker)_config|(en|de)coder")
_TOWER = re.compile("(vision|visual|audio|speech)\\w*_config")
# What follows a family's name in those of transformers' classes, in lower case.
_CLASS_ENDING = "(text|vision|encoder|mt|with|lmhead|doubleheads)*(model|for|backbone)\\w*"


def check_limits(top: Section) -> None:
    """Refuse a config that would take long to read, or to build."""
    sections = list(islice(_all_parts(top), MAX_PARTS + 1))
    for part in sections[MAX_PARTS:]:
        raise ValueError(f"{top.file}: {part.place()} follows {MAX_PARTS} other nested configs")
    for section in (top, *sections):
        for key, value in section.values.items():
            if _COUNTS_LAYERS.search(key) and type(value) is int and value > MAX_LAYERS:
                section.layer_count(key)  # It raises.


def is_known(model_type: str) -> bool:
    """Whether there is a rule for it."""
    return model_type in FAMILIES or model_type in COMPOSITES


def for_architecture(top: Section, layers: list[Layer], fits: Callable[[str], Any]) -> list[Layer]:
    """The layers of a model's type are only a guess for a class that the type does not have."""
    model_type = top.text("model_type")
    if any(key.startswith("AutoModel") for key in top.child("auto_map").values):
        top.note(f"auto_map names code of the model's own; transformers' {model_type} is assumed")
    for name in top.names("architectures"):
        if not fits(name):
            top.note(f"the architecture {shown(name)} is not known; it is read as {model_type}")
            return _guessed(layers)
    return layers


def read_model(top: Section) -> list[Layer]:
    """Return the layers of all of a model's parts."""
    model_type = top.text("model_type")
    # transformers loads a Mistral that lists its layers' types as a Ministral.
    listed = model_type == "mistral" and top.has("layer_types")
    layers = _read(top, "ministral" if listed else model_type)
    if not is_known(model_type):
        return layers
    stem = _letters(re.sub("_(text|vision)(_model)?$", "", model_type))
    return for_architecture(top, layers, lambda x: re.fullmatch(stem + _CLASS_ENDING, _letters(x)))


def main_sections(section: Section) -> Iterator[Section]:
    """Yield a section, then those that lead to its language model."""
    yield section
    for part in _parts(section):
        if _MAIN_PART.fullmatch(part.path[-1]):
            yield from main_sections(part)


def _letters(name: str) -> str:
    return re.sub("[-_]", "", name.lower())


def _parts(section: Section) -> Iterator[Section]:
    for key, value in section.values.items():
        if not value or not isinstance(value, dict):
            continue
        if _MAIN_PART.fullmatch(key) or _TOWER.fullmatch(key) or guess.has_heads(value):
            yield section.child(key)


def _all_parts(section: Section) -> Iterator[Section]:
    for part in _parts(section):
        yield part
        yield from _all_parts(part)


def _guessed(layers: list[Layer]) -> list[Layer]:
    return [replace(layer, guessed=True) for layer in layers]


def _read(section: Section, model_type: str) -> list[Layer]:
    known = COMPOSITES.get(model_type, {})
    layers = [layer for key in known for layer in _known_part(section, key, known[key])]
    others = [part for part in _parts(section) if part.path[-1] not in known]
    for part in others:  # Nothing tells how these are joined to the rest.
        layers += _other_part(part)
    if model_type in FAMILIES:
        return layers + _known_stack(section, model_type)
    if known:
        return layers

    # An unknown type's top level often repeats the sizes of its language model.
    has_main_part = any(_MAIN_PART.fullmatch(part.path[-1]) for part in others)
    if not has_main_part and (guess.has_heads(section.values) or not layers):
        return layers + _guessed(guess.read_stack(section, model_type))
    section.note(f"{guess.unknown(section, model_type)}; only its nested configs are read")
    return layers


def _known_stack(section: Section, model_type: str) -> list[Layer]:
    family = FAMILIES[model_type]
    foreign = spellings(*(key for key in OPTIONAL_KEYS if key not in family.defaults))
    values = {key: value for key, value in section.values.items() if key not in foreign}
    own = Section(section.file, values, section.notes, section.path, family.defaults)
    layers = family.rule(own)

    sizes = {"head_dim": "head_size", "num_key_value_heads": "num_kv_heads"}
    for key in filter(section.values.get, foreign):
        value = section.values[key]
        if key not in sizes or any(getattr(one.config, sizes[key]) != value for one in layers):
            section.note(
                f"{section.place(key)} is {shown(value)}, but is not read for {model_type}"
            )
    if own.defaulted:
        taken = ", ".join(f"{own.place(key)}={size}" for key, size in own.defaulted.items())
        section.note(f"taken from the defaults of {model_type}: {taken}")
    return layers


def _known_part(parent: Section, key: str, part: Part) -> list[Layer]:
    section = parent.child(key)
    if not parent.has(key):
        if part.absent is None:
            return []
        if part.flat:
            layers = _known_stack(parent, part.model_type)
            return [replace(layer, part=key.removesuffix("_config")) for layer in layers]
        if not part.model_type:
            raise parent.error(key, "it must be a model's config")
        section = replace(section, values=part.absent)
        parent.note(f"there is no {section.place()}, so transformers' default one is taken")
    section = replace(section, values={**section.values, **dict.fromkeys(part.unread)})
    layers = _read(section, (part.swappable and section.text("model_type")) or part.model_type)
    if not part.image_tokens_see_each_other:
        return layers
    require_causal(section)
    return [replace(one, config=with_fields(one.config, use_mm_prefix=True)) for one in layers]


def _other_part(section: Section) -> list[Layer]:
    try:
        model_type = _own_type(section)
        layers = _read(section, model_type)
    except ValueError as error:
        if _MAIN_PART.fullmatch(section.path[-1]):
            raise
        cause = str(error).removeprefix(f"{section.file}: ")
        section.note(f"{section.place()} is left out: {cause}")
        return []
    if not all(layer.guessed for layer in layers):
        section.note(f"{section.place()} is read as a {model_type} that stands alone")
    return _guessed(layers)


def _own_type(section: Section) -> str:
    """A nested config may give the type of the whole model that it was taken from."""
    model_type, key = section.text("model_type"), section.path[-1]
    part = COMPOSITES.get(model_type, {}).get(key)
    return part.model_type if part and not section.has(key) else model_type
