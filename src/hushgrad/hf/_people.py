"""The person as the unit of privacy, by the name of a column."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from hushgrad._core.errors import SettingError
from hushgrad._data import Collate, PerPerson

_MAX_ROWS = 4


def check(dataset: Any, column: str | None, max_rows: int | None) -> None:
    if column is None and max_rows is not None:
        raise SettingError("max_rows limits one person's rows. Give person_column too, or leave it out.")
    if column is not None and isinstance(dataset, PerPerson):
        raise SettingError("train_dataset is a PerPerson already. Leave out person_column.")


def by_column(dataset: Any, column: str, max_rows: int | None) -> PerPerson:
    if dataset is None:
        raise SettingError("person_column names a column of train_dataset. Give train_dataset= too.")
    if column in getattr(
        dataset, "column_names", ()
    ):  # a datasets.Dataset, whose other columns need not be read
        owners = dataset.with_format(None)[column][:]
    else:
        owners = [_owner(dataset[index], index, column) for index in range(len(dataset))]
    return PerPerson(dataset, owners, max_rows=_MAX_ROWS if max_rows is None else max_rows)


def _owner(row: Any, index: int, column: str) -> Any:
    if not isinstance(row, Mapping) or column not in row:
        found = list(row) if isinstance(row, Mapping) else "no named columns"
        raise SettingError(
            f"person_column is {column!r}, but row {index} of train_dataset has {found}. Give every row that column."
        )
    return row[column]


def without_column(collate: Collate, column: str | None) -> Collate:
    """`collate`, made to drop the person's column. It is no input of the model, even with unused columns kept."""
    return collate if column is None else partial(_collate_others, collate, column)


def _collate_others(collate: Collate, column: str, rows: list[Any]) -> Any:
    return collate([{name: value for name, value in row.items() if name != column} for row in rows])
