"""`hushgrad generate` on the output of `synthesize`. It reads only what was published, and so spends no ε."""

import argparse
import math
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hushgrad._cli.arguments import prepare_console
from hushgrad._cli.files import check_output, is_delimited, write_rows
from hushgrad._cli.synthesize import output
from hushgrad._cli.synthesize.model import TableModel
from hushgrad._core.errors import SettingError
from hushgrad._core.extras import require


def generate_rows(args: argparse.Namespace) -> None:
    folder, rng = Path(args.model), random.Random(args.seed)
    run = output.finished_run(folder)
    count = args.samples or run["rows"]
    if args.prompts or (args.max_new_tokens, args.temperature, args.top_p) != (128, 1, 1):
        raise SettingError(
            "The output of synthesize takes no --prompts, --max-new-tokens, --temperature or --top-p. Leave that out."
        )
    check_output(args.output)
    rows: Iterator[dict[str, Any]]
    if run["task"] == "table":
        columns = output.columns_of(run)
        model = TableModel(columns, run["hidden"])
        files = require("safetensors.torch", extra="finetune", purpose="hushgrad generate")
        weights = (folder / output.WEIGHTS).read_bytes()
        try:
            model.load_state_dict(files.load(weights))
        except Exception:  # safetensors' errors have no more particular base
            raise SettingError(f"{folder / output.WEIGHTS} is damaged. Restore it from a copy.") from None
        names, rows = [column.name for column in columns], output.table_rows(model, columns, count, rng)
        if not is_delimited(args.output):
            rows = ({column.name: column.for_json(row[column.name]) for column in columns} for row in rows)
    else:
        prepare_console("generate")
        from hushgrad._cli.synthesize.text_sampler import text_rows

        names, rows = list(run["columns"].values()), text_rows(folder, run, count, rng, args.batch_size)
    print(f"wrote {write_rows(args.output, names, rows):,} rows to {args.output}")
    if math.isinf(float(run["epsilon"])):
        print("They are NOT PRIVATE: the model was trained with --epsilon inf.")
