"""Reads a file's rows. Blank rows are skipped. Any other is read, or named in a notice, or stops the run."""

import glob
import re
import sys
from collections.abc import Collection
from pathlib import Path

from hushgrad._cli.files import arrow
from hushgrad._cli.files.cells import label_of
from hushgrad._cli.files.json_rows import from_json
from hushgrad._cli.files.row import LARGEST_FILE, InputError, Row, Table, check_length
from hushgrad._cli.files.tables import find_header, from_table, require_no_table

PACKED = (".xlsx", ".xls", ".ods", ".numbers", ".zip", ".gz", ".bz2", ".xz", ".zst")
_TABLES, _JSON_LINES = (".csv", ".tsv"), (".jsonl", ".ndjson")
_LABEL_THEN_TEXT = re.compile(r"\s*(?:__label__(\S+)|([+-]?\d+))\s+(?!__label__)(\S[^\t]*)")
# What tells one shard's name from another's: a number, a hash or a UUID.
_SERIAL = re.compile(r"(?<![a-z])[0-9a-f][0-9a-f-]{7,}(?![a-z])|\d+")


def read_table(path: Path, encoding: str | None = None, names: Collection[str] = ()) -> Table:
    """The rows that `read_rows` gives, each with every column. Errors name the file."""
    try:
        rows = read_rows(path, names, encoding, labelled=False)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return Table.of(path, rows)


def read_rows(
    path: Path, names: Collection[str], encoding: str | None = None, *, labelled: bool = True
) -> list[Row]:
    """The rows of a file, or of the shards that a folder holds or a pattern matches. Errors do not name `path`.

    Args:
        names: the folded names by which a header is known.
        labelled: whether a text file's lines may be a label, a space and the text.
    """
    rows: list[Row] = []
    try:
        files = files_of(path)
        if sum(file.stat().st_size for file in files) > LARGEST_FILE:
            raise InputError(f"it has more than {LARGEST_FILE >> 30} GiB. Give a part of it.")
        for file in files:
            shard = "" if file == path else f"{file}, "
            try:
                found = _from_file(file, names, encoding, labelled, len(files))
                if rows and found and not dict(rows[0].cells).keys() & dict(found[0].cells).keys():
                    raise InputError(f"it has no column of {rows[0].place}. Give every file the same header.")
            except InputError as error:
                raise InputError(f"{shard}{error}") from None
            rows += [Row(shard + place, cells) for place, cells in found] if shard else found
    except OSError as error:
        raise InputError(f"{error.strerror or error}. Give the path of a readable file.") from None
    if not rows:
        raise InputError("it is empty, and holds no examples. Give a file with at least one row.")
    return rows


def files_of(path: Path) -> list[Path]:
    """The file itself; or the files that a pattern matches, or a folder's shards, in the order of their names."""
    if path.is_dir():
        return _shards_in(path)
    if path.exists() or not re.search(r"[*?[]", str(path)):
        return [path]
    matches = map(Path, sorted(glob.glob(str(path.expanduser()), recursive=True)))
    if not (files := [file for file in matches if file.is_file()]):
        raise InputError("no file matches it. Check the pattern.")
    if len(suffixes := {_SERIAL.sub("*", file.suffix.lower()) for file in files}) > 1:
        raise InputError(
            f"it matches files of the kinds {sorted(suffixes)}, which may hold the same rows. Give one kind."
        )
    return files


def _shards_in(folder: Path) -> list[Path]:
    """A folder may hold a test set beside a training set. So it is read only if its files are numbered alike."""
    suffixes = (*_TABLES, *_JSON_LINES, *arrow.SUFFIXES, *PACKED, ".json", ".txt", "")
    entries = [entry for entry in sorted(folder.iterdir()) if not entry.name.startswith((".", "_"))]
    shards = [entry for entry in entries if entry.is_dir() or entry.suffix.lower() in suffixes]
    kinds = {_SERIAL.sub("*", shard.name) + "/*" * shard.is_dir() for shard in shards}
    if len(kinds) != 1 or shards[0].is_dir():
        raise InputError(
            f"it is a folder, but not of numbered shards: it holds {[entry.name for entry in entries[:8]]}. "
            f"Give one file, or a pattern in quotes, such as '{folder / 'train-*'}'."
        )
    if others := [entry.name for entry in entries if entry not in shards]:
        print(f"{folder}: passed over {others[:8]}.", file=sys.stderr)
    return shards


def _from_file(
    file: Path, names: Collection[str], encoding: str | None, labelled: bool, shard_count: int
) -> list[Row]:
    if file.suffix.lower() in PACKED:
        raise InputError("it is a workbook or an archive. Save it as CSV, or unpack it.")
    if file.suffix.lower() in arrow.SUFFIXES:
        return arrow.from_arrow(file, shard_count)
    return _from_text(file, read_lines(file, encoding), names, labelled)


def read_labels(path: Path, encoding: str | None = None) -> list[str]:
    """The labels in a file, one on each line. An error's message is written to follow the option's name."""
    try:
        return [label_of(line) for line in read_lines(path, encoding) if line.strip()]
    except (OSError, InputError) as error:
        cause = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise InputError(
            f"needs two or more names, or a file with one on each line, and {path} is not that: {cause}."
        ) from None


def read_lines(path: Path, encoding: str | None = None) -> list[str]:
    """The lines of a text file, without their ends."""
    encoding = encoding or "utf-8"
    try:
        text = path.read_text(encoding)
    except LookupError:
        raise InputError(f"there is no text encoding called {encoding!r}. Check --encoding.") from None
    except UnicodeError as error:
        line = getattr(error, "object", b"").count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise InputError(
            f"line {line} is not {encoding}. Save the file as UTF-8, or give --encoding: cp1252 for a "
            'spreadsheet\'s "CSV", or utf-16 for its "Unicode text".'
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"line {line} holds NUL bytes. If it is text, give --encoding (such as utf-16-le).")
    # Files that were joined end to end have a byte-order mark at the start of each part.
    return [line.removeprefix("\ufeff") for line in text.removesuffix("\x1a").split("\n")]


def _from_text(path: Path, lines: list[str], names: Collection[str], labelled: bool) -> list[Row]:
    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    if not filled:
        return []
    suffix, start = path.suffix.lower(), "".join(line[:100] for _, line in filled[:3])
    if suffix in (".json", *_JSON_LINES) or re.match(r'\s*(\[\s*)?\{\s*"', start):
        return from_json(lines, names, suffix in _JSON_LINES)
    for number, line in filled:
        check_length(f"line {number}", len(line))
    if header := find_header(filled, names, suffix in _TABLES):
        return list(from_table(path, lines, *header))
    matches = {number: _LABEL_THEN_TEXT.fullmatch(line.rstrip()) for number, line in filled if labelled}
    if 2 * sum(map(bool, matches.values())) < len(filled):
        require_no_table([line for _, line in filled])
        return [Row(f"line {number}", [("text", line)]) for number, line in filled]
    if stray := next((number for number, match in matches.items() if not match), None):
        raise InputError(
            f"line {stray} is not a label, a space and a text, as the other lines are. Mend it; or, if the lines "
            "are plain text, give --task text."
        )
    return [Row(f"line {n}", [("text", m[3]), ("label", m[1] or m[2])]) for n, m in matches.items() if m]
