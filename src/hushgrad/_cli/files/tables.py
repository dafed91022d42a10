"""Reads CSV and TSV."""

import csv
import re
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from hushgrad._cli.files.row import LONGEST_LINE, InputError, Row, check_length, folded

_MOST_TITLE_LINES = 20
_LOOKED_AT = 1000


def find_header(
    filled: list[tuple[int, str]], names: Collection[str], is_table: bool
) -> tuple[int, str] | None:
    """The header's line number and delimiter, if there is one.

    One known name among several cells makes the first line a header, though in a text file only with tabs. Below a
    title it takes two.
    """
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    filled = [(number, line) for number, line in filled if line.strip(",;\t| ")]
    most = _MOST_TITLE_LINES if is_table else 1

    def known(line: str, delimiter: str) -> tuple[int, int]:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        return len(set(map(folded, cells)) & set(names)), len(cells)

    best = [(n, line, max(",;\t|", key=lambda d: known(line, d))) for n, line in filled[:most]]
    for number, line, delimiter in best:
        count, cells = known(line, delimiter)
        is_first = number == filled[0][0] and (is_table or delimiter == "\t")
        if count >= 2 or (is_first and count and cells > 1):
            return number, delimiter
    return (best[0][0], best[0][2]) if best and is_table else None


def require_no_table(lines: list[str]) -> None:
    """Refuse lines that look like a table: read as plain text, its names and numbers would be learnt too."""
    for delimiter in "\t,;|":
        # In prose a space follows a comma or a semicolon, and numbers hold commas.
        mark = re.compile(
            r"\S *\t" if delimiter == "\t" else rf"(?<!\d)[{delimiter}]\S|\d[{delimiter}](?!\d{{3}}\b)\S"
        )
        if 2 * sum(bool(mark.search(line.strip())) for line in lines[:_LOOKED_AT]) > max(
            2, len(lines[:_LOOKED_AT])
        ):
            raise InputError(
                f"most of its lines have cells with {delimiter!r} between them, as a table has. Save it as .csv or "
                ".tsv with a header, and name the column with --text-column. If the lines are plain text, save them "
                "as JSON Lines."
            )


def from_table(path: Path, lines: list[str], start: int, delimiter: str) -> Iterator[Row]:
    if any(line.strip(f" {delimiter}") for line in lines[: start - 1]):
        print(f"{path}: passed over what is above the header on line {start}.", file=sys.stderr)
    (_, header), *rows = _unambiguous(lines, start, delimiter)
    named = max((place for place, name in enumerate(header, 1) if name.strip()), default=0)
    names = list(map(folded, header[:named]))
    # In prose a space follows a comma, and between cells none does, unless the header has one too.
    border = re.compile(re.escape(delimiter) + ("" if f"{delimiter} " in lines[start - 1] else "(?! )"))
    for line, cells in rows:
        if not any(map(str.strip, cells)):
            continue
        if len(cells) < named or any(map(str.strip, cells[named:])):
            raise _misfit(line, len(cells), named, delimiter)
        if len(cells[0]) < 200 and list(map(folded, cells[:named])) == names:
            print(f"{path}: passed over a repeat of the header on line {line}.", file=sys.stderr)
            continue
        check_length(f"the row from line {line}", sum(map(len, cells)))
        spanned = "".join(cells).count("\n") + 1
        if min(spanned, named) > 1 and all(
            len(border.findall(text)) >= named - 1 for text in lines[line - 1 : line - 1 + spanned]
        ):
            print(
                f"{path}: the quoted text from line {line} holds lines that look like rows, and is read as one "
                "example. If they are rows, remove the stray quotes.",
                file=sys.stderr,
            )
        yield Row(f"line {line}", list(zip(header[:named], cells, strict=False)))


def _unambiguous(lines: list[str], start: int, delimiter: str) -> list[tuple[int, list[str]]]:
    """The rows, unless they depend on whether quotes enclose cells.

    Spreadsheets quote cells, and many scripts do not, so each line is also read by itself. Where both readings work
    they must agree, so that no row decides how another is read.
    """
    # A space after a delimiter belongs to the cell, unless the header has one after each, as in "text, label".
    _, *later_names = lines[start - 1].rstrip(f" {delimiter}").split(delimiter)
    is_spaced = bool(later_names) and all(name.startswith(" ") for name in later_names)
    dialect = {"delimiter": delimiter, "skipinitialspace": is_spaced}
    try:
        rows = _split(lines, start, dialect)
    except InputError:
        if delimiter != "\t":
            raise
        return _line_by_line(lines, start, dialect)
    quoted, alone = (
        [cells for _, cells in reading if any(cells)]
        for reading in (rows, _line_by_line(lines, start, dialect))
    )
    if len(quoted) != len(alone) and len(widths := set(map(len, alone[1:]))) == 1 and widths != {1}:
        raise InputError(
            f"it has {len(quoted) - 1} rows if quotes enclose cells, and {len(alone) - 1} if they are part of the "
            "text. Remove any stray quotes, or save it as JSON Lines."
        )
    return rows


def _line_by_line(lines: list[str], start: int, dialect: dict[str, Any]) -> list[tuple[int, list[str]]]:
    """Where a line's quotes do not enclose its cells, they are part of the text."""

    def cells(line: str) -> list[str]:
        try:
            return next(csv.reader([line], strict=True, **dialect), [])
        except csv.Error:
            return next(csv.reader([line], quoting=csv.QUOTE_NONE, **dialect))

    return [(number, cells(line)) for number, line in enumerate(lines[start - 1 :], start)]


def _split(lines: list[str], start: int, dialect: dict[str, Any]) -> list[tuple[int, list[str]]]:
    """Each row from the header on, with the line on which it begins.

    pandas would mend a stray quote in silence, and fill every row up to the width of the header's trailing commas.
    """
    reader = csv.reader((f"{line}\n" for line in lines[start - 1 :]), strict=True, **dialect)
    rows, line = [], start
    try:
        for cells in reader:
            rows.append((line, cells))
            line = start + reader.line_num
    except csv.Error as cause:
        raise InputError(
            f"the row from line {line} has a stray quote ({cause}). Inside quotes, write it twice."
        ) from None
    return rows


def _misfit(line: int, found: int, wanted: int, delimiter: str) -> InputError:
    return InputError(
        f"line {line} has {found} cells and the header has {wanted}. Give every row all its cells, and put a text "
        f"that holds {delimiter!r} in double quotes."
    )
