"""Each item is collated alone, and padded by its own length."""

import pytest
import torch
import torch.nn.functional as F
from support.collators import HONEST, RANDOM, column, make_items, padded, xs
from support.modules import Net, floats, wavy_loss
from support.oracle import assert_step_is_exact, full_batch_trainer
from support.paths import pass_sizes, paths
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import hushgrad
from hushgrad._data import MicroBatchLoader, Reader
from hushgrad._data.padding import rung
from hushgrad._data.table import are_equal, kept
from hushgrad._distributed import ParallelStrategy

CPU = torch.device("cpu")


def buckets(items, collate, batch_size=8):
    return (
        MicroBatchLoader(Reader(items, collate), ParallelStrategy(nn.Linear(1, 1)), batch_size, None, 0)
        .all_items()
        .buckets
    )


def test_the_ladder():
    assert sorted({rung(length, 1) for length in range(1, 129)}) == [16, 32, 64, 128]
    assert sorted({rung(length, 2) for length in range(1, 129)}) == [16, 24, 32, 48, 64, 96, 128]
    assert all(rung(n, bits) > n or n in (64, 128, 256) for n in range(300) for bits in (1, 2, 3))


@pytest.mark.parametrize("name", sorted(HONEST.keys() - {"items"}))
def test_an_unpadded_example_is_its_item_collated_alone(name):
    items = make_items([3, 8, 5, 2, 20, 3, 17])
    stacks = [stack for bucket in buckets(items, HONEST[name]) for stack in bucket.unpadded()]
    assert sorted(index for stack in stacks for index in stack.indices) == list(range(7))
    for stack in stacks:
        for row, index in enumerate(stack.indices):
            assert are_equal(kept(stack.alone(row, CPU)), kept(HONEST[name]([items[index]])))


