"""What the subcommands share in reading their arguments."""

import argparse
import dataclasses
import io
import math
import os
import sys
from typing import Any, NoReturn

from hushgrad._core.errors import SettingError
from hushgrad._core.extras import require

# Counts pass through floating point, which holds whole numbers exactly a little beyond this.
LARGEST_COUNT = 10**15


class Parser(argparse.ArgumentParser):
    """Raises where argparse would print its usage and exit."""

    def error(self, message: str) -> NoReturn:
        _, _, extra = message.partition("unrecognized arguments: ")
        if extra and os.path.isfile(extra.split(" ")[0]):  # the shell has expanded a pattern
            raise SettingError(
                f"An option takes one file, and {extra:.200} came after it. Put a pattern in quotes: 'train-*.csv'."
            )
        raise SettingError(f"{message}. See `{self.prog} --help`.")


def add_command(commands: Any, name: str, summary: str, description: str) -> argparse.ArgumentParser:
    command: argparse.ArgumentParser = commands.add_parser(
        name, help=summary, description=description, allow_abbrev=False
    )
    return command


def count(text: str) -> int:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    # "60.000" is sixty thousand in much of the world, and sixty to float().
    if (
        not number.is_integer()
        or not 1 <= number <= LARGEST_COUNT
        or ("." in text and "e" not in text.lower())
    ):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a whole number from 1 to 1e15, such as 60000 or 6e4"
        )
    return int(number)


def positive(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a finite number above 0, such as 8, 0.5 or 1e-5")
    return number


def options_of(kind: Any, args: argparse.Namespace) -> Any:
    return kind(**{field.name: getattr(args, field.name) for field in dataclasses.fields(kind)})


def prepare_console(command: str) -> None:
    transformers, _ = (
        require(name, extra="finetune", purpose=f"hushgrad {command}") for name in ("transformers", "peft")
    )
    # Its notes on a new head would bury the plan.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # A console or a file in a legacy code page may lack a label's letters.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
