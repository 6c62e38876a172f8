"""What programs are written against may grow, but nothing of it may go or move.

public_api.txt has a line for each promise. Run this file to add the lines of something new.
"""

import argparse
import dataclasses
import importlib
import inspect
from pathlib import Path

from regard import _cli

PROMISES = Path(__file__).with_name("public_api.txt")
MODULES = ["", ".cudnn", ".distributed", ".flash_attn", ".torch", ".transformers"]


def parameters(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        where = f" at {place}" if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD else ""
        yield f"{name}({parameter.replace(annotation=parameter.empty)}){where}"


def members(name, value):
    yield name
    if inspect.isfunction(value):
        yield from parameters(name, value)
    elif inspect.isclass(value):
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        own = {*vars(value), *getattr(value, "__annotations__", ()), *(f.name for f in fields)}
        for member in own:
            if not member.startswith("_"):
                yield from members(f"{name}.{member}", getattr(value, member, None))


def current():
    for suffix in MODULES:
        module = importlib.import_module(f"regard{suffix}")
        for name in module.__all__:
            yield from members(f"regard{suffix}.{name}", getattr(module, name))
    for command, module in _cli.COMMANDS.items():
        parser = argparse.ArgumentParser(add_help=False)
        module.add_arguments(parser)
        for action in parser._actions:
            yield from (
                f"$ regard {command} {f}" for f in action.option_strings or [action.metavar]
            )


def test_every_promise_is_kept_and_recorded():
    promised, offered = set(PROMISES.read_text().splitlines()), set(current())
    assert sorted(promised - offered) == [], "programs that use these would break"
    assert sorted(offered - promised) == [], f"run python {__file__}"


if __name__ == "__main__":
    promised = PROMISES.read_text().splitlines() if PROMISES.exists() else []
    PROMISES.write_text("".join(f"{line}\n" for line in sorted({*promised, *current()})))
