"""The `hushgrad` command. Only the subcommands that need a model import torch."""

import argparse
import contextlib
import os
import sys
from collections.abc import Sequence

from hushgrad._cli import evaluating, generating, planning, reporting, synthesizing, tuning
from hushgrad._cli.arguments import Parser
from hushgrad._core.errors import HushgradError
from hushgrad._core.version import __version__


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand, and return the exit status: 0, or 2 after a one-line error."""
    try:
        try:
            args = _parser().parse_args(argv)
            args.run(args)
        finally:
            print(end="", flush=True)  # now, while a failure can still be explained
    except HushgradError as error:
        return _failed(str(error))
    except BrokenPipeError:
        return _failed(
            "The pipe that this command prints to was closed. If it had not finished, run it again without one."
        )
    except OSError as error:
        return _failed(f"{error}. Check the disk and the path, then give the same command again.")
    except MemoryError:
        return _failed("The machine is out of memory. Give a smaller file or model.")
    except KeyboardInterrupt:
        return 130
    return 0


def _failed(message: str) -> int:
    with contextlib.suppress(OSError):
        print(f"hushgrad: error: {' '.join(message.splitlines())}", file=sys.stderr)
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # Python would try again as it exits, and print the error
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    return 2


def _parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="hushgrad",
        description="Fine-tune a model privately, or plan or report a run's privacy.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"hushgrad {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for module in (tuning, synthesizing, evaluating, generating, planning, reporting):
        module.add_commands(commands)
    return parser
