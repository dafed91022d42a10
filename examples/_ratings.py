"""Reads a ratings file. Blank rows are passed over; any other row is read or stops the run."""

import re
from pathlib import Path

from hushgrad._cli.files import InputError, folded, read_rows

NAMES = {
    "user": ("user", "userid", "user_id", "user id"),
    "item": ("item", "itemid", "item_id", "item id", "movie", "movieid", "movie_id"),
    "rating": ("rating", "score", "stars"),
}


def read_ratings(path, columns, encoding=None):
    """Return the users, the items and the ratings. `columns` maps each of those roles to a name, or None."""
    names = {role: (folded(given),) if given else NAMES[role] for role, given in columns.items()}
    try:
        rows = read_rows(
            Path(path), [name for own in names.values() for name in own], encoding, labelled=False
        )
        found = [checked(row.place, *(cell(row, role, own) for role, own in names.items())) for row in rows]
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return tuple(map(list, zip(*found, strict=True)))


def cell(row, role, names):
    found = [value for name, value in row.cells if folded(name) in names]
    if len(found) != 1:
        raise InputError(
            f"on {row.place}, {len(found) or 'no'} columns could be the {role}, among "
            f"{[name for name, _ in row.cells]}. Name one with --{role}-column."
        )
    return "" if found[0] is None else str(found[0]).strip()


def checked(place, user, item, rating):
    if not (user and item and re.fullmatch(r"[+-]?\d{1,9}([.,]\d*)?", rating)):
        raise InputError(
            f"{place} has user {user!r}, item {item!r} and rating {rating!r}. "
            "Give two ids and a number, or remove the row."
        )
    return user, item, float(rating.replace(",", "."))
