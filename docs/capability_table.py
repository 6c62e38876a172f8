"""Rewrites the table in backends.md from the installed backends' declarations."""

import re
from pathlib import Path

import regard

PAGE = Path(__file__).with_name("backends.md")
TABLE = re.compile(r"(?<=<!-- capability_table\.py writes this table\. -->\n\n).*?\n(?=\n)", re.S)


def latent_sizes(declared):
    both = str(declared.latent_head_sizes), str(declared.latent_value_sizes)
    return "" if both == ("none", "none") else "; ".join(both)


def table():
    declared = {f"`{name}`": one for name, one in regard.backends().items()}
    for name, one in regard.backends("cuda:sm90").items():
        if declared[f"`{name}`"] != one:
            declared[f"`{name}`, GPU"] = one
    rows = [["", *declared], ["---"] * (len(declared) + 1)]

    def add(label, cell):
        rows.append([label, *(str(cell(one)) for one in declared.values())])

    add("Device", lambda one: one.device)
    add("Compute capability", lambda one: one.compute_capabilities if one.device == "cuda" else "")
    add("Head sizes", lambda one: one.head_sizes)
    add("Latent head and value sizes, if others", latent_sizes)
    add("Block sizes", lambda one: one.block_sizes)
    sets = {"attn_types": "{}", "dtypes": "{}", "kv_cache_dtypes": "{} cache", "features": "`{}`"}
    for field, label in sets.items():
        for member in sorted(getattr(declared["`reference`"], field)):
            add(label.format(member), lambda one, f=field, m=member: "✓" * (m in getattr(one, f)))
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def current_page():
    text, count = TABLE.subn(table(), PAGE.read_text(encoding="utf-8"))
    assert count == 1, f"{PAGE} has lost the line that marks its table"
    return text


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
