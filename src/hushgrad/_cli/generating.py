"""`hushgrad generate`."""

import argparse
from pathlib import Path
from typing import Any

from hushgrad._cli.arguments import add_command, count, options_of, positive, prepare_console
from hushgrad._cli.files import read_examples
from hushgrad._cli.synthesize import RUN_FILE


def add_commands(commands: Any) -> None:
    about = (
        "Write samples from a language model, or more rows after synthesize. They cost no further epsilon."
    )
    command = add_command(commands, "generate", "write synthetic text or rows from a private model", about)
    command.set_defaults(run=_generate)
    add = command.add_argument
    add("--model", required=True, metavar="FOLDER", help="the output of finetune or synthesize")
    add("--output", required=True, type=Path, metavar="FILE", help="a new .jsonl, .csv or .tsv file")
    add("--prompts", type=Path, metavar="FILE", help="public prompts or chats; all their columns are copied")
    add("--prompt-column", metavar="NAME", help="of that file")
    add("--encoding", help="of that file; by default UTF-8")
    add(
        "--samples",
        type=count,
        metavar="N",
        help="by default 1 for each prompt, or else 100; after synthesize, as many as it wrote",
    )
    add("--max-new-tokens", type=count, default=128, metavar="N", help="by default 128")
    add("--temperature", type=float, default=1.0, metavar="T", help="by default 1; at 0, the likeliest token")
    add("--top-p", type=positive, default=1.0, metavar="P", help="sample from this much of the probability")
    add("--batch-size", type=count, default=16, metavar="B", help="samples at a time")
    add("--seed", type=int, help="makes the samples repeatable, at no cost to privacy")


def _generate(args: argparse.Namespace) -> None:
    if Path(args.model, RUN_FILE).is_file():
        from hushgrad._cli.synthesize.more import generate_rows

        generate_rows(args)
        return
    tasks, columns = ("open chat", "prompts", "text"), {"prompt": args.prompt_column}
    prompts = args.prompts and read_examples(args.prompts, tasks, columns, args.encoding)
    prepare_console("generate")
    from hushgrad._cli.finetune import Sampling, generate

    generate(options_of(Sampling, args), prompts)
