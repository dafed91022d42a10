"""`hushgrad finetune`."""

import argparse
import signal
from pathlib import Path
from typing import Any

from hushgrad._cli.arguments import add_command, count, options_of, positive, prepare_console
from hushgrad._cli.files import ROLES, TASKS, option_for, read_examples
from hushgrad._cli.job_options import add_job_options

_LABELLED = ("classification", "multilabel", "entities", "images")


def add_commands(commands: Any) -> None:
    about = "Fine-tune a model on texts or images with differential privacy. The same command resumes."
    command = add_command(commands, "finetune", "fine-tune a model privately on a file", about)
    command.set_defaults(run=_finetune)
    command.add_argument(
        "--model", required=True, metavar="NAME_OR_FOLDER", help="on the Hugging Face Hub, or on disk"
    )
    add_job_options(command)

    add = command.add_argument_group("task").add_argument
    add("--task", choices=TASKS, help="by default read off the columns")
    add("--eval-data", type=Path, metavar="FILE", help="held out; its score is printed, and is not private")
    add(
        "--labels",
        nargs="+",
        metavar="NAME",
        help="public names, or a file of them; by default selected privately",
    )
    add(
        "--range",
        nargs=2,
        type=float,
        metavar=("LOW", "HIGH"),
        help="for regression: public ends of the values",
    )
    add("--max-length", type=count, metavar="TOKENS", help="by default 512, or the model's limit")
    add("--learn-prompts", action="store_true", help="learn prompts and users' turns too, not only answers")
    add_column_options(command)

    group = command.add_argument_group("training", "The defaults follow from N and epsilon.")
    add, weights = group.add_argument, group.add_mutually_exclusive_group().add_argument
    weights("--head-only", action="store_true", help="fit a head to the frozen model's features, and no more")
    weights("--lora-rank", type=count, metavar="R", help="of the adapters; by default 8")
    weights("--whole-model", action="store_true", help="train the model's own weights, and no adapters")
    add("--bits", type=int, choices=(4, 8), help="quantise the frozen model as it is loaded (QLoRA)")
    add("--epochs", type=positive, metavar="X")
    add("--batch-size", type=count, metavar="B", help="expected, over all processes")
    add("--learning-rate", type=positive, metavar="X", help="at its peak")
    add("--max-norm", type=positive, metavar="C", help="a fixed clipping norm; by default it adapts")
    add("--recompute", action="store_true", help="hold one layer's activations at a time; slower")
    add("--precision", choices=("bf16", "fp32"), help="by default bf16 where the hardware has it")


def add_column_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("columns").add_argument
    for role, names in ROLES.items():
        if role != "person":
            add(option_for(role), metavar="NAME", help=f"by default {', '.join(names)}")


def named_columns(args: argparse.Namespace) -> dict[str, str]:
    return {role: name for role in ROLES if (name := getattr(args, f"{role}_column", None))}


def _finetune(args: argparse.Namespace) -> None:
    columns = named_columns(args)
    if args.task or args.range:
        tasks: tuple[str, ...] = (args.task or "regression",)
    else:
        tasks = tuple(task for task in TASKS if task in _LABELLED or not args.labels)
    train = read_examples(args.data, tasks, columns, args.encoding)
    held_out = args.eval_data and read_examples(
        args.eval_data, (train.task,), columns | {"person": None}, args.encoding
    )
    prepare_console("finetune")
    from hushgrad._cli.finetune import Options, finetune

    if not finetune(options_of(Options, args), train, held_out):
        raise SystemExit(128 + signal.SIGTERM)
