"""The check that evaluation data holds no one who is protected, since its scores are logged without noise."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from hushgrad._core.errors import SettingError
from hushgrad._data.order import digest
from hushgrad._data.people import PerPerson, owners_of, rows_of
from hushgrad._data.repeats import Origins

_REMEDY = "Evaluate on other data, or call predict(), which logs nothing. hushgrad.private_mean gives a noised score."
# Unrelated datasets share a few rows by chance, and a row that many hold tells of none of them.
_BY_CHANCE, _MANY = 0.05, 20


def check_held_out(train: Any, held_out: Any, person_column: str | None = None) -> None:
    """Refuse if `held_out`, a dataset, a dict of them or None, has people or rows in common with `train`."""
    for part in held_out.values() if isinstance(held_out, dict) else [held_out]:
        if train is None or part is None or isinstance(part, str):
            continue
        if rows_of(part) is rows_of(train):
            raise SettingError(
                f"eval_dataset is train_dataset, so its loss would be logged and saved without noise. {_REMEDY}"
            )
        if shared := _shared_people(train, part, person_column):
            raise SettingError(
                f"{len(shared):,} of the people in eval_dataset are in train_dataset too, so their loss would be "
                f"logged and saved without noise. Split the data by person. {_REMEDY}"
            )
        if rows := _shared_rows(rows_of(train), rows_of(part)):
            raise SettingError(
                f"{len(rows):,} of the rows of eval_dataset, such as row {rows[0]}, are in train_dataset too, so their "
                f"loss would be logged and saved without noise. Split the data so that no row is in both. {_REMEDY}"
            )


def _shared_people(train: Any, held_out: Any, column: str | None) -> set[Any]:
    def people(dataset: Any) -> set[Any]:
        if isinstance(dataset, PerPerson):
            return owners_of(dataset)
        named = (
            [row[column] for row in _rows(dataset) if isinstance(row, Mapping) and column in row]
            if column
            else []
        )
        return owners_of(PerPerson(named, named, max_rows=1)) if named else set()

    theirs = people(held_out)
    return theirs and theirs & people(train)


def _shared_rows(train: Any, held_out: Any) -> list[int]:
    """The held-out rows that are in `train`: as one dataset's row, or equal in common columns more than by chance."""
    if not (hasattr(held_out, "__len__") and hasattr(held_out, "__getitem__") and len(held_out)):
        return []
    origins = Origins()
    if shared := np.flatnonzero(np.isin(origins.of(held_out), origins.of(train))).tolist():
        return list(shared)
    first, other = next(_rows(train)), next(_rows(held_out))
    columns = (
        sorted(first.keys() & other.keys())
        if isinstance(first, Mapping) and isinstance(other, Mapping)
        else None
    )

    def content(row: Any) -> bytes:
        return digest(row if columns is None else [row.get(name) for name in columns], strict=True)

    contents = [] if columns == [] else list(map(content, _rows(held_out)))
    wanted = set(contents)
    copies = Counter(key for key in map(content, _rows(train)) if key in wanted)
    equal = [place for place, key in enumerate(contents) if 0 < copies[key] < _MANY]
    return equal if len(equal) > _BY_CHANCE * len(contents) else []


def _rows(dataset: Any) -> Iterator[Any]:
    """Iterate over a dataset's rows. A Hugging Face dataset's come as stored, before any transform or decoding."""
    if hasattr(dataset, "column_names") and hasattr(dataset, "__len__"):
        return (row for table in dataset.with_format("arrow").iter(1024) for row in table.to_pylist())
    if hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__"):
        return (dataset[index] for index in range(len(dataset)))
    return iter(())
