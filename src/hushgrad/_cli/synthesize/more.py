"""`hushgrad generate` on the output of `synthesize`. It reads only what was published, and so spends no ε."""

import argparse
import math
import random
from pathlib import Path

from hushgrad._cli.arguments import prepare_console
from hushgrad._cli.files import check_output, write_rows
from hushgrad._cli.synthesize import output
from hushgrad._cli.synthesize.model import TableModel
from hushgrad._core.errors import SettingError, check_number
from hushgrad._core.extras import require


def generate_rows(args: argparse.Namespace) -> None:
    folder, rng = Path(args.model), random.Random(args.seed)
    run = output.finished_run(folder)
    count, is_table = args.samples or run["rows"], run["task"] == "table"
    if args.prompts or (is_table and (args.temperature, args.top_p) != (1, 1)):
        raise SettingError(
            "The output of synthesize takes no --prompts, and a table no --temperature or --top-p. Leave that out."
        )
    check_output(args.output)
    if is_table:
        columns = output.columns_of(run)
        model = TableModel(columns, run["hidden"])
        files = require("safetensors.torch", extra="finetune", purpose="hushgrad generate")
        weights = (folder / output.WEIGHTS).read_bytes()
        try:
            model.load_state_dict(files.load(weights))
        except Exception:  # safetensors' errors have no more particular base
            raise SettingError(f"{folder / output.WEIGHTS} is damaged. Restore it from a copy.") from None
        names, rows = [column.name for column in columns], output.table_rows(model, columns, count, rng)
    else:
        check_number("--temperature", args.temperature, closed=True)
        check_number("--top-p", args.top_p, high=1.0, closed=True)
        prepare_console("generate")
        from hushgrad._cli.synthesize.texts import text_rows

        sampling = {
            name: getattr(args, name) for name in ("max_new_tokens", "temperature", "top_p", "batch_size")
        }
        names, rows = list(run["columns"].values()), text_rows(folder, run, count, rng, **sampling)
    print(f"wrote {write_rows(args.output, names, rows):,} rows to {args.output}")
    if math.isinf(float(run["epsilon"])):
        print("They are NOT PRIVATE: the model was trained with --epsilon inf.")
