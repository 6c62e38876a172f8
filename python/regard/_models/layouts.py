"""Which layers slide or recur, in a config that has no `layer_types`.

Each family has its own rule. A layout takes the section and returns a type for every layer.
"""

from collections.abc import Callable

from regard._models.section import MAX_LAYERS, Section, shown

Layout = Callable[[Section], list[str]]

FULL = "full_attention"
SLIDING = "sliding_attention"
CHUNKED = "chunked_attention"
CROSS = "cross_attention"
RECURRENT = "linear_attention"
FEED_FORWARD = "mlp"
FULL_AND_RECURRENT = "hybrid"

# Other names that a config's `layer_types` may use.
SYNONYMS = {
    "attention": FULL,
    "deepseek_sparse_attention": FULL,
    "indexed_attention": FULL,
    "mamba": RECURRENT,
    "conv": RECURRENT,
    "moe": FEED_FORWARD,
}
KNOWN = (FULL, SLIDING, CHUNKED, CROSS, RECURRENT, FEED_FORWARD, FULL_AND_RECURRENT)


def layer_types(section: Section, layout: Layout) -> list[str]:
    """Return each layer's type: the config's own list, or else the family's layout."""
    listed = [SYNONYMS.get(name, name) for name in section.names("layer_types")]
    if not listed:
        return layout(section)
    for index, name in enumerate(listed):
        if name not in KNOWN:
            cause = f"entry {index}, {shown(name)}, is not one of {', '.join([*KNOWN, *SYNONYMS])}"
            raise section.error("layer_types", cause)
    count = section.layer_count() if section.has("num_hidden_layers") else len(listed)
    if count != len(listed):
        raise section.error("layer_types", f"it has {len(listed)} entries for {count} layers")
    return listed


def _where(section: Section, test: Callable[[int], bool], then: str, otherwise: str) -> list[str]:
    return [then if test(index) else otherwise for index in range(section.layer_count())]


def every(layer_type: str) -> Layout:
    """All layers are of one type."""
    return lambda section: [layer_type] * section.layer_count()


def full_every(period: int | str, others: str = SLIDING) -> Layout:
    """The last layer of each period is full. A string is the key that holds the period."""

    def layout(section: Section) -> list[str]:
        step = section.size(period) if isinstance(period, str) else period
        return _where(section, lambda index: (index + 1) % step == 0, FULL, others)

    return layout


def listed_in(key: str, listed: str, others: str) -> Layout:
    """A key lists the layers of one type."""

    def layout(section: Section) -> list[str]:
        indices = set(section.integers(key))
        return _where(section, indices.__contains__, listed, others)

    return layout


def qwen(section: Section) -> list[str]:
    """The layers from `max_window_layers` on slide."""
    first = section.size("max_window_layers", least=0)
    return _where(section, lambda index: index >= first, SLIDING, FULL)


def qwen2_moe(section: Section) -> list[str]:
    """Every other layer before `max_window_layers` slides."""
    end = section.size("max_window_layers", least=0)
    return _where(section, lambda index: index % 2 == 0 and index < end, SLIDING, FULL)


def modernbert(section: Section) -> list[str]:
    """The first layer of each period is full."""
    period = section.size("global_attn_every_n_layers")
    return _where(section, lambda index: index % period == 0, FULL, SLIDING)


def gemma4(section: Section) -> list[str]:
    """Every sixth layer is full, and so is the last."""
    return [*full_every(6)(section)[:-1], FULL]


def by_rotary(with_rotary: str, without: str) -> Layout:
    """A layer's type follows from whether it has a rotary embedding, as in Llama 4."""

    def layout(section: Section) -> list[str]:
        marks = section.integers("no_rope_layers")  # Despite the name, 1 means that it has one.
        if not marks:
            period = section.size("no_rope_layer_interval")
            return _where(section, lambda index: (index + 1) % period != 0, with_rotary, without)
        if len(marks) < section.layer_count():
            raise section.error("no_rope_layers", "it must have an entry for every layer")
        return _where(section, lambda index: bool(marks[index]), with_rotary, without)

    return layout


def jamba(section: Section) -> list[str]:
    """One layer in each period attends."""
    period, offset = section.size("attn_layer_period"), section.size("attn_layer_offset", least=0)
    return _where(section, lambda index: index % period == offset, FULL, RECURRENT)


def lfm2(section: Section) -> list[str]:
    """The listed layers attend; without a list, all do."""
    listed = listed_in("full_attn_idxs", FULL, RECURRENT)
    return (listed if section.has("full_attn_idxs") else every(FULL))(section)


def nemotron_h(section: Section) -> list[str]:
    """A string has a letter for each layer."""
    letters = {"M": RECURRENT, "*": FULL, "-": FEED_FORWARD, "E": FEED_FORWARD}
    pattern = section.text("hybrid_override_pattern")
    if not 0 < len(pattern) <= MAX_LAYERS or set(pattern) - set(letters):
        raise section.error("hybrid_override_pattern", "each layer must be one of M, *, - and E")
    return [letters[letter] for letter in pattern]
