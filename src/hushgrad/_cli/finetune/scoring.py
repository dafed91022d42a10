"""`hushgrad evaluate` and `hushgrad predict`. They read only the weights, so they spend no ε."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from hushgrad._cli.files import TASKS, Examples, InputError, Table, folded, read_examples, write_rows
from hushgrad._cli.finetune import models, output
from hushgrad._cli.finetune.prompts import training_file
from hushgrad._cli.finetune.tasks import Encoded, Infer, LanguageModel, Regression, Task, task_for, tasks_of
from hushgrad._cli.jobs import Processes, local_device, some
from hushgrad._core.errors import SettingError
from hushgrad._distributed import Ranks
from hushgrad._training.language_models import TokenLosses

_MOSTLY = 0.9  # short texts may repeat by chance, but not this share of them


@dataclass(frozen=True)
class Scoring:
    """The commands' options, which their `--help` explains."""

    model: str
    data: Path
    encoding: str | None
    task: str | None
    max_length: int | None
    batch_size: int


def evaluate(options: Scoring, columns: Mapping[str, str]) -> None:
    run = output.finished_run(options.model)
    examples = _examples(options, columns, run, answered=True)
    seen = _seen_in_training(examples, Path(options.model)) if run else 0
    task, encoded, infer = _ready(options, examples, run)
    if task.fewest_labels:
        held = {label for row in examples.rows for label in task.labels_in(row)}
        if held and held.isdisjoint(task.labels):
            raise InputError(
                f"{examples.path} has none of the model's labels, which are {some(list(map(repr, task.labels)))}. "
                "Spell them so, or check --model."
            )
    notes = [f"{encoded.truncated:,} truncated"] * bool(encoded.truncated) + [
        f"{seen:,} also in training"
    ] * bool(seen)
    lines = [("rows", ", ".join([f"{len(examples.rows):,}", *notes])), *task.scores(encoded, infer)]
    width = max(len(name) for name, _ in lines) + 2
    print("\n".join(f"{name:<{width}}{value}" for name, value in lines))
    print("These scores have no noise: epsilon does not cover the file that they come from.")
    _say_if_not_private(run)


def predict(options: Scoring, columns: Mapping[str, str], path: Path) -> None:
    run = output.finished_run(options.model)
    examples = _examples(options, columns, run, answered=False)
    task, encoded, infer = _ready(options, examples, run)
    table, predicted = Table.of(examples.path, examples.file_rows), task.predictions(encoded, infer)
    names = {name: name for name in predicted[0]}
    for name in names:  # no column of the file is replaced
        while folded(names[name]) in map(folded, table.columns):
            names[name] = f"new_{names[name]}"
    rows = (
        cells | {names[name]: value for name, value in added.items()}
        for cells, added in zip(table.rows, predicted, strict=True)
    )
    count = write_rows(path, [*table.columns, *names.values()], rows)
    truncated = f"; the model read only the first {task.max_length} tokens of {encoded.truncated:,}"
    print(f"wrote {count:,} rows to {path}{truncated * bool(encoded.truncated)}")
    _say_if_not_private(run)


def _examples(
    options: Scoring, given: Mapping[str, str], run: dict[str, Any] | None, answered: bool
) -> Examples:
    """The file, read for the model's task, and by the columns that were named in training unless others are."""
    config = models.load_config(options.model)
    tasks = (options.task,) if options.task else (run["task"],) if run else tasks_of(config)
    if not answered and issubclass(task_for(tasks[0], config), LanguageModel):
        raise SettingError(
            f"--model {options.model} is a language model, which labels nothing. Use hushgrad generate."
        )
    form = TASKS[tasks[0]]
    roles = form.inputs + form.optional + form.answers * answered
    named = {role: name for role, name in (run or {}).get("columns", {}).items() if role in roles}
    examples = read_examples(options.data, tasks, named | dict(given), options.encoding, answered=answered)
    if run and run["pairs"] != ("text_pair" in examples.columns):
        raise InputError(
            f"The model was trained on {'pairs of' if run['pairs'] else 'single'} texts, and {examples.path} has "
            f"{'no' if run['pairs'] else 'a'} second text. Check its columns, and --text-pair-column."
        )
    return examples


def _seen_in_training(examples: Examples, folder: Path) -> int:
    """How many rows the training file has too, if this machine still has it. A file of nothing else is refused."""

    def content(row: dict[str, Any]) -> str:
        values = (row[role] for role in (*TASKS[examples.task].needed, "prompt", "text_pair") if role in row)
        return repr([value.resolve() if isinstance(value, Path) else value for value in values])

    trained = set(map(content, train.rows)) if (train := training_file(folder)) else set()
    seen = sum(content(row) in trained for row in examples.rows)
    if seen >= _MOSTLY * len(examples.rows):
        raise InputError(
            f"{seen:,} of the {len(examples.rows):,} rows of {examples.path} are in the training file. Their score "
            "would flatter the model, and tell of them without noise. Give rows that were held out."
        )
    return seen


def _ready(options: Scoring, examples: Examples, run: dict[str, Any] | None) -> tuple[Task, Encoded, Infer]:
    name, device = options.model, local_device()
    config = models.load_config(name)
    kind = task_for(examples.task, config)
    has_labels = bool(kind.fewest_labels) or kind is Regression
    if has_labels and not models.has_head(config, kind.auto_model):
        raise SettingError(
            f"--model {name} has no trained head for {kind.title}. Give one, from hushgrad finetune."
        )
    tokenizer, model = (
        models.load_preprocessor(name, kind.auto_model),
        models.for_inference(name, kind.auto_model, device),
    )
    max_length = models.longest(model, tokenizer, options.max_length or (run and run["max_length"]) or None)
    labels = [config.id2label[row] for row in range(config.num_labels)] if has_labels else []
    task = kind(tokenizer, max_length, labels, bool(run and run["learn_prompts"]), False, config)
    task = task if has_labels else replace(task, token_losses=TokenLosses.of(model))
    encoded = task.encode(examples)
    # Padding changes the outputs of some encoders, such as FNet and ConvBERT, and a head was fitted without any.
    shapes = list(map(task.shape, encoded.items))
    if not has_labels:  # a language model's rows share a batch with those that are nearest in length
        places = {at: place for place, at in enumerate(sorted(range(len(shapes)), key=shapes.__getitem__))}
        shapes = [(places[at] // options.batch_size,) for at in range(len(shapes))]
    each = Processes(device, Ranks(None), None).each
    return (
        task,
        encoded,
        partial(
            each,
            model=model,
            items=encoded.items,
            shapes=shapes,
            collate=task.collate,
            size=options.batch_size,
        ),
    )


def _say_if_not_private(run: dict[str, Any] | None) -> None:
    if run and math.isinf(float(run["epsilon"])):
        print("The model is NOT PRIVATE: it was trained with --epsilon inf.")
