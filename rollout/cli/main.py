"""Generates, scores, serves, checks and benchmarks with rollout-engine."""

import argparse
import os
import sys
from collections.abc import Sequence

from rollout.benchmarks import suite
from rollout.cli import check, generate, score, serve
from rollout.errors import RolloutError
from rollout.version import __version__

_COMMANDS = {"generate": generate, "score": score, "serve": serve, "check": check, "bench": suite}


def main(words: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("rollout", description=__doc__)
    parser.add_argument("--version", action="version", version=f"rollout-engine {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        # An abbreviation that works today would stop working when a flag is added.
        about = module.__doc__
        module.add_arguments(
            commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        )
    arguments = parser.parse_args(words)
    try:
        return int(_COMMANDS[arguments.command].run(arguments))
    except BrokenPipeError:  # As under `| head`. Python would complain again when it flushes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (RolloutError, OSError) as error:
        print(f"rollout {arguments.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"rollout {arguments.command}: interrupted", file=sys.stderr)
        return 130
