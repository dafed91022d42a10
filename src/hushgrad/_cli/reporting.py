"""`hushgrad report`."""

import argparse
import io
import sys
from pathlib import Path
from typing import Any

from hushgrad._cli.arguments import add_command
from hushgrad._core.errors import SettingError
from hushgrad._storage.report import saved_report

_DESCRIBED = {
    "dataset": "the dataset",
    "curator": "its curator",
    "purpose": "the purpose",
    "item": "what one item is",
    "model": "the starting model",
    "task": "the task",
}


def add_commands(commands: Any) -> None:
    summary = "the privacy report of a saved run"
    command = add_command(commands, "report", summary, f"Print {summary}.")
    command.set_defaults(run=_report)
    add = command.add_argument
    add(
        "checkpoint",
        type=Path,
        metavar="RUN",
        help="the output of finetune, a checkpoint, or a report's JSON",
    )
    add("--json", action="store_true", help="print one JSON object, and not Markdown")
    add(
        "--plot", type=Path, metavar="FILE", help="draw epsilon and the clipping norm in a .png, .svg or .pdf"
    )
    for name, meaning in _DESCRIBED.items():
        add(f"--{name}", metavar="TEXT", help=f"name {meaning} in the report")


def _report(args: argparse.Namespace) -> None:
    if (saved := saved_report(args.checkpoint)) is None:
        raise SettingError(
            f"{args.checkpoint} holds no report and no checkpoint.json. Give a folder that finetune, save() or "
            "save_model() wrote."
        )
    report = saved.describe(**{name: getattr(args, name) for name in _DESCRIBED})
    if args.plot:
        report.plot(args.plot)
    # A console or a file in a legacy code page has no Greek letters.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    print(report.json() if args.json else report.markdown().rstrip())