FORMS = {
    "right": (padded, lambda ids, n: F.pad(ids, (0, n))[None]),
    "left": (lambda items: padded(items, -100, "left"), lambda ids, n: F.pad(ids, (n, 0), value=-100)[None]),
    "sequence first": (HONEST["sequence first"], lambda ids, n: F.pad(ids, (0, n))[:, None]),
    "sorted": (lambda items: HONEST["sorted"](items)[0], lambda ids, n: F.pad(ids, (0, n))[None]),
    "two views": (
        lambda items: padded(items * 2, 7),
        lambda ids, n: F.pad(ids, (0, n), value=7).expand(2, -1),
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_the_axis_the_side_and_the_fill_are_learnt(name):
    (collate, expected), items = FORMS[name], make_items([3, 8, 5, 2, 20, 3, 17])
    found = buckets(items, collate)
    assert [len(bucket.padded) for bucket in found] == [2, 5]
    for bucket, length in zip(found, (32, 16), strict=True):
        for row, index in enumerate(bucket.padded.indices):
            ids = items[index]["ids"]
            assert torch.equal(bucket.padded.alone(row, CPU), expected(ids, length - len(ids)))


@pytest.mark.parametrize("side", ["left", "right"])
def test_random_masks_do_not_hide_the_padding(side):
    [bucket] = buckets(make_items([3, 8, 5, 2, 12]), lambda items: RANDOM["masked"](items, side))
    ids, labels = bucket.padded.alone(0, CPU)
    padding = slice(0, 14) if side == "left" else slice(2, 16)
    assert not ids[0, padding].any() and (labels[0, padding] == -100).all() and ids.count_nonzero() == 2


def test_a_fill_that_is_not_constant_is_never_used():
    def collate(items):
        return torch.where(padded(items) > 0, padded(items), torch.arange(padded(items).shape[1]))

    assert all(bucket.rung is None for bucket in buckets(make_items([3, 8, 5]), collate))


def pad(rows):
    return pad_sequence(rows, batch_first=True)


def masked_loss(model, x):
    return (model(x).sin() * (x[..., :1] != 0)).sum((1, 2))


def sequences(*lengths):
    return [torch.randn(length, 3, dtype=torch.float64) for length in lengths]


@pytest.mark.parametrize("workers", [0, 1])
def test_items_of_one_rung_run_together(workers, monkeypatch):
    sizes, items = pass_sizes(monkeypatch), sequences(*(torch.randperm(48) + 1).tolist())
    options = {"collate_fn": pad, "micro_batch_size": 10, "num_workers": workers}
    assert_step_is_exact(nn.Linear(3, 3).double(), masked_loss, items, **options)
    assert sizes == [9, 8, 8, 8, 8, 7]


@pytest.mark.parametrize(
    "start", [torch.Tensor.normal_, torch.Tensor.zero_], ids=["loss", "only the gradient"]
)
def test_where_padding_matters_items_keep_their_own_lengths(start, monkeypatch):
    model, sizes = nn.Linear(3, 3, bias=False).double(), pass_sizes(monkeypatch)
    start(model.weight.data)
    loss_fn = lambda m, x: (m(x).mean(1) + 1).square().sum(1)  # noqa: E731
    mixes = start is torch.Tensor.normal_
    assert_step_is_exact(model, loss_fn, sequences(2, 5, 3, 5, 2), collate_fn=pad, mixes=mixes)
    assert sorted(sizes) == [1, 2, 2]


@pytest.mark.parametrize(
    "lookup",
    [
        lambda ids, table: F.embedding(ids, table),
        lambda ids, table: table[ids],
        lambda ids, table: table[: len(ids)],
    ],
)
def test_a_rung_beyond_the_models_positions_is_not_used(lookup, monkeypatch):
    model = Net(
        lambda m, x: m.a(x + lookup(torch.arange(x.shape[1]), m.w)), a=nn.Linear(3, 3), w=(20, 3)
    ).double()
    sizes = pass_sizes(monkeypatch)
    assert_step_is_exact(model, masked_loss, sequences(2, 18, 20, 5, 18, 9), collate_fn=pad)
    assert sizes == [2, 1, 3]


def test_items_of_different_sizes_need_no_collate_fn():
    assert_step_is_exact(nn.Linear(3, 3).double(), masked_loss, sequences(2, 5, 3, 5, 2))


@pytest.mark.filterwarnings("ignore:Training uses each")
@pytest.mark.parametrize("collate", [None, lambda rows: torch.stack(rows[::-1])])
def test_a_persons_rows_are_filled_up_to_a_power_of_two(collate, monkeypatch):
    counts, sizes = [1, 4, 2, 3, 1, 2, 5], pass_sizes(monkeypatch)
    owners = [person for person, count in enumerate(counts) for _ in range(count)]
    rows, model = torch.stack(floats(3, count=len(owners))), nn.Linear(3, 3).double()
    found = full_batch_trainer(
        model, wavy_loss, hushgrad.PerPerson(rows, owners, max_rows=6), collate_fn=collate
    ).step()
    for person, gradient_norm in zip(rows.split(counts), found.diagnostics.norms, strict=True):
        gradients = torch.autograd.grad(wavy_loss(model, person).mean(), [*model.parameters()])
        assert torch.cat([part.flatten() for part in gradients]).norm() == pytest.approx(gradient_norm)
    assert sizes == [1, 2, 2, 2]


def bags(model, batch):
    ids, offsets = batch
    return wavy_loss(lambda _: model(torch.cat([ids % 7, ids.long() // 200]), offsets), offsets)


def test_flat_ids_of_any_number_run_together(monkeypatch):
    sizes, items = pass_sizes(monkeypatch), make_items([3, 8, 5, 2, 20, 3, 17])
    assert_step_is_exact(
        nn.EmbeddingBag(7, 3).double(), bags, items, collate_fn=HONEST["offsets"], mixes=True
    )
    assert sizes == [7]


def test_people_with_flat_ids_run_by_their_number_of_rows(monkeypatch):
    sizes, people = (
        pass_sizes(monkeypatch),
        hushgrad.PerPerson(make_items([3, 8, 5, 2, 20, 3, 17]), "aaabbbc", max_rows=4),
    )
    loss_fn = lambda m, batch: wavy_loss(lambda _: m(batch[0] % 7, batch[1]), batch[1])  # noqa: E731
    step = full_batch_trainer(nn.EmbeddingBag(7, 3), loss_fn, people, collate_fn=HONEST["offsets"]).step()
    assert sizes == [2, 1] and step.diagnostics.norms.all()


def test_flat_ids_whose_size_is_read_run_by_their_length(monkeypatch):
    def loss_fn(model, batch):
        return wavy_loss(lambda _: model(batch[0] % 7, batch[1]) + 0 * len(batch[0]), batch[1])

    sizes, items = pass_sizes(monkeypatch), make_items([3, 8, 3, 3, 8, 3])
    assert_step_is_exact(nn.EmbeddingBag(7, 3).double(), loss_fn, items, collate_fn=HONEST["offsets"])
    assert sizes == [4, 2]


@pytest.mark.parametrize(
    ("read", "expected"),
    [
        (lambda batch: 1, [6]),
        (lambda batch: {"a": 1, "b": 2}[batch["task"][0]], [4, 2]),
        (lambda batch: 1 + isinstance(batch["task"][0], str), [4, 2]),
    ],
    ids=["never read", "read", "asked for its type"],
)
def test_python_values_split_a_pass_only_if_they_are_read(read, expected, monkeypatch):
    sizes, items = (
        pass_sizes(monkeypatch),
        [{"x": x, "task": task} for x, task in zip(floats(3, count=6), "aabaab", strict=True)],
    )
    loss_fn = lambda m, batch: wavy_loss(m, batch["x"] * read(batch))  # noqa: E731
    assert_step_is_exact(nn.Linear(3, 3).double(), loss_fn, items, mixes=None)
    assert sizes == expected


def test_a_batch_of_python_numbers_runs_one_at_a_time():
    loss_fn = lambda m, batch: wavy_loss(m, torch.tensor([[float(y)] * 3 for y in batch]).double().sin())  # noqa: E731
    options = {"collate_fn": lambda items: column(items, "y"), "falls_back": "return tensors"}
    assert_step_is_exact(nn.Linear(3, 3).double(), loss_fn, make_items([1] * 6), **options)


def test_a_growing_vocabulary_is_refused_and_a_cache_is_not():
    def collate(items):
        return torch.tensor([[vocabulary.setdefault(item["name"], len(vocabulary))] for item in items])

    vocabulary = {str(word): word for word in range(40)}
    trainer = full_batch_trainer(nn.Embedding(99, 3), wavy_loss, make_items([1] * 6), collate_fn=collate)
    with pytest.raises(hushgrad.HushgradError, match="growing vocabulary"):
        trainer.step()
    assert len(vocabulary) == 40 and trainer.steps_taken == 0

    def cached(items):
        return torch.stack([cache.setdefault(item["name"], item["x"]) for item in items])

    cache = {}
    trainer = full_batch_trainer(nn.Linear(4, 3).double(), wavy_loss, make_items([1] * 6), collate_fn=cached)
    assert trainer.step().step == 1 and len(cache) == 6


def test_a_plain_object_is_not_changed_by_collate_fn():
    class Text:
        def __init__(self, length):
            self.ids = [1] * length

    def collate(items):
        for item in items:
            item.ids += [0] * (max(len(other.ids) for other in items) - len(item.ids))
        return torch.tensor([item.ids for item in items])

    buckets(items := [Text(2), Text(4)], collate)
    assert items[0].ids == [1, 1]


def test_a_seeded_run_with_a_random_collate_fn_repeats_and_resumes(tmp_path):
    def run(resume):
        def trainer():
            collate = lambda items: xs(items) + torch.randn(len(items), 4)  # noqa: E731
            options = {"collate_fn": collate, "seed": 1, "micro_batch_size": 3}
            return full_batch_trainer(model, wavy_loss, make_items([1] * 9), **options)

        torch.manual_seed(0)
        model = nn.Linear(4, 2).double()
        (first := trainer()).step()
        if resume:
            first.save(tmp_path)
            (first := trainer()).load(tmp_path)
        first.step()
        assert paths(first).looped == 0
        return model.weight.grad

    assert torch.equal(run(False), run(True))
