"""`hushgrad synthesize`, and the Python function of the same name."""

import argparse
import os
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hushgrad._cli.arguments import Parser, add_command, count, options_of, positive, prepare_console
from hushgrad._cli.files import ROLES
from hushgrad._cli.job_options import add_job_options
from hushgrad._cli.synthesize import SYNTHETIC, Options, read_cells, read_labelled
from hushgrad._core.errors import SettingError


def add_commands(commands: Any) -> None:
    about = "Write a private copy of a table, or of labelled text. The same command resumes."
    command = add_command(
        commands, "synthesize", "write a private copy of a table or of labelled text", about
    )
    command.set_defaults(run=_run)
    _add_options(command)


def _add_options(command: argparse.ArgumentParser) -> None:
    add_job_options(command)
    command.add_argument("--rows", type=count, metavar="N", help="to write; by default the noised N")

    add = command.add_argument_group("a table").add_argument
    add("--columns", nargs="+", metavar="NAME", help="those to copy, in this order; by default all")
    add(
        "--schema",
        type=Path,
        metavar="FILE",
        help="JSON with columns' types, categories and ranges, if public",
    )

    add = command.add_argument_group("labelled text").add_argument
    add("--model", metavar="NAME_OR_FOLDER", help="a causal language model, to be tuned on the texts")
    add("--text-column", metavar="NAME", help=f"by default {', '.join(ROLES['text'])}")
    add("--label-column", metavar="NAME", help=f"by default {', '.join(ROLES['label'])}")
    add(
        "--labels",
        nargs="+",
        metavar="NAME",
        help="public names, or a file of them; by default selected privately",
    )
    add("--max-length", type=count, metavar="TOKENS", help="by default 512, or the model's limit")
    add("--precision", choices=("bf16", "fp32"), help="by default bf16 where the hardware has it")

    add = command.add_argument_group("training", "The defaults follow from N and epsilon.").add_argument
    add("--epochs", type=positive, metavar="X")
    add("--batch-size", type=count, metavar="B", help="expected, over all processes")
    add("--learning-rate", type=positive, metavar="X", help="at its peak")


def _run(args: argparse.Namespace) -> None:
    options = options_of(Options, args)
    if options.model:
        examples = read_labelled(options)
        prepare_console("synthesize")
        from hushgrad._cli.synthesize.texts import synthesize_texts

        is_finished = synthesize_texts(options, examples)
    else:
        cells = read_cells(options)
        from hushgrad._cli.synthesize.tables import synthesize_table

        is_finished = synthesize_table(options, cells)
    if not is_finished:
        raise SystemExit(128 + signal.SIGTERM)


def synthesize(
    data: str | os.PathLike[str], *, epsilon: float, output: str | os.PathLike[str], **options: Any
) -> Path:
    """Do what `hushgrad synthesize` does, and return the path of the synthetic file.

    Args:
        data: the file with the private table, or with labelled text.
        epsilon: the most that the run may spend.
        output: the folder for the synthetic file, the model and the privacy report. The same call resumes.
        options: the command's other options, such as `person_column="id"`, `columns=["age", "sex"]` or
            `dry_run=True`.

    Raises:
        HushgradError: on bad input or an unknown option, before any step.
    """
    if not isinstance(data, str | os.PathLike):
        raise SettingError(
            f"data must be the path of a file, and is a {type(data).__name__}. Save it as CSV."
        )
    parser = Parser(prog="hushgrad synthesize", allow_abbrev=False)
    _add_options(parser)
    words = []
    for name, value in {"data": data, "epsilon": epsilon, "output": output, **options}.items():
        option = f"--{name.replace('_', '-')}"
        if isinstance(value, Sequence) and not isinstance(value, str):
            words += [option, *map(str, value)] if value else []
        elif value is not None and value is not False:
            words.append(option if value is True else f"{option}={value}")
    _run(parser.parse_args(words))
    return Path(output, SYNTHETIC)
