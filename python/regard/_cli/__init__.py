"""The `regard` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

import regard
from regard import _core
from regard._cli import backends, bench, check, explain, tune

USAGE_ERROR = 2  # As argparse has it.
INTERRUPTED = 130
COMMANDS = {
    "backends": backends,
    "bench": bench,
    "check": check,
    "explain": explain,
    "tune": tune,
}


class _ShowPrefix(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(Path(_core.__file__).parent)
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    parser = argparse.ArgumentParser(prog="regard", description=regard.__doc__)
    parser.add_argument("--version", action="version", version=f"regard {regard.__version__}")
    parser.add_argument(
        "--cmake-prefix", action=_ShowPrefix, nargs=0, help="print where the C++ package is"
    )
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print JSON")
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(list(map(_hyphenated, sys.argv[1:] if argv is None else argv)))

    # Reports hold brackets, which rich would otherwise read as markup.
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = max(console.width, 120)
    try:
        return int(arguments.run(arguments, console))
    except (ValueError, RuntimeError, OSError) as error:
        parser.exit(USAGE_ERROR, f"regard: {error}\n")
    except MemoryError:
        parser.exit(USAGE_ERROR, "regard: there is not enough memory for this workload\n")
    except KeyboardInterrupt:
        return INTERRUPTED


def _hyphenated(argument: str) -> str:
    """Take `--block_size` for `--block-size`, as vLLM does."""
    flag, equals, value = argument.partition("=")
    return flag.replace("_", "-") + equals + value if flag.startswith("--") else argument
