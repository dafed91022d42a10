"""Each row of a batch is its item collated alone, and padding."""

import functools
import random

import pytest
import torch
from support.collators import HONEST, MIXING, RANDOM, column, cropped, make_items, masked, padded
from torch.nn.utils.rnn import pad_sequence

from hushgrad._data import Padding, RowCheck


def checker(collate):
    return functools.partial(RowCheck(), collate)


def batches(seed, count=6, smallest=1):
    rng = random.Random(seed)
    for number in range(count):
        yield make_items([rng.randint(2, 9) for _ in range(rng.randint(smallest, 9))], 100 * seed + number)


@pytest.mark.parametrize("name", HONEST | RANDOM)
def test_a_collate_fn_that_keeps_examples_apart_has_no_fault(name):
    for seed in range(2):
        check = checker((HONEST | RANDOM)[name])
        for items in batches(seed):
            checked = check(items)
            assert checked.fault is None and checked.arrangement


@pytest.mark.parametrize("name", MIXING)
def test_mixing_is_found_in_the_first_batch(name):
    fault = checker(MIXING[name])(make_items([3, 8, 5, 2, 6, 4])).fault
    assert "collate_fn" in fault.text and fault.remedy.name == "UNMIX_COLLATE"


@pytest.mark.parametrize("seed", range(30))
def test_one_value_that_moves_with_another_item_is_found_at_any_step(seed):
    """Of some leaves in random forms, one gets a single wrong value, in its rows or their padding, in one batch."""
    rng = random.Random(seed)
    names = ["sequence first", "multiple", "two dimensions", "offsets", "last offset", "two views", "shifted"]
    names, planted = rng.sample(names, 3), rng.randrange(4)
    every = list(batches(seed, 4, smallest=4))

    def collate(items):
        batch = {name: HONEST[name](items) for name in names}
        if column(items, "y") == column(every[planted], "y"):
            leaf = batch[names[0]][0] if isinstance(batch[names[0]], tuple) else batch[names[0]]
            leaf[tuple(rng.randrange(size) for size in leaf.shape)] += 1
        return batch

    check = checker(collate)
    assert [check(items).fault for items in every[:planted]] == [None] * planted
    assert f"batch[{names[0]!r}]" in check(every[planted]).fault.text


def test_the_value_of_the_padding_is_remembered():
    check = checker(lambda items: padded(items, max(column(items, "y"))))
    assert check(make_items([2, 6], 0)).fault is None
    assert "is padded with values that depend" in check(make_items([2, 6], 1)).fault.text


def test_padding_with_a_float_of_the_only_other_item_is_found_at_once():
    collate = lambda items: pad_sequence(items, True, float(torch.cat(items).min()))  # noqa: E731
    assert "is padded with" in checker(collate)([torch.ones(2), -torch.ones(5)]).fault.text


@pytest.mark.parametrize("side", ["left", "right"])
def test_random_leaves_are_those_of_the_items_alone(side):
    alone = {}

    def collate(items):
        ids, labels = masked(items, side)
        if len(items) == 1:
            alone.setdefault(items[0]["y"], (ids[0], labels[0]))
        return ids, labels

    check = checker(collate)
    for items in batches(0, 12, smallest=3):
        ids, labels = check(items).batch
        own = [alone[item["y"]] for item in items]
        assert torch.equal(ids, pad_sequence([one[0] for one in own], True, 0, side))
        assert torch.equal(labels, pad_sequence([one[1] for one in own], True, -100, side))


def test_leaves_of_random_length_fit_each_other():
    check = checker(lambda items: cropped(items, "left"))
    for items in batches(0, smallest=3):
        ids, mask, lengths, _ = check(items).batch
        own = [item["ids"][-length:] for item, length in zip(items, lengths, strict=True)]
        assert torch.equal(ids, pad_sequence(own, True, -1, "left")) and torch.equal(mask, ids > 0)


def test_the_arrangement_gives_rows_and_padding():
    def collate(items):
        items = sorted(items, key=lambda item: len(item["ids"]))
        forms = {name: HONEST[name](items) for name in ("sequence first", "two views", "last offset")}
        return forms | {"left": padded(items, 0, "left"), "same": torch.eye(2)}

    arrangement = checker(collate)(make_items([3, 1, 2])).arrangement
    assert arrangement.paddings == {
        ("sequence first",): {0: Padding(3, (1, 2, 3), False)},
        ("left",): {1: Padding(3, (1, 2, 3), True)},
    }
    assert arrangement.rows == {
        ("sequence first",): (1, (0, 1, 2)),
        ("two views",): (0, (0, 1, 2, 0, 1, 2)),
        ("last offset", 0): (0, (0, 1, 1, 2, 2, 2)),
        ("last offset", 1): (0, (0, 0, 1, 2)),
        ("left",): (0, (0, 1, 2)),
        ("same",): None,
    }
