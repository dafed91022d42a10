"""`hushgrad synthesize` for labelled text: `finetune`'s run, with each text as the completion of its label."""

import math
from collections import Counter
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

from hushgrad._cli import finetune
from hushgrad._cli.files import Examples, InputError
from hushgrad._cli.finetune import labels
from hushgrad._cli.finetune.plan import Plan
from hushgrad._cli.finetune.run import ModelRun, Setup
from hushgrad._cli.finetune.settings import settle
from hushgrad._cli.finetune.tasks import Classification, Encoded, Task
from hushgrad._cli.jobs import Choice, Job, Processes, drawn_once, joined, some, whole_noise
from hushgrad._cli.synthesize import output
from hushgrad._cli.synthesize.guidance import prompts_for, text_rows
from hushgrad._cli.synthesize.options import Options
from hushgrad._core.errors import SettingError
from hushgrad._privacy.mechanisms import Histograms, Keys, label_counts

_TASK = "synthetic labelled text"
_COUNT_SHARE = 0.02  # of σ⁻²


def synthesize_texts(options: Options, examples: Examples) -> bool:
    """Tune the language model, and draw texts from it. Return False if SIGTERM has stopped the run early."""
    tuning: Any = {field.name: getattr(options, field.name, None) for field in fields(finetune.Options)}
    tuning |= dict.fromkeys(("learn_prompts", "head_only", "whole_model", "recompute"), False)
    with joined(options.layout) as processes:
        completions = replace(examples, task="completion")
        setup = Setup(
            finetune.Options(**tuning), completions, None, processes, partial(TextPlan.made, options.rows)
        )
        run = ModelRun(setup)
        if not run.carry_out(setup.identity, run.shown()):
            return False
        if processes.ranks.rank == 0 and not options.dry_run:
            stored, count, report = setup.identity, setup.identity["rows"], run.final_report()
            del run, setup  # to make room for the model that samples
            output.finish(
                options,
                report,
                list(stored["columns"].values()),
                partial(text_rows, options.output, stored, count),
            )
    return True


@dataclass(frozen=True)
class TextPlan(Plan):
    """A plan for completions, with the noised counts of the labels that are their prompts."""

    counts: dict[str, int]
    rows: int

    @classmethod
    def made(
        cls,
        rows: int | None,
        options: finetune.Options,
        train: Examples,
        kind: type[Task],
        model: Any,
        processes: Processes,
    ) -> "TextPlan":
        if model.config.is_encoder_decoder:
            raise SettingError(
                f"--model {options.model} is an encoder-decoder. Give a causal language model."
            )
        units = [row.get("person", place) for place, row in enumerate(train.rows)]
        given, folder = labels.given_labels(options, Classification), output.open_folder(options.output)
        for place, row in zip(train.places, train.rows, strict=True) if given else ():
            if row["label"] not in given:
                raise InputError(
                    f"{train.path}: {place} has the label {row['label']!r}. Mend it, or check --labels."
                )
        votes = label_counts([row["label"] for row in train.rows], units)
        folder.check({"task": "labelled text"})
        stored = drawn_once(
            partial(_draw, options, given, votes), folder, options, processes.ranks, options.model
        )
        counts, choice = stored["label_counts"], Choice.restored(stored)
        prompts = prompts_for(counts)
        kept = [at for at, row in enumerate(train.rows) if row["label"] in counts]
        left_out = Counter(row["label"] for row in train.rows if row["label"] not in counts)
        owners = [str(units[at]) for at in kept] if options.person_column else None
        pairs = [
            {"prompt": prompts[train.rows[at]["label"]], "completion": f" {train.rows[at]['text']}"}
            for at in kept
        ]
        train = replace(train, rows=pairs, places=[train.places[at] for at in kept])
        job, settings = (
            Job(options, folder, choice, owners, votes.total()),
            settle(options, choice.size, None),
        )
        return cls(options, job, kind, train, None, settings, left_out, counts, rows or choice.size)

    def identity(self, max_length: int) -> dict[str, Any]:
        added = {
            "task": "labelled text",
            "columns": self.train.columns,
            "rows": self.rows,
            "label_counts": self.counts,
        }
        return super().identity(max_length) | added

    def description(self) -> dict[str, str | None]:
        return super().description() | {"task": _TASK}

    def lines(self, encoded: Encoded, max_length: int) -> dict[str, Any]:
        columns = ", ".join(f"{role} from {name!r}" for role, name in self.train.columns.items())
        counts = some([f"{label!r} ({count:,})" for label, count in self.counts.items()])
        task = f"{_TASK}, {self.rows:,} rows: {columns}"
        return super().lines(encoded, max_length) | {
            "task": task,
            "labels": f"with their noised counts: {counts}",
        }


def _draw(
    options: finetune.Options, given: list[str], votes: Counter[str], keys: Keys | None
) -> dict[str, Any]:
    """Release the size, the labels and their counts. A unit votes for one label, and so moves one count by 1."""
    choice, noise = Choice.drawn(options, votes.total(), given, None if given else votes, keys), 0.0
    if choice.selection:
        noise = whole_noise(options, choice.size) / math.sqrt(_COUNT_SHARE)
        choice = replace(choice, selection=replace(choice.selection, head_noise=noise))
    # Number 0 is that of the noise which selected the labels.
    counts = Histograms(noise, 0.0, keys, number=1).counts([votes[label] for label in choice.labels], 1.0)
    noised = {label: max(count, 1) for label, count in zip(choice.labels, counts, strict=True)}
    return replace(choice, labels=[]).stored() | {"label_counts": noised}
