"""Checked access to one object of a config: its top level, or a nested one such as text_config."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

MAX_LAYERS = 4096
MAX_SIZE = 2**31 - 1

# Other families' names for the keys that Llama's config has.
_SPELLINGS = {
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers", "depth"),
    "hidden_size": ("n_embed", "n_embd", "d_model", "dim", "embed_dim"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads", "attention_heads"),
    "num_key_value_heads": ("num_kv_heads", "n_kv_heads", "n_head_kv", "multi_query_group_num"),
    "head_dim": ("d_kv", "kv_channels", "attention_head_dim"),
    "layer_types": ("layers_block_type",),
}


def spellings(*names: str) -> list[str]:
    """Return every key under which a config may hold one of `names`."""
    return [key for name in names for key in (name, *_SPELLINGS.get(name, ()))]


def shown(value: Any) -> str:
    """Spell a value from the file for a message: as JSON, so escaped, and cut if it is long."""
    text = json.dumps(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


@dataclass
class Section:
    """A JSON object and its family's defaults. Errors name the file, the key and its value.

    Attributes:
        notes: Shared by all of a file's sections.
        path: The keys that lead here from the top.
        used: The keys that a rule has asked for.
        defaulted: The sizes that came from `defaults`.
    """

    file: str
    values: Mapping[str, Any]
    notes: list[str]
    path: tuple[str, ...] = ()
    defaults: Mapping[str, Any] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)
    defaulted: dict[str, int] = field(default_factory=dict)

    def place(self, *names: str) -> str:
        """Return the dotted path of this section, or of a key in it."""
        return ".".join(shown(key).strip('"') for key in (*self.path, *map(self._key, names)))

    def error(self, name: str, cause: str) -> ValueError:
        """Make the error for a key's value."""
        key = self._key(name)
        value = shown(self.values[key]) if key in self.values else "missing"
        return ValueError(f"{self.file}: {self.place(name)} is {value}; {cause}")

    def note(self, text: str) -> None:
        """Tell the user, once."""
        if text not in self.notes:
            self.notes.append(text)

    def has(self, name: str) -> bool:
        """Whether the file gives `name` a value."""
        return self.values.get(self._key(name)) is not None

    def get(self, name: str) -> Any:
        """Return the file's value, even a null, or else the family's default."""
        key = self._key(name)
        for other in spellings(name):
            self.used.add(other)
            if other != key and self.values.get(other) not in (None, self.values.get(key)):
                value = shown(self.values[other])
                raise self.error(name, f"{other}, which means the same, is {value}")
        if key in self.values:
            return self.values[key]
        default = self.defaults.get(name)
        if type(default) is int:
            self.defaulted[name] = default
        return default

    def optional_size(self, name: str, least: int = 1, most: int = MAX_SIZE) -> int | None:
        """Return a whole number, or None for a null."""
        value = self.get(name)
        if value is None:
            return None
        if type(value) not in (int, float) or not least <= value <= most or value % 1:
            raise self.error(name, f"it must be a whole number from {least} to {most}")
        return int(value)

    def size(self, name: str, least: int = 1, most: int = MAX_SIZE) -> int:
        """Return a whole number that a model cannot do without. A null means the default."""
        value = self.optional_size(name, least, most)
        if value is not None:
            return value
        if self.defaults.get(name) is None:
            raise self.error(name, "it is needed, and no default is known for this model_type")
        return self.defaulted.setdefault(name, self.defaults[name])

    def layer_count(self, name: str = "num_hidden_layers") -> int:
        """Return a number of layers."""
        return self.size(name, most=MAX_LAYERS)

    def flag(self, name: str) -> bool:
        """Return true or false; a null is false."""
        value = self.get(name)
        if value not in (None, False, True):
            raise self.error(name, "it must be true or false")
        return bool(value)

    def text(self, name: str) -> str:
        """Return a string; a null is empty."""
        value = self.get(name)
        if not isinstance(value, str | None):
            raise self.error(name, "it must be a string")
        return value or ""

    def names(self, name: str) -> list[str]:
        """Return a list of strings; a null is empty."""
        return self._list(name, str, "strings")

    def integers(self, name: str) -> list[int]:
        """Return a list of whole numbers; a null is empty."""
        return self._list(name, int, "whole numbers")

    def child(self, name: str) -> Section:
        """Return a nested object; one that is null or missing is empty."""
        value = self.values.get(name)
        if not isinstance(value, dict | None):
            raise self.error(name, "it must be a JSON object")
        return Section(self.file, value or {}, self.notes, (*self.path, name))

    def _key(self, name: str) -> str:
        """The key under which this section holds `name`, preferring one that is not null."""
        keys = [key for key in spellings(name) if key in self.values]
        return min(keys, key=lambda key: self.values[key] is None, default=name)

    def _list(self, name: str, kind: type, described: str) -> list[Any]:
        value = self.get(name)
        if value is None:
            return []
        if not isinstance(value, list) or any(type(entry) is not kind for entry in value):
            raise self.error(name, f"it must be a list of {described}")
        if len(value) > MAX_LAYERS:
            raise self.error(name, f"it has {len(value)} entries, and the limit is {MAX_LAYERS}")
        return value
