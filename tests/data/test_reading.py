"""An item is the same whichever others are read or collated with it."""

import collections
import copy
import dataclasses

import pytest
import torch
from support.modules import floats, wavy_loss
from support.oracle import (
    assert_close,
    clipped_sum,
    example_gradients,
    private_sum,
    splitting_bound,
)
from torch import nn


class Centring(list):
    def __getitems__(self, indices):
        rows = torch.stack([self[index] for index in indices])
        return list(rows - rows.mean())


class OneBuffer(list):
    buffer = torch.empty(3).double()

    def __getitem__(self, index):
        return self.buffer.copy_(super().__getitem__(index))


@pytest.mark.parametrize(("dataset", "alone"), [(Centring, lambda x: x - x.mean()), (OneBuffer, lambda x: x)])
def test_a_dataset_cannot_mix_the_rows_of_a_batch(dataset, alone):
    model, items = nn.Linear(3, 2).double(), floats(3)
    gradients = example_gradients(model, wavy_loss, map(alone, items))
    bound = splitting_bound(gradients)
    assert_close(private_sum(model, wavy_loss, dataset(items), bound), clipped_sum(gradients, bound))


@pytest.mark.filterwarnings("ignore:Training uses each")
def test_a_collate_fn_that_pads_in_place_leaves_the_dataset_alone():
    def collate(items):
        longest = max(len(item["ids"]) for item in items)
        for item in items:
            item["ids"] += [0] * (longest - len(item["ids"]))
        return torch.tensor([item["ids"] for item in items])

    model, items = nn.EmbeddingBag(9, 2).double(), [{"ids": list(range(1, end))} for end in (2, 9, 4, 6)]
    before, gradients = copy.deepcopy(items), example_gradients(model, wavy_loss, items, collate)
    bound = splitting_bound(gradients)
    found = private_sum(model, wavy_loss, items, bound, collate_fn=collate, method="loop")
    assert_close(found, clipped_sum(gradients, bound))
    assert items == before


Named = collections.namedtuple("Named", "x")
Boxed = dataclasses.make_dataclass("Boxed", ["x"], frozen=True)


@pytest.mark.parametrize("box", [Named, Boxed])
def test_a_reused_buffer_is_found_within_an_item(box):
    class Boxing(OneBuffer):
        def __getitem__(self, index):
            return box(super().__getitem__(index))

    model, items = nn.Linear(3, 2).double(), floats(3)
    gradients = example_gradients(model, wavy_loss, items)
    bound, collate = splitting_bound(gradients), lambda items: torch.stack([item.x for item in items])
    found = private_sum(model, wavy_loss, Boxing(items), bound, collate_fn=collate)
    assert_close(found, clipped_sum(gradients, bound))
