"""The private loader: what it makes of collate_fn, and what is charged for batches that get no step."""

import copy
import itertools
import time

import pytest
import torch
from opacus_front.programs import (
    Custom,
    Tagger,
    assert_exact,
    class_loss,
    double_task,
    epoch,
    private,
    task,
    weights,
)
from support.collators import HONEST, MIXING, RANDOM, make_items
from support.ranks import run_ranks
from torch import nn
from torch.utils import data

from hushgrad import BudgetExhaustedError, FallbackWarning, HushgradError
from hushgrad._torch.trees import taken_apart
from hushgrad.opacus import PrivacyEngine
from hushgrad.opacus.utils.batch_memory_manager import BatchMemoryManager


def loader_of(items, collate_fn=None, batch_size=None, **options):
    loader = data.DataLoader(items, batch_size or len(items), collate_fn=collate_fn, **options)
    return private(nn.Linear(1, 1), loader=loader)


def test_a_reused_buffer_and_a_worker():
    buffer, items = torch.zeros(16), list(torch.arange(16.0))

    def collate(rows):
        return buffer[: len(rows)].copy_(torch.stack(rows)), torch.stack(rows)

    loader = loader_of(items, collate, 4, num_workers=1)[2]
    assert loader.dataset is items and loader.collate_fn is collate
    for found, drawn in loader:
        time.sleep(0.02)
        assert torch.equal(found, drawn)


class Centring(list):
    offset = 0

    def __getitems__(self, indices):
        rows = torch.stack([self[index] for index in indices])
        return list(rows - rows.mean() + self.offset)


def set_offset(_):
    data.get_worker_info().dataset.offset = 5


def test_items_are_read_alone_from_a_dataset_that_workers_can_set_up():
    loader = loader_of(Centring(torch.arange(4.0)), num_workers=1, worker_init_fn=set_offset)[2]
    assert next(iter(loader)).tolist() == [5] * 4


def test_a_dataset_may_read_a_collated_batch():
    class Whole(data.TensorDataset):
        def __getitems__(self, indices):
            return self[indices]

    dataset = Whole(*task("mlp")[1].tensors)
    torch.testing.assert_close(next(iter(loader_of(dataset, lambda batch: batch)[2])), dataset.tensors)


def centred(items):
    x, y = data.default_collate(items)
    return x - x.mean(), y


def test_a_batch_that_mixes_is_built_from_its_items_with_one_warning():
    model, dataset = task("mlp")
    with pytest.warns(FallbackWarning, match="differ from the ones as written") as caught:
        assert_exact(model.double(), [(x.double(), y) for x, y in dataset], class_loss, collate_fn=centred)
    assert len(caught) == 1


@pytest.mark.parametrize(
    "name", sorted(HONEST.keys() - {"shuffled", "way back", "shifted", "two dimensions"})
)
def test_a_collate_fn_that_keeps_examples_apart_gives_its_own_batch(name):
    items = make_items([3, 8, 5, 2, 6, 4])
    found, expected = (
        taken_apart(batch)[1]
        for batch in (next(iter(loader_of(items, HONEST[name])[2])), HONEST[name](items))
    )
    pairs = [pair for pair in zip(found, expected, strict=True) if isinstance(pair[1], torch.Tensor)]
    for tensor, wanted in pairs:
        torch.testing.assert_close(copy.copy(tensor), wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["masked", "masked on the left", "random length", "crop", "noisy views"])
@pytest.mark.filterwarnings("error")
def test_a_random_collate_fn_trains_on_the_draws_that_the_loop_sees(name):
    def loss(model, batch):
        seen.append(first := batch[0] if isinstance(batch, tuple) else batch)
        return model(first.double().clamp(min=0)[..., None]).sum()

    seen, model = [], nn.Linear(1, 1, bias=False).double()
    loader = data.DataLoader(make_items([3, 8, 5, 2, 6, 4]), 6, collate_fn=RANDOM[name])
    masked = Custom(lambda layers, x: layers["a"](x).flatten(1).sum(1), a=model)
    epoch(*private(masked, loader=loader, max_grad_norm=1e9, loss_reduction="sum"), loss)
    assert float(model.weight.grad) == pytest.approx(float(seen[0].clamp(min=0).sum()))


def test_a_collate_fn_may_shift_what_it_has_padded():
    def loss(model, batch):
        return (model(batch[0] % 11)[..., 0] * (batch[1] > 0)).square().sum() / len(batch[0])

    assert_exact(Tagger().double(), make_items([3, 8, 5, 2, 6, 4]), loss, collate_fn=HONEST["shifted"])


def test_mixup_in_collate_fn_is_told_although_it_draws():
    def loss(model, batch):
        return model(batch).square().mean()

    loader = data.DataLoader(make_items([1] * 6), 6, collate_fn=MIXING["mixup"])
    with pytest.warns(FallbackWarning, match="collate_fn mixes examples"):
        epoch(*private(nn.Linear(4, 2).double(), loader=loader), loss)


def test_a_collate_fn_may_sort_its_items():
    def by_first(items):
        return data.default_collate(sorted(items, key=lambda item: float(item[0][0])))

    assert_exact(*double_task("mlp"), class_loss, collate_fn=by_first)


