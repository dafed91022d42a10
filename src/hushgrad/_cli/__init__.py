"""The `hushgrad` command. Only `finetune` and `generate` import torch, once their files have been read."""

import argparse
import sys
from collections.abc import Sequence

from hushgrad._cli import generating, planning, reporting, tuning
from hushgrad._cli.arguments import Parser
from hushgrad._core.errors import HushgradError
from hushgrad._core.version import __version__


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand, and return the exit status: 0, or 2 after a one-line error."""
    try:
        args = _parser().parse_args(argv)
        args.run(args)
    except HushgradError as error:
        print(f"hushgrad: error: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="hushgrad",
        description="Fine-tune a model privately, or plan or report a run's privacy.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"hushgrad {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for module in (tuning, generating, planning, reporting):
        module.add_commands(commands)
    return parser
