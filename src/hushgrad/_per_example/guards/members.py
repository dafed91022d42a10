"""The guard that keeps a pass from giving the model new parameters, which could be made from private data."""

import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from hushgrad._core.errors import HushgradError
from hushgrad._torch.private import member_tables


@contextmanager
def unchanged_members(modules: Mapping[str, nn.Module]) -> Iterator[None]:
    """Put back any parameter or submodule that the block adds, replaces or removes, and then refuse.

    A submodule may be swapped for one that holds the same tensors, or none, such as a new activation.
    """
    tables = member_tables(modules.values())
    before = [dict(table.items()) for table in tables]
    changed: list[str] = []
    try:
        yield
    finally:
        same = all(itertools.starmap(operator.is_, itertools.zip_longest(_values(tables), _values(before))))
        if not same:
            for index, (table, old) in enumerate(zip(tables, before, strict=True)):
                new = dict(table.items())
                if names := [name for name in new | old if _held(new.get(name)) != _held(old.get(name))]:
                    changed += [f"{list(modules)[index // 2]}.{name}".lstrip(".") for name in names]
                    table.clear()
                    table.update(old)
    if changed:
        raise HushgradError(
            f"The pass adds, replaces or removes {changed[0]!r}, which could carry data into the model without "
            "noise. Finish building the model first: run it once on a public input, and then build the optimizer."
        )


def _values(tables: Sequence[Mapping[str, Any]]) -> Iterator[object]:
    return itertools.chain.from_iterable(map(operator.methodcaller("values"), tables))


def _held(member: object) -> set[int]:
    """The ids of the tensors in a parameter or a submodule."""
    if isinstance(member, nn.Module):
        return set(map(id, (*member.parameters(), *member.buffers())))
    return set() if member is None else {id(member)}
