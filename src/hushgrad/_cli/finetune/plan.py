"""All that is settled before any step, and how it is shown."""

import hashlib
import json
import os
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hushgrad._cli.files import Examples, InputError, label_of, read_labels
from hushgrad._cli.finetune import output
from hushgrad._cli.finetune.choice import Choice
from hushgrad._cli.finetune.encoding import Encoded
from hushgrad._cli.finetune.settings import MAX_ROWS, Options, Settings, settle
from hushgrad._core.errors import SettingError
from hushgrad._core.rounding import round_up
from hushgrad._distributed import Ranks
from hushgrad._privacy.mechanisms import Keys, label_counts, new_secret

_TASKS = {
    "classification": "classification",
    "text": "language modelling of whole texts",
    "chat": "chat",
    "completion": "completion of prompts",
    "preference": "preference, by DPO against the starting model",
}
_MOST_SHOWN = 20


@dataclass(frozen=True)
class Job:
    """The options and the data, with what follows from them."""

    options: Options
    train: Examples  # less the rows whose labels were not selected
    choice: Choice
    settings: Settings
    # These two have no noise, and are for the console alone.
    true_size: int
    left_out: Counter[str]

    @classmethod
    def of(cls, options: Options, train: Examples, ranks: Ranks) -> "Job":
        with ranks.together():
            if options.learn_prompts and train.task not in ("chat", "completion"):
                raise SettingError(
                    f"--learn-prompts is for chats and completions, not for {train.task}. Leave it out."
                )
            if options.labels and train.task != "classification":
                raise SettingError(f"--labels is for classification, not for {train.task}. Leave it out.")
            units = [row.get("person", place) for place, row in enumerate(train.rows)]
            size = len(set(units))
            if (options.batch_size or 0) > size:
                raise SettingError(
                    f"--batch-size is {options.batch_size}, but N is {size}. Give at most {size}."
                )
            given = _given_labels(options.labels, options.encoding) if options.labels else []
            counts = _counts(train, units) if train.task == "classification" and not given else None
            drawn = json.dumps(_choice(options, size, given, counts).stored()) if ranks.rank == 0 else None
            choice = Choice.restored(json.loads(str(ranks.first(drawn))))
        left_out = Counter(row["label"] for row in train.rows if counts and row["label"] not in choice.labels)
        kept = [place for place, row in enumerate(train.rows) if row.get("label") not in left_out]
        train = replace(train, rows=[train.rows[at] for at in kept], places=[train.places[at] for at in kept])
        choice = replace(choice, labels=given) if given else choice  # `identity` notices if they have changed
        return cls(options, train, choice, settle(options, choice.size), size, left_out)

    @property
    def labels(self) -> list[str]:
        return self.choice.labels

    @property
    def owners(self) -> list[str] | None:
        return [row["person"] for row in self.train.rows] if self.options.person_column else None

    @property
    def max_rows(self) -> int | None:
        return (self.options.max_rows or MAX_ROWS) if self.options.person_column else None

    @property
    def rank(self) -> int | None:
        return None if self.options.whole_model else self.options.lora_rank

    @property
    def model(self) -> str:
        """An adapter names its base, which must then be found from any folder."""
        name = self.options.model
        return os.path.abspath(name) if os.path.isdir(name) else name

    @property
    def unit(self) -> str:
        column = self.options.person_column
        return f"one person, by the column {column!r}" if column else "one row"

    def identity(self, max_length: int) -> dict[str, Any]:
        """What a resumed run must share with the stored one. It is published, so none of it is one row's doing."""
        options, settings = self.options, self.settings
        return {
            **output.model_identity(self.model),
            "data": self.train.path.name,
            "task": self.train.task,
            "columns": self.train.named_columns,
            "chat_template": self.train.has_chats,
            **self.choice.stored(),
            "max_rows": self.max_rows,
            "labels_given": bool(options.labels),
            "epsilon": options.epsilon,
            "delta": settings.delta,
            "mechanism": options.mechanism,
            "earlier_runs": len(options.earlier),
            "other_data": options.other_data,
            "seeded": options.seed is not None,
            "lora_rank": self.rank,
            "max_length": max_length,
            "learn_prompts": options.learn_prompts,
            "epochs": settings.epochs,
            "batch_size": settings.batch_size,
            "learning_rate": settings.learning_rate,
            "max_norm": settings.max_norm,
        }

    def description(self) -> dict[str, str | None]:
        """The keywords for `Report.describe`."""
        is_unpaid = self.labels and not (self.options.labels or self.choice.selection)
        caveat = ". The label names come from the data, and ε does not cover them." if is_unpaid else ""
        return {
            "dataset": self.train.path.name + caveat,
            "curator": self.options.curator,
            "purpose": self.options.purpose,
            "item": self.unit,
            "model": output.model_identity(self.model)["model"],
            "task": _TASKS[self.train.task],
        }

    def shown(self, trainer: Any, encoded: Encoded, max_length: int, machine: str) -> str:
        """The plan, as the command prints it before training."""
        options, settings, train, selection = self.options, self.settings, self.train, self.choice.selection
        columns = ", ".join(
            f"{role} from {name!r}" for role, name in train.columns.items() if role != "person"
        )
        answers = "; prompts are learnt too" if options.learn_prompts else "; only answers are learnt"
        source = "given" if options.labels else "from the data"
        if selection and selection.label_noise:
            source = f"those whose noised count passes {selection.threshold:.0f}"
        unit = (
            f"at most {self.max_rows} rows a step"
            if self.owners
            else "see --person-column if people have several"
        )
        unlearnt = f", and {encoded.unlearnt:,} of them have no answer left" if encoded.unlearnt else ""
        drawn = (
            "a real run adds noise to this, and to the labels' counts"
            if options.dry_run
            else "this is published"
        )
        noise, earlier = trainer.mechanism, len(json.loads(trainer.report().json())["earlier"])
        lines = {
            "task": f"{_TASKS[train.task]}: {columns}{answers if train.task in ('chat', 'completion') else ''}",
            "unused columns": _some(list(map(repr, train.unused))),
            "labels": self.labels and f"{_some(list(map(repr, self.labels)))} ({source})",
            "left out": self.left_out
            and f"{self.left_out.total():,} rows whose labels are too rare to publish (shown only here; see --labels): "
            + _some([f"{label!r} ({count:,})" for label, count in self.left_out.most_common()]),
            "length": f"{encoded.truncated:,} of {len(train.rows):,} rows were truncated to {max_length} tokens"
            + unlearnt,
            "trains": f"LoRA of rank {self.rank} on every linear layer"
            if self.rank
            else "all but the embeddings",
            "unit": f"{self.unit}; {unit}",
            "N": f"{self.true_size:,}",
            "planned for N": selection and f"{self.choice.size:,} ({drawn})",
            "batch size": f"{settings.batch_size:,} expected",
            "steps": f"{trainer.total_steps:,}, for {settings.epochs:g} epochs",
            "noise multiplier": round_up(trainer.noise_multiplier),
            "noise": f"correlated: {noise.groups} groups, decay {noise.decay:g}" if noise else "independent",
            "epsilon": f"{options.epsilon:g}"
            + f", together with {earlier} earlier run{'s' * (earlier > 1)}" * bool(earlier),
            "delta": f"{settings.delta:.3g}",
            "learning rate": f"{settings.learning_rate:g} at its peak",
            "clipping norm": f"{settings.max_norm:g}"
            if settings.max_norm
            else "adaptive: it follows the median norm",
            "machine": machine,
        }
        return "\n".join(f"{name:<18}{text}" for name, text in lines.items() if text)


