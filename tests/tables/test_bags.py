"""`nn.EmbeddingBag` in every calling form, read directly and through fetched rows."""

import itertools

import pytest
import torch
from support.modules import Net
from support.oracle import assert_step_is_exact, full_batch_trainer
from torch import nn

import hushgrad

BAGS = [[1, 4, 2], [3] * 20, [], [0, 0], [5, 0, 5, 1], [6]]


def with_offsets(last):
    def collate(items):
        ends = torch.tensor([0, *(len(ids) for ids, _, _ in items)]).cumsum(0)
        ids, weights, targets = (torch.cat(part) for part in zip(*items, strict=True))
        return ids, ends if last else ends[:-1], weights, targets

    return collate


def as_matrix(items):
    ids, weights, targets = (torch.stack(part) for part in zip(*items, strict=True))
    return ids, None, weights, targets[:, 0]


def bag_items(bags):
    return [
        (torch.tensor(ids).long(), torch.randn(len(ids)).double(), torch.randn(1).double()) for ids in bags
    ]


def loss_fn(model, batch):
    return (model(batch).sum(1) - batch[3]).square()


def bag_model(weighted=False, **options):
    def run(m, batch):
        return m.head(m.table(batch[0], batch[1], batch[2] if weighted else None))

    return Net(run, table=nn.EmbeddingBag(7, 3, **options), head=nn.Linear(3, 2)).double()


@pytest.mark.parametrize("route", ["direct", "fetched", "loop"])
@pytest.mark.parametrize("padding_idx", [None, -2])
@pytest.mark.parametrize("form", ["2-D", "offsets", "last offset"])
@pytest.mark.parametrize("mode", ["sum", "weighted", "sparse", "mean", "max"])
@pytest.mark.quick_every(3)
def test_equals_the_loop(mode, form, padding_idx, route):
    model = bag_model(
        mode == "weighted",
        mode=mode if mode in ("mean", "max") else "sum",
        sparse=mode == "sparse",
        include_last_offset=form == "last offset",
        padding_idx=padding_idx,
    )
    even = [list(itertools.islice(itertools.cycle(bag or [0]), 4)) for bag in BAGS]
    assert_step_is_exact(
        model,
        loss_fn,
        bag_items(even if form == "2-D" else BAGS),
        collate_fn=as_matrix if form == "2-D" else with_offsets(form == "last offset"),
        pipeline=None
        if route == "direct"
        else hushgrad.SemiSync({model.table: lambda b: b[0]}, start_batch=9),
        method="loop" if route == "loop" else "auto",
    )


@pytest.mark.parametrize("order", ["by example", "by feature"])
def test_several_bags_for_each_example_and_a_tied_head(order):
    def run(m, ids):
        bags = m.table((ids if order == "by example" else ids.transpose(0, 1)).flatten(0, 1))
        bags = bags.view(len(ids), 2, 3) if order == "by example" else bags.view(2, -1, 3).transpose(0, 1)
        return bags.tanh() @ m.table.weight.T

    model = Net(run, table=nn.EmbeddingBag(40, 3)).double()
    assert_step_is_exact(
        model, lambda m, x: m(x).sin().sum((1, 2)), list(torch.randint(40, (5, 2, 4))), method="ghost"
    )


def test_what_is_kept_does_not_grow_with_the_table():
    def kept(rows):
        model = nn.EmbeddingBag(rows, 4)
        result = hushgrad.verify(model, lambda m, x: m(x).sin().sum(1), list(torch.arange(12).view(4, 3)))
        assert result and result.fast
        return result.parameters["weight"].kept_bytes

    assert kept(12) == kept(200_000)


@pytest.mark.parametrize("piped", [False, True])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda ids, offsets: (ids.where(ids != 6, 9), offsets), "id 9, out of range"),
        (lambda ids, offsets: (ids - 1, offsets), "id -1, out of range"),
        (lambda ids, offsets: (ids.float(), offsets), "int64"),
        (lambda ids, offsets: (ids, offsets + 1), "malformed offsets"),
        (lambda ids, offsets: (ids, torch.cat([offsets, offsets + 99])), "malformed offsets"),
        (lambda ids, offsets: (ids, torch.cat([offsets, offsets + 1, offsets])), "malformed offsets"),
        (lambda ids, offsets: (ids, None), "malformed offsets"),
    ],
)
def test_bad_lookups_are_refused(spoil, message, piped):
    def spoilt(batch):
        ids, offsets, *rest = batch
        return *spoil(ids, offsets), *rest

    model = bag_model()
    pipeline = hushgrad.SemiSync({model.table: lambda batch: spoilt(batch)[0]}) if piped else None
    options = {"collate_fn": with_offsets(False), "pipeline": pipeline}
    trainer = full_batch_trainer(
        model, lambda m, batch: loss_fn(m, spoilt(batch)), bag_items(BAGS), **options
    )
    with pytest.raises(hushgrad.HushgradError, match=f"'table.*{message}"):
        trainer.step()
    assert trainer.steps_taken == 0 and type(model.table.weight) is nn.Parameter
