"""Settles a run's size, its labels and the stage of its head, from what is public or has been released with noise."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hushgrad._cli.files import Examples, InputError, label_of, read_labels
from hushgrad._cli.finetune.pooling import rows_by_label
from hushgrad._cli.finetune.settings import CENTRE_SHARE, HEAD_SHARE, HeadStage, Options, adapters_help
from hushgrad._cli.finetune.tasks import Pooled, Regression, Task
from hushgrad._cli.jobs import Choice, whole_noise
from hushgrad._core.errors import SettingError
from hushgrad._privacy.mechanisms import EarlierRun, Keys, one_row_each


def given_labels(options: Options, kind: type[Task]) -> list[str]:
    """The labels that the options make public. For regression they are the ends of the range."""
    if (kind is Regression) != bool(options.range):
        raise SettingError(
            "Regression, and nothing else, needs --range LOW HIGH: ends for the values that are known without the "
            "data, such as 1 and 5 for stars."
        )
    if not options.labels:
        return list(map(repr, options.range or ()))
    if not kind.fewest_labels:
        raise SettingError(f"--labels is for classification, not for {kind.title}. Leave it out.")
    try:
        is_file = len(options.labels) == 1 and (kind.fewest_labels > 1 or Path(options.labels[0]).is_file())
        names = (
            read_labels(Path(options.labels[0]), options.encoding)
            if is_file
            else [*map(label_of, options.labels)]
        )
    except InputError as error:
        raise SettingError(f"--labels {error}") from None
    if len(set(names)) < len(names) or len(kind.labels_from(names)) < 2:
        raise SettingError(
            "--labels needs two or more names, all different, or a file with one on each line."
        )
    return kind.labels_from(names)


def held(train: Examples, kind: type[Task]) -> Counter[str]:
    """How many rows hold each label."""
    return Counter(label for row in train.rows for label in set(kind.labels_in(row)))


def votes(train: Examples, kind: type[Task], units: Sequence[Hashable], distinct: int) -> Counter[str]:
    """How many units count for each of the `distinct` labels. Each counts for one at most."""
    cast = [(label, unit) for row, unit in zip(train.rows, units, strict=True) if (label := kind.vote(row))]
    if not kind.fewest_labels <= distinct <= max(len(train.rows) / 2, 2):
        raise InputError(
            f"{train.path} has {len(train.rows):,} rows and {distinct:,} distinct labels, but a classifier needs two "
            "or more, each with several rows. Check --label-column, or give --labels, --task regression or --task text."
        )
    # Each of a person's labels has the same chance, so that one that is rare within everyone's rows passes too.
    return Counter(one_row_each(*zip(*sorted(set(cast)), strict=True)))


def draw(
    options: Options,
    kind: type[Task],
    size: int,
    given: list[str],
    counts: Counter[str] | None,
    trained: Any,
    inherited: Sequence[EarlierRun],
    stage: HeadStage,
    keys: Keys | None,
) -> dict[str, Any]:
    """A new run's choice and its head's stage, as they are stored.

    Args:
        trained: the model's configuration, if it has a trained head.
        inherited: the runs in the model's weights that count towards ε.
        stage: what the options or the model have decided, if anything.
    """
    choice = Choice.drawn(options, size, given, counts, keys, inherited=inherited, fewest=kind.fewest_labels)
    labels = kind.labels_from(choice.labels)
    if trained and kind.fewest_labels:
        labels = _in_order_of_head(labels, trained, may_add=not given)
    if not issubclass(kind, Pooled):
        stage = None
    elif selection := choice.selection:
        noise = whole_noise(options, choice.size, inherited, selects=counts is not None)
        if not stage:
            rows = choice.size // len(labels)
            if counts:
                selection, rows = selection.with_largest_count(counts, options.epsilon, keys)
            stage = "first" if adapters_help(rows, noise) else "only"
        head_noise = noise / math.sqrt(HEAD_SHARE if stage == "first" else CENTRE_SHARE)
        choice = replace(choice, selection=replace(selection, head_noise=head_noise))
    else:
        stage = stage or "first"
    return replace(choice, labels=labels).stored() | {"head": stage}


def _in_order_of_head(labels: list[str], config: Any, may_add: bool) -> list[str]:
    """The labels that a trained head has, in its order, and then the others. If it has all, it keeps its others."""
    rows = rows_by_label(config, labels)
    names = {row: label for label, row in rows.items()}
    if may_add and len(names) == len(labels):
        names = config.id2label | names
    known = [names[row] for row in sorted(names)]
    return known + [label for label in labels if label not in known]
