"""`hushgrad evaluate` and `hushgrad predict`."""

import argparse
from pathlib import Path
from typing import Any

from hushgrad._cli.arguments import add_command, count, options_of, prepare_console
from hushgrad._cli.files import TASKS, check_output
from hushgrad._cli.synthesize import RUN_FILE
from hushgrad._cli.tuning import add_column_options, named_columns
from hushgrad._core.errors import SettingError


def add_commands(commands: Any) -> None:
    about = "Score a model on held-out examples. The scores have no noise, and are not private."
    evaluate = add_command(commands, "evaluate", "score a model on a held-out file", about)
    evaluate.set_defaults(run=_score)
    about = "Copy a file, with a model's prediction beside each row."
    predict = add_command(commands, "predict", "label a file with a model", about)
    predict.set_defaults(run=_predict)
    for command, data in ((evaluate, "that the model was not trained on"), (predict, "it needs no labels")):
        add = command.add_argument
        add(
            "--model",
            required=True,
            metavar="NAME_OR_FOLDER",
            help="the output of finetune, or another model",
        )
        add("--data", required=True, type=Path, metavar="FILE", help=data)
        add("--encoding", help="of the file; by default UTF-8")
        add("--task", choices=TASKS, help="for a model that finetune did not make")
        add("--max-length", type=count, metavar="TOKENS", help="by default as in training")
        add("--batch-size", type=count, default=16, metavar="B", help="rows at a time; by default 16")
        add_column_options(command)
    add = evaluate.add_argument_group(
        "the output of synthesize", "--label-column names the column to predict."
    ).add_argument
    add(
        "--train-data",
        type=Path,
        metavar="FILE",
        help="by default the file that synthesize read on this machine",
    )
    add("--page", type=Path, metavar="FILE", help="with the plots; by default FOLDER-evaluation.html")
    predict.add_argument(
        "--output", required=True, type=Path, metavar="FILE", help="a new .csv, .tsv or .jsonl file"
    )


def _score(args: argparse.Namespace) -> None:
    if Path(args.model, RUN_FILE).is_file():
        from hushgrad._cli.synthesize.evaluation import evaluate_copy

        evaluate_copy(
            Path(args.model), args.data, args.encoding, args.label_column, args.train_data, args.page
        )
        return
    if args.train_data or args.page:
        raise SettingError("--train-data and --page are for the output of synthesize. Leave them out.")
    prepare_console("evaluate")
    from hushgrad._cli.finetune import Scoring, evaluate

    evaluate(options_of(Scoring, args), named_columns(args))


def _predict(args: argparse.Namespace) -> None:
    check_output(args.output)
    prepare_console("predict")
    from hushgrad._cli.finetune import Scoring, predict

    predict(options_of(Scoring, args), named_columns(args), args.output)
