"""What is learnt once from a few fixed items: how `collate_fn` pads, and examples for the engine's checks."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hushgrad._data.padding import Ladder, Padding, bits_for, learn_padding
from hushgrad._data.people import PerPerson
from hushgrad._data.reader import Reader
from hushgrad._data.table import Collated, are_equal, form_of, kept, tables_of
from hushgrad._per_example import probing
from hushgrad._per_example.lockstep.checks import Survey
from hushgrad._per_example.lockstep.stack import can_be_hidden, identity, is_stackable
from hushgrad._torch.devices import to_device
from hushgrad._torch.trees import put_together

_FOR_PADDING, _FOR_CHECKS = 32, 3
_HOST = torch.device("cpu")


def survey_of(reader: Reader, batch_size: int, device: torch.device) -> tuple[Ladder, Survey]:
    """Learn the padding, and make examples for the engine's checks. They are the same for all ranks and samples."""
    indices = _spread(len(reader.dataset), _FOR_CHECKS)
    ladder = ladder_of(reader, batch_size)
    with reader.aside(), probing(nn.Module()):  # with torch's draws held constant
        items = reader.items(indices)
    with probing(nn.Module()):
        alone = [_collated(reader, [item]) for item in items]
        with reader.aside():
            repeats = all(
                are_equal(kept(reader.collate([item])), batch)
                for item, batch in zip(items, alone, strict=True)
            )
        together = None
        # Items of different sizes, say, need never be collated together.
        with suppress(Exception):
            together = partial(_batch, _collated(reader, items), device) if len(items) > 1 else None
    varying = frozenset(
        (table.structure, place)
        for table in tables_of(indices, alone)
        for place, column in enumerate(table.columns)
        if can_be_hidden(column[0]) and len(set(map(identity, column))) > 1
    )
    ladder = replace(ladder, varying=varying)
    stacks = [
        ladder.buckets(tables_of([index], [batch])[0], pads=False)[0].padded
        for index, batch in zip(indices, alone, strict=True)
    ]
    return ladder, Survey(stacks, together, repeats)


def _spread(size: int, count: int) -> list[int]:
    return list(dict.fromkeys(np.linspace(0, size - 1, count).astype(int).tolist()))


def _collated(reader: Reader, items: list[Any]) -> Collated:
    """Collate `items` from fixed generators, so that the first meets the same random draws alone as in company."""
    with reader.aside():
        return kept(reader.collate(items))


def _batch(collated: Collated, device: torch.device) -> Any:
    return to_device(put_together(*kept(put_together(*collated))), device)


def ladder_of(reader: Reader, batch_size: int) -> Ladder:
    with reader.aside(), probing(nn.Module()):
        return _ladder(reader, batch_size)


def _ladder(reader: Reader, batch_size: int) -> Ladder:
    rows = reader.rows
    people = reader.dataset if isinstance(reader.dataset, PerPerson) else None
    if rows.collate_fn is None and people is None:
        return Ladder(bits_for(batch_size))
    items = rows.items(_spread(len(rows.dataset), _FOR_PADDING if rows.collate_fn else 1))

    def tensors(some: list[int]) -> list[Tensor]:
        try:
            return list(filter(is_stackable, _collated(rows, [items[item] for item in some])[1]))
        except Exception:
            if len(some) == 1:
                raise
            return []

    first, paddings = tensors([0]), learn_padding(tensors, len(items))
    # A flat tensor has offsets, which cannot be repeated.
    if people is None or any(padding.is_flat for padding in paddings.values()):
        people = None
    else:  # each row's share of its person's loss comes last
        paddings[len(first)] = Padding(rows_dim=1, repeats=False)
    if rows is not reader:
        first.append(torch.zeros(1, 1, dtype=torch.float64, device=_HOST))
    return Ladder(bits_for(batch_size), form_of(first), paddings, None if people is None else people.max_rows)
