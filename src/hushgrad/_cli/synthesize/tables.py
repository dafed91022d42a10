"""`hushgrad synthesize` for a table, from its cells to the output folder."""

import json
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch.utils.data import TensorDataset

from hushgrad._cli.jobs import Choice, Job, JobTrainer, Processes, drawn_once, joined, plan_text, some
from hushgrad._cli.synthesize import output
from hushgrad._cli.synthesize.columns import UNKNOWN
from hushgrad._cli.synthesize.model import TableModel
from hushgrad._cli.synthesize.options import Options
from hushgrad._cli.synthesize.plan import Settings, draw, left_out_text
from hushgrad._cli.synthesize.reading import Cells
from hushgrad._core.errors import SettingError
from hushgrad._core.extras import require
from hushgrad._optim import FusedAdam
from hushgrad._privacy.clipping import FixedClipping
from hushgrad._storage.report import beside_model, checked_description, with_weights
from hushgrad._training import hash_of_model

_LASSO = 0.04  # of the learning rate
_DESCRIPTION = {"model": "an autoregressive model of the columns", "task": "synthetic table"}


def synthesize_table(options: Options, cells: Cells) -> bool:
    """Train a model of the table, and draw rows from it. Return False if SIGTERM has stopped the run early."""
    if options.layout == "fsdp":
        raise SettingError("A table's model is too small to be split over processes. Leave out --layout.")
    with joined(options.layout) as processes:
        run = TableRun(options, cells, processes)
        return run.carry_out(run.identity, run.shown())


class TableRun(JobTrainer):
    """The trainer of a table's model. Making one writes nothing."""

    def __init__(self, options: Options, cells: Cells, processes: Processes) -> None:
        self._files = require("safetensors.torch", extra="finetune", purpose="hushgrad synthesize")
        given = json.loads(json.dumps({name: asdict(column) for name, column in cells.schema.items()}))
        with processes.ranks.together():
            folder = output.open_folder(options.output)
            asked = {"task": "table", "columns": list(cells.columns), "given": given}
            folder.check(asked)
            drawn = drawn_once(partial(draw, options, cells), folder, options, processes.ranks, repr(asked))
            self.columns = columns = output.columns_of(drawn)
            codes = torch.tensor([column.encode(cells.columns[column.name]) for column in columns]).T
            self._lost = (codes == UNKNOWN).sum(0).tolist()  # it has no noise, and is for the console alone
            true_size = len(set(cells.owners)) if cells.owners else len(codes)
            job = Job(options, folder, Choice.restored(drawn), cells.owners, true_size)
            checked_description(job.description())
            self.settings = settings = Settings.of(
                options, job.choice.size, len(columns), drawn.get("learning_rate")
            )
            self.identity: dict[str, Any] = {
                **job.identity(),
                **asked,
                "rows": options.rows or job.choice.size,
                **vars(settings),
                **{key: drawn[key] for key in ("hidden", "left_out", "schema")},
            }
            folder.check(self.identity)
        self.model = model = TableModel(columns, drawn["hidden"])
        processes.place(model)
        adam = FusedAdam(model.parameters(), lr=settings.learning_rate)
        adam.register_step_post_hook(lambda *_: model.shrink(_LASSO * adam.param_groups[0]["lr"]))
        super().__init__(
            job,
            processes,
            processes.wrapped(model),
            adam,
            TensorDataset(codes.contiguous()),
            lambda _, batch: model(batch[0]),
            batch_size=settings.batch_size,
            epochs=settings.epochs,
            clipping=FixedClipping(settings.max_norm),
            micro_batch_size=options.micro_batch_size,
        )

    def shown(self) -> str:
        identity, settings = self.identity, self.settings
        columns = [f"{column.name!r}: {column.summary()}" for column in self.columns]
        lost = [f"{n:,} of {column.name!r}" for column, n in zip(self.columns, self._lost, strict=True) if n]
        hidden = f", with {identity['hidden']} hidden units" * bool(identity["hidden"])
        return plan_text(
            {
                "task": f"a synthetic table of {identity['rows']:,} rows",
                "columns": f"\n{'':18}".join(columns),
                "left out": left_out_text(identity["left_out"]),
                "cells lost": lost
                and f"{some(lost)}, whose values are too rare to publish (shown only here; see --schema)",
                "trains": f"a linear softmax for each column{hidden}",
                **self.job.lines(self, settings.batch_size, round(settings.epochs, 1)),
                "learning rate": f"{settings.learning_rate:g} at its peak",
                "clipping norm": f"{settings.max_norm:g}",
            }
        )

    def export(self) -> None:
        options, folder = self.job.options, self.job.folder.path
        with self.processes.ranks.together():
            if self.processes.ranks.rank == 0:
                model = TableModel(self.columns, self.identity["hidden"])
                model.load_state_dict(self.model.state_dict())
                report = with_weights(self.final_report(), hash_of_model(model)).describe(**_DESCRIPTION)
                with beside_model(folder, report):
                    (folder / output.WEIGHTS).write_bytes(self._files.save(model.state_dict()))
                rows = partial(output.table_rows, model, self.columns, self.identity["rows"])
                output.finish(options, report, [column.name for column in self.columns], rows)
