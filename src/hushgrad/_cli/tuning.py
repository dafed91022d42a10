"""`hushgrad finetune`."""

import argparse
import signal
from pathlib import Path
from typing import Any

from hushgrad._cli.arguments import add_command, count, options_of, positive, prepare_console
from hushgrad._cli.files import ROLES, TASKS, read_examples
from hushgrad._core.errors import SettingError


def add_commands(commands: Any) -> None:
    about = "Fine-tune a classifier or a language model with differential privacy. The same command resumes."
    command = add_command(commands, "finetune", "fine-tune a model privately on a file", about)
    command.set_defaults(run=_finetune)
    add = command.add_argument
    add("--model", required=True, metavar="NAME_OR_FOLDER", help="on the Hugging Face Hub, or on disk")
    add(
        "--data", required=True, type=Path, metavar="FILE", help="CSV, TSV, JSON Lines, JSON, Parquet or text"
    )
    add("--epsilon", required=True, type=positive, metavar="E", help="the most that the run may spend")
    add("--output", required=True, type=Path, metavar="FOLDER", help="for the model, report and checkpoint")
    add("--dry-run", action="store_true", help="print the plan, and stop")

    add = command.add_argument_group("data").add_argument
    add("--eval-data", type=Path, metavar="FILE", help="held out; its score is printed, and is not private")
    add("--task", choices=TASKS, help="by default read off the columns")
    for role in ROLES:
        usual = (
            f"by default {', '.join(ROLES[role])}" if ROLES[role] else "makes the person the unit of privacy"
        )
        add(f"--{role}-column", metavar="NAME", help=usual)
    add("--max-rows", type=count, metavar="K", help="the most rows of one person in a step; by default 4")
    add(
        "--labels",
        nargs="+",
        metavar="NAME",
        help="public names, or a file of them; by default selected privately",
    )
    add("--max-length", type=count, metavar="TOKENS", help="by default 512, or the model's limit")
    add("--learn-prompts", action="store_true", help="learn prompts and users' turns too, not only answers")
    add("--encoding", help="of the files; by default UTF-8")

    add = command.add_argument_group("privacy").add_argument
    add("--delta", type=positive, metavar="D", help="by default 1e-5, or 1 / (10 N) if that is less")
    add("--mechanism", choices=("independent", "correlated"), default="independent", help="the kind of noise")
    add("--earlier", nargs="+", type=Path, default=[], metavar="FOLDER", help="runs that count towards E too")
    add(
        "--other-data",
        action="store_true",
        help="the model's private training had no one in common with this",
    )
    add("--curator", metavar="TEXT", help="who answers for the data, for the report")
    add("--purpose", metavar="TEXT", help="what the model is for, for the report")
    add("--seed", type=int, help="makes the run repeatable; whoever knows it can remove the noise")

    group = command.add_argument_group("training", "The defaults follow from N and epsilon.")
    add, weights = group.add_argument, group.add_mutually_exclusive_group().add_argument
    weights("--lora-rank", type=count, default=8, metavar="R", help="of the adapters; by default 8")
    weights("--whole-model", action="store_true", help="train the model's own weights, and no adapters")
    add("--epochs", type=positive, metavar="X")
    add("--batch-size", type=count, metavar="B", help="expected, over all processes")
    add("--learning-rate", type=positive, metavar="X", help="at its peak")
    add("--max-norm", type=positive, metavar="C", help="a fixed clipping norm; by default it adapts")

    add = command.add_argument_group("machine", "These may change when a run resumes.").add_argument
    add("--micro-batch-size", type=count, metavar="M", help="by default what fits in memory")
    add("--recompute", action="store_true", help="hold one layer's activations at a time; slower")
    add("--precision", choices=("bf16", "fp32"), help="by default bf16 where the hardware has it")
    add("--layout", choices=("ddp", "fsdp"), help="under torchrun; by default ddp")
    add("--save-every", type=count, metavar="STEPS", help="by default a twentieth of the run")


def _finetune(args: argparse.Namespace) -> None:
    if args.max_rows and not args.person_column:
        raise SettingError("--max-rows limits one person's rows. Add --person-column, or leave it out.")
    columns = {role: getattr(args, f"{role}_column") for role in ROLES}
    tasks = (args.task,) if args.task else ("classification",) if args.labels else tuple(TASKS)
    train = read_examples(args.data, tasks, columns, args.encoding)
    held_out = args.eval_data and read_examples(
        args.eval_data, (train.task,), columns | {"person": None}, args.encoding
    )
    prepare_console("finetune")
    from hushgrad._cli.finetune import Options, finetune

    if not finetune(options_of(Options, args), train, held_out):
        raise SystemExit(128 + signal.SIGTERM)
