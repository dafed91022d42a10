"""Helpers that the examples share. Copy this file along with an example."""

import argparse
import csv
import math
import sys
from contextlib import contextmanager
from typing import NamedTuple

import hushgrad


class InputError(Exception):
    """A file or an option that the example cannot use."""


class Row(NamedTuple):
    line: int
    text: str
    label: str


@contextmanager
def opened(path, encoding):
    """Open a text file, and name it in any error from reading it."""
    try:
        # utf-8-sig is UTF-8 that skips the byte-order mark which spreadsheets write.
        with open(path, encoding=encoding or "utf-8-sig") as file:
            yield file
    except (UnicodeError, LookupError) as error:
        raise InputError(f"{path}: {error}. Check --encoding.") from None
    except (OSError, csv.Error) as error:
        raise InputError(f"{path} cannot be read: {error}.") from None


def read_csv(path, columns, encoding=None):
    """Return (line number, *cells of `columns`) for each row of a CSV file with a header."""
    rows = []
    with opened(path, encoding) as file:
        reader = csv.DictReader(file, strict=True)
        header = reader.fieldnames or []
        if any(header.count(name) != 1 for name in columns):
            raise InputError(
                f"{path} must be a CSV file whose header has each of {columns} once, but it has {header}."
            )
        for row in reader:
            if None in row or None in row.values():
                raise InputError(
                    f"{path}: line {reader.line_num} does not have the header's {len(header)} cells."
                )
            cells = [row[name].strip() for name in columns]
            if "" in cells:
                raise InputError(f"{path}: line {reader.line_num} has no {columns[cells.index('')]}.")
            rows.append((reader.line_num, *cells))
    if not rows:
        raise InputError(f"{path} has no rows.")
    return rows


def read_labelled(path, args):
    return [Row(*row) for row in read_csv(path, [args.text_column, args.label_column], args.encoding)]


def positive(kind):
    """Return an argparse type for finite numbers above zero."""

    def number(text):
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not a finite number above 0")
        return kind(text)

    return number


def load_pretrained(auto_class, name, **options):
    try:
        return auto_class.from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        raise InputError(f"--model {name} did not load: {str(error).splitlines()[0]}") from None


def tokenize(tokenizer, texts, max_length):
    """Return each text's token ids. A long text is truncated and never split, so that it stays one example."""
    max_length = min(max_length, tokenizer.model_max_length)
    ids = tokenizer(texts, truncation=True, max_length=max_length)["input_ids"]
    if full := sum(len(row) == max_length for row in ids):
        print(f"{full} of {len(ids)} texts reach the limit of {max_length} tokens.", file=sys.stderr)
    return ids


def run(main):
    """Call `main`, and turn a refusal into a one-line error."""
    try:
        main()
    except (InputError, hushgrad.HushgradError) as error:
        sys.exit(f"error: {error}")
