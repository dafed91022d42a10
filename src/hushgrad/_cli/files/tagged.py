"""Reads a file in CoNLL's form: a word and its tag on each line, and a blank line after each sentence."""

import itertools
import re

from hushgrad._cli.files.row import InputError, Row

_TAG = re.compile(r"O|[BIESLU]-\S+")
_LOOKED_AT = 200  # lines


def is_tagged(lines: list[str]) -> bool:
    """Whether the first lines each end in a tag such as B-PER or O."""
    first = [line.split() for line in itertools.islice(filter(str.strip, lines), _LOOKED_AT)]
    return bool(first) and all(len(fields) > 1 and _TAG.fullmatch(fields[-1]) for fields in first)


def read_tagged(lines: list[str]) -> list[Row]:
    """A row for each sentence. A line's first field is the word, and its last the tag."""
    rows = []
    for is_filled, group in itertools.groupby(enumerate(lines, 1), lambda pair: bool(pair[1].strip())):
        numbered = {number: line.split() for number, line in group if not line.startswith("-DOCSTART-")}
        if not (is_filled and numbered):
            continue
        for number, fields in numbered.items():
            if len(fields) < 2 or not _TAG.fullmatch(fields[-1]):
                raise InputError(f"line {number} is not a word and a tag, as the first lines are. Mend it.")
        words, tags = ([fields[at] for fields in numbered.values()] for at in (0, -1))
        rows.append(Row(f"line {min(numbered)}", [("tokens", words), ("tags", tags)]))
    return rows
