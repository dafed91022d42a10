"""Items of unequal length, and collate_fns for them: some keep the examples apart, and some do not."""

import collections
import dataclasses
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence


def make_items(lengths, seed=0):
    draw = torch.Generator().manual_seed(seed)
    return [
        {
            "ids": torch.randint(1, 1000, (length,), generator=draw),
            "x": torch.rand(4, generator=draw, dtype=torch.float64),
            "y": int(torch.randint(10**6, (), generator=draw)),
            "name": f"item {index}",
        }
        for index, length in enumerate(lengths)
    ]


def column(items, key):
    return [item[key] for item in items]


def xs(items):
    return torch.stack(column(items, "x"))


def padded(items, value=0, side="right"):
    return pad_sequence(column(items, "ids"), True, value, side)


def lengths(items):
    return torch.tensor([len(item["ids"]) for item in items])


def flat(items, last):
    return torch.cat(column(items, "ids")), F.pad(lengths(items).cumsum(0), (1, 0 if last else -1))


def to_multiple(items):
    ids = padded(items, 0, "left")
    return F.pad(ids, (-ids.shape[1] % 4, 0))


def squares(items):
    most = int(lengths(items).max())
    grids = [torch.outer(ids, ids)[:, 1:] for ids in column(items, "ids")]
    return torch.stack([F.pad(one, (0, most - len(one), most - len(one), 0), value=-1) for one in grids])


def by_length(items):
    order = lengths(items).flip(0).argsort(descending=True, stable=True)
    items = [items[-1 - place] for place in order]
    return padded(items), xs(items), column(items, "name")


def with_the_way_back(items):
    order = lengths(items).argsort(descending=True, stable=True)
    return padded(items)[order], order.argsort()


def graph(items):
    starts, ranges = flat(items, False)[1], [torch.arange(count) for count in lengths(items)]
    edges = [torch.stack([nodes, nodes.roll(1)]) + start for nodes, start in zip(ranges, starts, strict=True)]
    return flat(items, False)[0], torch.cat(edges, 1), torch.repeat_interleave(lengths(items))


def with_length(items):
    ids = padded(items)
    most = ids.shape[1]
    return (
        ids,
        most,
        torch.ones(most, most).tril(),
        torch.arange(most)[None],
        torch.arange(most).expand_as(ids),
    )


def masked(items, side="right", generator=None):
    ids = padded(items, 0, side)
    hidden = (torch.rand(ids.shape, generator=generator) < 0.2) & (ids > 0)
    return ids.masked_fill(hidden, 1000), ids.masked_fill(~hidden, -100)


def cropped(items, side="right"):
    cut = [{"ids": ids[random.randrange(len(ids)) :]} for ids in column(items, "ids")]
    return padded(cut, -1, side), padded(cut, 0, side) > 0, lengths(cut), xs(items)


class Plain:
    def __init__(self, items):
        self.ids, self.y, self.owner = padded(items), column(items, "y"), self


Record = dataclasses.make_dataclass("Record", ["ids", "x"], frozen=True, slots=True)
Pair = collections.namedtuple("Pair", "ids x")

HONEST = {
    "dict": lambda items: {"ids": padded(items), "mask": padded(items) > 0, "x": xs(items).bfloat16()},
    "user dict": lambda items: collections.UserDict(ids=padded(items, -100, "left")),
    "dataclass": lambda items: Record(padded(items), xs(items)),
    "named tuple": lambda items: Pair(padded(items), xs(items).to_sparse()),
    "object": Plain,
    "sequence first": lambda items: pad_sequence(column(items, "ids")),
    "NaN": lambda items: pad_sequence([ids.double() for ids in column(items, "ids")], True, torch.nan),
    "multiple": to_multiple,
    "two dimensions": squares,
    "sorted": by_length,
    "way back": with_the_way_back,
    "shuffled": lambda items: padded(random.sample(items, len(items))),
    "offsets": lambda items: flat(items, False),
    "last offset": lambda items: flat(items, True),
    "graph": graph,
    "two views": lambda items: torch.cat([xs(items), -xs(items)]),
    "columns": lambda items: (column(items, "name"), tuple(column(items, "y")), column(items, "ids")),
    "items": list,
    "lists": lambda items: padded(items).tolist(),
    "numpy": lambda items: (padded(items).numpy(), np.array(column(items, "name"))),
    "constants": lambda items: (xs(items), "train", None, 0.5, torch.eye(3), torch.float32, len(items)),
    "length": with_length,
    "shifted": lambda items: (padded(items)[:, :-1], padded(items)[:, 1:]),
    "squeezed": lambda items: xs(items)[:, :1].squeeze(),
    "product": lambda items: xs(items).float() @ torch.linspace(-1, 1, 4 * 64).view(4, 64),
}
RANDOM = {
    "masked": masked,
    "random length": cropped,
    "random length on the left": lambda items: cropped(items, "left"),
    "masked on the left": lambda items: masked(items, "left"),
    "own generator": lambda items, generator=torch.Generator(): masked(items, generator=generator),  # noqa: B008
    "noise": lambda items: xs(items).numpy() + 0.01 * np.random.randn(len(items), 4),
    "crop": lambda items: torch.stack([x[(at := random.randrange(3)) : at + 2] for x in column(items, "x")]),
    "noisy views": lambda items: torch.cat([xs(items) + torch.randn(len(items), 4) for _ in range(2)]),
}


def mixup(x):
    share = random.uniform(0.2, 0.8)
    return share * x + (1 - share) * x.roll(1, 0)


MIXING = {
    "centred": lambda items: xs(items) - xs(items).mean(0),
    "scaled": lambda items: xs(items) / xs(items).max(),
    "mixup": lambda items: mixup(xs(items)),
    "mixup and noise": lambda items: mixup(xs(items)) + torch.randn(len(items), 4),
    "other labels": lambda items: (xs(items), torch.tensor(column(items, "y")).roll(1)),
    "dropped": lambda items: xs(items[:-1] or items),
    "repeated": lambda items: xs([items[0], *items[:-1]]),
    "truncated": lambda items: padded(items)[:, : lengths(items).min()],
    "padded with the least": lambda items: padded(items, min(column(items, "y"))),
    "padded with the longest": lambda items: torch.where(
        padded(items) > 0, padded(items), padded(items)[lengths(items).argmax()]
    ),
    "count": lambda items: (padded(items), sum(column(items, "y"))),
    "rank": lambda items: (xs(items), xs(items)[:, 0] > xs(items)[:, 0].median()),
    "needs company": lambda items: (xs(items), items[1]["x"]),
}
