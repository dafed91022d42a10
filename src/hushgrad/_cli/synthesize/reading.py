"""Reads a table, or labelled text. The names of the columns will be published, so no row may decide them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hushgrad._cli.files import Examples, InputError, Row, Table, folded, read_examples, read_rows
from hushgrad._cli.files.cells import person_of
from hushgrad._cli.synthesize.given import Given, read_schema
from hushgrad._cli.synthesize.notation import notations_of, text_in
from hushgrad._cli.synthesize.options import Options

MOST_COLUMNS = 100


@dataclass(frozen=True)
class Cells:
    """A private table."""

    columns: dict[str, list[str]]  # without the one that names the person
    owners: list[str] | None
    schema: dict[str, Given]


def read_cells(options: Options) -> Cells:
    path, chosen = options.data, options.columns or []
    named = [*chosen, *filter(None, [options.person_column])]
    rows = _rows(path, named, options.encoding)
    table = Table.of(path, rows)
    for name in named:
        if len(spellings := _spellings(table, name)) > 1:
            _require_one_order(path, rows, spellings, f"Spell {name!r} in one way.")
    person = options.person_column and _spelt(table, options.person_column)
    names = [name for name in dict.fromkeys(chosen or table.columns) if _spelt(table, name) != person]
    if not 0 < len(names) <= MOST_COLUMNS:
        raise InputError(
            f"{path} has {len(names):,} columns to copy. Choose 1 to {MOST_COLUMNS} with --columns."
        )
    columns = _columns(table, names)
    if not chosen:
        _require_one_order(path, rows, set(table.columns), "List them with --columns.")
        _require_header(path, columns)
    schema = read_schema(options.schema, columns, table.places) if options.schema else {}
    return Cells(columns, _owners(table, person) if person else None, schema)


def read_labelled(options: Options) -> Examples:
    """Labelled text, whose `columns` are the text's and the label's, in the file's order."""
    named = {"text": options.text_column, "label": options.label_column, "person": options.person_column}
    examples = read_examples(options.data, ("classification",), named, options.encoding)
    roles = {examples.columns[role]: role for role in ("text", "label")}
    _require_one_order(options.data, examples.file_rows, roles, "Give every row the same.")
    columns = {roles[name]: name for name, _ in examples.file_rows[0].cells if name in roles}
    others = [name for role, name in examples.columns.items() if role not in (*columns, "person")]
    return replace(examples, columns=columns, unused=[*examples.unused, *others])


def read_columns(path: Path, names: Sequence[str], encoding: str | None) -> dict[str, list[str]]:
    """The named columns of any table, without the apostrophes that keep cells from being run as formulas."""
    columns = _columns(Table.of(path, _rows(path, names, encoding)), names)
    return {name: [text.lstrip("'") for text in texts] for name, texts in columns.items()}


def _rows(path: Path, names: Sequence[str], encoding: str | None) -> list[Row]:
    try:
        return read_rows(path, list(map(folded, names)), encoding, labelled=False)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _spellings(table: Table, name: str) -> list[str]:
    return [other for other in table.columns if folded(other.lstrip("'")) == folded(name)]


def _spelt(table: Table, name: str) -> str:
    """The table's own spelling of a column's name."""
    found = [name] if name in table.columns else _spellings(table, name)
    if len(found) != 1:
        raise InputError(
            f"{table.path} has no column {name!r}, but {table.columns[:20]}. Spell it as the file does."
        )
    return found[0]


def _columns(table: Table, names: Sequence[str]) -> dict[str, list[str]]:
    spellings = {name: _spelt(table, name) for name in names}
    return {name: [text_in(row[spelt]) for row in table.rows] for name, spelt in spellings.items()}


def _owners(table: Table, column: str) -> list[str]:
    owners = []
    for place, row in zip(table.places, table.rows, strict=True):
        try:
            owners.append(person_of(row[column]))
        except InputError as error:
            raise InputError(f"{table.path}: {place} {error}") from None
    return owners


def _require_one_order(path: Path, rows: list[Row], names: Collection[str], remedy: str) -> None:
    first = [name for name, _ in rows[0].cells if name in names]
    for place, cells in rows:
        if [name for name, _ in cells if name in names] != first:
            raise InputError(
                f"{path}: {place} has other columns than {rows[0].place}, or another order. Their names are "
                f"published, so no row may decide them. {remedy}"
            )


def _require_header(path: Path, columns: dict[str, list[str]]) -> None:
    """Refuse a header that looks like somebody's row."""
    # A data frame without names numbers its columns from 0.
    is_numbered = list(columns) == list(map(str, range(len(columns))))
    for name, texts in columns.items() if not is_numbered else ():
        if (text := text_in(name)) and (notations_of(text) or text in texts):
            raise InputError(
                f"{path}: the column name {name!r} looks like a cell, so the first line may be somebody's row, and "
                "it would be published. Add a header; or, if it is one, list the names with --columns."
            )