def _some(names: list[str]) -> str:
    return ", ".join(names[:_MOST_SHOWN]) + ", ..." * (len(names) > _MOST_SHOWN)


def _choice(options: Options, size: int, given: list[str], counts: Counter[str] | None) -> Choice:
    """The choice that the output folder holds, or else a new one."""
    if stored := output.stored_run(options.output):
        choice = Choice.restored(stored)
        return choice if choice.selection else replace(choice, size=size)
    # With one seed, a later run must not draw what an earlier one did.
    use = hashlib.sha256(repr((options.model, options.earlier, options.epsilon)).encode()).hexdigest()
    keys = None if options.dry_run else Keys(new_secret(options.seed, f" for a plan {use}"))
    return Choice.drawn(options, size, given, counts, keys)


def _given_labels(given: list[str], encoding: str | None) -> list[str]:
    try:
        names = read_labels(Path(given[0]), encoding) if len(given) == 1 else list(map(label_of, given))
    except InputError as error:
        raise SettingError(f"--labels {error}") from None
    if not 2 <= len(names) == len(set(names)):
        raise SettingError(
            "--labels needs two or more names, all different, or a file with one on each line."
        )
    return names


def _counts(train: Examples, units: list[Any]) -> Counter[str]:
    labels = [row["label"] for row in train.rows]
    if not 2 <= len(set(labels)) <= max(len(labels) / 2, 2):
        raise InputError(
            f"{train.path} has {len(labels):,} rows and {len(set(labels)):,} distinct labels, but a classifier needs "
            "two or more, each with several rows. Check --label-column, or give --labels or --task text."
        )
    return label_counts(labels, units)