def test_a_list_with_a_tensor_for_each_example():
    def loss(model, batch):
        return model([rows.double() for rows in batch]).square().mean()

    model = Custom(
        lambda layers, each: torch.stack([layers["a"](rows).mean(0) for rows in each]), a=nn.Linear(2, 3)
    )
    assert_exact(model, [torch.randn(2 + n % 2, 2) for n in range(6)], loss, collate_fn=list)


def with_mean(items):
    x, y = data.default_collate(items)
    return x, y, x.mean() * (x.max() > 100)


def refusal(wrap=lambda model: model):
    (model, dataset), engine = task("mlp"), PrivacyEngine()
    dataset.tensors[0][-1] = 999
    loader, before = data.DataLoader(dataset, 12, collate_fn=with_mean), weights(model)
    front = private(wrap(model), loader=loader, engine=engine)
    with torch.no_grad():
        assert class_loss(front[0], next(iter(front[2]))).isfinite()
    with pytest.raises(HushgradError) as caught:
        epoch(*front, lambda model, batch: class_loss(model, batch) * (1 + batch[2]))
    assert torch.equal(weights(model), before) and not engine.accountant.history
    return str(caught.value)


def refusal_on_ranks():
    return refusal(nn.parallel.DistributedDataParallel)


def test_a_statistic_from_collate_fn_is_refused_but_serves_for_evaluation():
    assert "couples the examples" in refusal()


def test_one_rank_s_batch_is_refused_on_all():
    assert all("couples the examples" in text for text in run_ranks(refusal_on_ranks, 2))


class Program:
    """Four batches an epoch."""

    def __init__(self, **options):
        self.engine, (model, dataset) = PrivacyEngine(), task("mlp", 24)
        loader = data.DataLoader(dataset, 6, **options)
        self.model, self.optimizer, self.loader = private(model, loader=loader, engine=self.engine)

    def step(self, batch):
        class_loss(self.model, batch).backward()
        self.optimizer.step()

    def epoch(self, skipped=(), stop=None):
        for index, batch in enumerate(self.loader):
            if index == stop:
                break
            if index not in skipped:
                self.step(batch)

    def score(self, batch):
        with torch.no_grad():
            self.model(batch[0])

    @property
    def charged(self):
        return sum(steps for *_, steps in self.engine.accountant.history)


@pytest.mark.parametrize("skipped", [{0}, {1, 2}, {2, 3}])
def test_batches_that_are_skipped_are_charged(skipped):
    program = Program()
    program.epoch(skipped)
    assert program.charged == 4
    program.epoch(range(4))
    program.epoch()
    assert program.charged == 12


def test_a_batch_that_ends_an_epoch_is_charged_if_training_goes_on():
    program = Program(num_workers=1)
    program.epoch(stop=2)
    assert program.charged == 2
    program.epoch(stop=0)
    program.epoch(stop=1)
    assert program.charged == 5


@pytest.mark.parametrize("tries", [2, 4])
@pytest.mark.parametrize("scored", [False, True])
def test_a_loop_that_draws_until_it_likes_a_batch_is_charged(scored, tries):
    program = Program()
    for _ in range(3):
        for _ in range(tries):
            batch = next(iter(program.loader))
            if scored:
                program.score(batch)
        program.step(batch)
    assert program.charged == 3 * tries


def test_a_batch_that_is_scored_and_then_skipped_is_charged():
    program = Program()
    for index, batch in enumerate(program.loader):
        program.score(batch)
        if index % 2:
            program.step(batch)
    assert program.charged == 4


def test_a_logical_batch_is_charged_once_whatever_its_parts():
    program = Program()
    with BatchMemoryManager(
        data_loader=program.loader, max_physical_batch_size=2, optimizer=program.optimizer
    ) as parts:
        for batch in parts:
            if program.charged < 1:
                program.step(batch)
    assert program.charged == 4


@pytest.mark.parametrize("count", [1, 3, None])
@pytest.mark.parametrize("way", ["eval", "no_grad around the loop", "no_grad around the call"])
def test_a_first_look_and_evaluation_are_free(way, count):
    program = Program()

    def evaluate():
        program.model.train(way != "eval")
        with torch.set_grad_enabled("loop" not in way):
            for batch in itertools.islice(program.loader, count):
                program.score(batch) if "call" in way else program.model._module(batch[0])
        program.model.train()

    next(iter(program.loader))
    for _ in range(2):
        evaluate()
        for batch in program.loader:
            program.step(batch)
            evaluate()
    assert program.charged == 8


def test_skipped_batches_count_against_the_target():
    (model, dataset), engine = task("mlp", 24), PrivacyEngine()
    model, optimizer, loader = engine.make_private_with_epsilon(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        data_loader=data.DataLoader(dataset, 6),
        **{"target_epsilon": 3.0, "target_delta": 1e-5, "epochs": 1, "max_grad_norm": 1.0},
    )
    with pytest.raises(BudgetExhaustedError, match="passes over"):
        for _ in range(2):
            epoch(model, optimizer, itertools.islice(loader, 1, None))
    assert engine.accountant.history[0][2] == 4 and engine.get_epsilon(1e-5) <= 3
