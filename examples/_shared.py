"""What the examples have in common. They read files as `hushgrad finetune` does."""

import argparse
import math
import sys
from typing import NamedTuple

import hushgrad
from hushgrad._cli.files import InputError, read_examples


class Row(NamedTuple):
    place: str
    text: str
    label: str


def read_labelled(path, args):
    columns = {"text": args.text_column, "label": args.label_column}
    found = read_examples(path, ("classification",), columns, args.encoding)
    return [Row(place, **row) for place, row in zip(found.places, found.rows, strict=True)]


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
    """Return each text's token ids. A long text is cut and never split, so that it stays one example."""
    max_length = min(max_length, tokenizer.model_max_length)
    ids = tokenizer(texts, truncation=True, max_length=max_length)["input_ids"]
    if full := sum(len(row) == max_length for row in ids):
        print(f"{full} of {len(ids)} texts reach {max_length} tokens, and are cut there.", file=sys.stderr)
    return ids


def run(main):
    """Call `main`, and turn a refusal into a one-line error."""
    try:
        main()
    except hushgrad.HushgradError as error:
        sys.exit(f"error: {error}")
