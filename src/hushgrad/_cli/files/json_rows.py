"""Reads JSON Lines, and the ways in which one JSON value holds a table."""

import json
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from hushgrad._cli.files.row import DEEPEST, InputError, Row, check_length, checked_row, folded


class _Object(dict[str, Any]):
    """A JSON object that keeps its pairs, as a dict alone has only the last value of a repeated key."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


def from_json(lines: list[str], names: Collection[str], is_json_lines: bool) -> list[Row]:
    """The rows. `is_json_lines` says that the file is meant to have an object on each line."""
    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    first = filled[0][1].strip()
    is_whole = first.endswith("}") or (is_json_lines and not first.endswith(("{", "[")))
    if len(filled) > 1 and is_whole and not first.startswith("["):
        for number, line in filled:
            check_length(f"line {number}", len(line))
        return [_row(f"line {number}", _parsed(line, number)) for number, line in filled]
    value = _parsed("\n".join(lines), 1)
    entries = _entries(value, names, is_json_lines) if isinstance(value, _Object) else value
    if not isinstance(entries, list):
        return [_row(f"line {filled[0][0]}", value)]
    return [_row(f"entry {number}", entry) for number, entry in enumerate(entries, 1)]


def _parsed(source: str, line: int) -> Any:
    """Parse JSON that begins on `line`. pandas would turn large ids into floats, and name no line in an error."""
    try:
        return json.loads(source, object_pairs_hook=_Object)
    except RecursionError:
        raise InputError(f"line {line} is nested more than {DEEPEST} levels deep. Flatten it.") from None
    except ValueError as error:
        raise InputError(
            f"line {line + getattr(error, 'lineno', 1) - 1} is not JSON ({getattr(error, 'msg', 'a huge number')}). "
            "Give one object on each line, or one array of objects."
        ) from None


def _row(place: str, entry: object) -> Row:
    if not isinstance(entry, _Object):
        raise InputError(f"{place} is not a JSON object. Give one object for each example.")
    return checked_row(place, entry.pairs)


def _entries(whole: _Object, names: Collection[str], is_json_lines: bool) -> list[Any] | None:
    """The rows in a file that is one object, or None if that object is itself a row."""
    values = [value for _, value in whole.pairs]
    if values and all(isinstance(value, _Object) for value in values):
        is_by_row = all(key.isdigit() for key in whole) or (
            _has_name(values[0], names) and not _has_name(whole, names)
        )
        return values if is_by_row else _transposed([(name, cells.pairs) for name, cells in whole.pairs])
    if _is_list_of(whole.get("data"), list) and isinstance(whole.get("columns"), list):
        if any(len(cells) != len(whole["columns"]) for cells in whole["data"]):
            raise InputError('a row of its "data" does not have a cell for each of its "columns". Mend it.')
        return [_Object(list(zip(map(str, whole["columns"]), cells, strict=True))) for cells in whole["data"]]
    if any(isinstance(value, str) or _is_chat(value) for key, value in whole.pairs if folded(key) in names):
        return None
    if wrapped := [key for key, value in whole.pairs if _is_list_of(value, dict) and not _is_chat(value)]:
        if len(wrapped) > 1:
            raise InputError(
                f"it holds several lists of rows: {wrapped[:20]}. Save one as a file of its own."
            )
        return list(whole[wrapped[0]])
    if not is_json_lines and all(isinstance(value, list) for value in values):
        if len(set(map(len, values))) > 1:
            raise InputError("it holds columns of different lengths. Give each a cell for every row.")
        return _transposed([(name, list(enumerate(cells))) for name, cells in whole.pairs])
    return None


def _transposed(columns: list[tuple[str, list[tuple[Any, Any]]]]) -> list[_Object]:
    """The rows of a table that is stored by columns, each a list of (the row's key, the cell)."""
    rows = defaultdict(list)
    for name, cells in columns:
        if len(dict(cells)) < len(cells):
            raise InputError(
                f"its column {name!r} has two rows with one key. Give each row a key of its own."
            )
        for key, cell in cells:
            rows[key].append((name, cell))
    return list(map(_Object, rows.values()))


def _has_name(keys: Collection[str], names: Collection[str]) -> bool:
    return any(folded(key) in names for key in keys)


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], kind)


def _is_chat(value: Any) -> bool:
    return _is_list_of(value, dict) and any(
        turn <= set(map(folded, value[0])) for turn in ({"role", "content"}, {"from", "value"})
    )
