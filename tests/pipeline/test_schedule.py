"""The pipeline against a serial delayed loop: private and not, on one rank and two."""

import contextlib
import functools
import itertools
import random
import re
import threading
import time

import pytest
import torch
import torch.distributed as dist
from support.layouts import OPTIMIZERS, mesh, samples_of
from support.oracle import assert_close
from support.paths import paths
from support.ranks import BACKENDS, results_of, run_cases, run_ranks
from support.recommender import (
    BOUND,
    delayed_loop,
    laid_out,
    lookups_of,
    plain_weights,
    private_trainer,
    rating_loss,
    ratings,
)
from torch.utils.data import default_collate

import hushgrad
from hushgrad._torch.private import collectives_issued

SCHEDULES = list(itertools.product([0, 3], [False, True]))
# (layout, start_batch, stash_gradients, optimizer, the stage that is slowed)
CASES = [
    *((layout, *schedule, "sgd", None) for layout in ("one", "ddp") for schedule in SCHEDULES),
    *((layout, 0, True, "adam", slow) for layout in ("one", "fsdp") for slow in ("lookup", "dense")),
    ("one", 0, False, "torch adam", "lookup"),
    ("bare", 0, False, "adam", None),
    ("replicated", 0, True, "sgd", None),
]
PRIVATE_ONLY = [
    ("one", 0, True, "sgd", "loop"),
    ("fsdp", 3, False, "sgd", "loop"),
    ("ddp", None, None, "adam", None),
]
BATCHES = [ratings()[start : start + 4] for start in (0, 4, 8, 2, 6, 1, 5)]


def set_up(layout, optimizer, slow):
    model = laid_out(layout)
    lookups = lookups_of(model)
    if slow == "lookup":
        lookups = {
            table: lambda batch, ask=ask: time.sleep(0.005) or ask(batch) for table, ask in lookups.items()
        }
    if slow == "dense":
        model.dense.register_forward_hook(lambda *_: time.sleep(0.01))
    made = OPTIMIZERS[optimizer](model.parameters())
    return model, lookups, made, torch.optim.lr_scheduler.ExponentialLR(made, 0.9)


def private(layout, start, stash, optimizer, slow, **options):
    model, lookups, made, scheduler = set_up(layout, optimizer, slow)
    pipeline = None if start is None else hushgrad.SemiSync(lookups, start, stash)
    method = "loop" if slow == "loop" else "auto"
    trainer = private_trainer(model, made, pipeline=pipeline, micro_batch_size=2, method=method, **options)
    for _ in trainer:
        scheduler.step()
    assert (paths(trainer).looped > 0) == (slow == "loop")
    return plain_weights(model)


def ordinary(layout, start, stash, optimizer, slow):
    model, lookups, made, scheduler = set_up(layout, optimizer, slow)
    rank, ranks = (0, 1) if layout == "one" else (dist.get_rank(), 2)
    pipeline = hushgrad.SemiSyncPipeline(model, made, lookups, start, stash)
    batches = (default_collate(batch[rank::ranks]) for batch in BATCHES)
    for index in range(len(BATCHES)):
        assert pipeline.is_semi_sync() == (index >= start)
        assert pipeline.progress(batches).shape == (4 // ranks,)
        scheduler.step()
    with pytest.raises(StopIteration):
        pipeline.progress(batches)
    return plain_weights(model)


RULES = {
    "adaptive": hushgrad.AdaptiveClipping(BOUND),
    "automatic": hushgrad.AutomaticClipping(),
    "per-layer": hushgrad.PerLayerClipping({"users": 1.0, "": 5.0}),
}


def noisy(layout, rule):
    return private(layout, 1, True, "adam", None, noise_multiplier=1.0, clipping=RULES[rule])


@contextlib.contextmanager
def recording_collectives():
    """Lists those of all threads, each with its group and whether the main thread issued it."""
    issued = []

    def recorded(name, original, group, *args, **options):
        issued.append((name, group.group_name, threading.current_thread() is threading.main_thread()))
        return original(group, *args, **options)

    with pytest.MonkeyPatch.context() as patch:
        for name in filter(
            re.compile("reduce|gather|scatter|all_?to_?all|broadcast").search, dir(dist.ProcessGroup)
        ):
            wrapped = functools.partial(recorded, name, getattr(dist.ProcessGroup, name))
            patch.setattr(
                dist.ProcessGroup, name, lambda *args, wrapped=wrapped, **options: wrapped(*args, **options)
            )
        yield issued


def in_order(layout, kind):
    """Each stage sleeps at random, and differently on each rank."""
    rng, model = random.Random(dist.get_rank()), laid_out(layout)

    def nap(*_):
        time.sleep(rng.choice([0, 0, 0.004]))

    class Slow(torch.optim.SGD):
        def step(self):
            nap()
            super().step()

    lookups = {table: lambda batch, ask=ask: nap() or ask(batch) for table, ask in lookups_of(model).items()}
    if kind == "one table":  # the other exchanges its rows within the pass
        del lookups[model.items]
    model.dense.register_forward_hook(nap)
    made = Slow(model.parameters(), lr=0.01)
    if kind == "ordinary":
        pipeline = hushgrad.SemiSyncPipeline(model, made, lookups)
        batches = (default_collate(batch[dist.get_rank() :: 2]) for batch in BATCHES)
        step = functools.partial(pipeline.progress, batches)
    else:
        step = private_trainer(model, made, pipeline=hushgrad.SemiSync(lookups), micro_batch_size=2).step
    step()
    groups = {dist.group.WORLD, mesh((2,)).get_group()}
    before = sum(map(collectives_issued, groups))
    with recording_collectives() as issued:
        for _ in range(5):
            step()
    recorded = sum(group in {known.group_name for known in groups} for _, group, _ in issued)
    assert recorded == sum(map(collectives_issued, groups)) - before, "the record must be complete"
    return issued


ORDERS = [("fsdp", "private"), ("ddp", "private"), ("fsdp", "one table"), ("fsdp", "ordinary")]


def run_all(one):
    calls = [(private, *case) for case in CASES + PRIVATE_ONLY] + [(ordinary, *case) for case in CASES]
    calls += itertools.product([noisy], ["one", "ddp"], RULES)
    calls += [(in_order, *case) for case in ORDERS]
    mine = [(run, args) for run, *args in calls if (args[0] == "one") == one]
    return run_cases({(run.__name__, *args): functools.partial(run, *args) for run, args in mine})


@functools.cache
def outcomes(backend):
    return run_ranks(run_all, 2, False, backend=backend) if backend else [run_all(True)]


@pytest.fixture(params=BACKENDS)
def results(request):
    return lambda run, *case: results_of(outcomes(None if case[0] == "one" else request.param), (run, *case))


def reference(case, batches, **options):
    _, start, stash, optimizer, _ = case
    make = OPTIMIZERS["sgd" if optimizer == "sgd" else "torch adam"]
    return delayed_loop(batches, 99 if start is None else start, stash, make, **options)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("case", CASES + PRIVATE_ONLY, ids=str)
def test_private_training_equals_the_delayed_loop(results, case):
    samples = samples_of(private_trainer(laid_out("one")))
    assert {0, 1} <= set(map(len, samples)), "an empty batch, and an empty rank"
    expected = reference(case, [[ratings()[i] for i in sample] for sample in samples], bound=BOUND, divisor=4)
    for weights in results("private", *case):
        assert_close(weights, expected)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_ordinary_training_equals_the_delayed_loop(results, case):
    expected = reference(case, BATCHES, divisor=1 if case[0] == "one" else 2)
    for weights in results("ordinary", *case):
        assert_close(weights, expected)


@pytest.mark.parametrize("case", ORDERS, ids=str)
def test_all_ranks_issue_their_collectives_in_one_order(results, case):
    first, second = results("in_order", *case)
    assert first == second
    assert all(by_caller for _, _, by_caller in first), "the worker must issue none"
    assert sum("alltoall" in name.replace("_", "") for name, _, _ in first) >= 5 * 6
    assert any("gather" in name for name, _, _ in first) == (case[0] == "fsdp")


def test_the_schedules_differ_enough_to_be_told_apart():
    found = [reference(("one", *schedule, "sgd", None), BATCHES)["users.weight"] for schedule in SCHEDULES]
    assert all((a - b).abs().max() > 1e-5 for a, b in itertools.combinations(found, 2))


@pytest.mark.parametrize("rule", RULES)
def test_with_noise_two_ranks_equal_one(results, rule):
    for weights in results("noisy", "ddp", rule):
        assert_close(weights, results("noisy", "one", rule)[0])


def test_a_save_drains_and_a_resumed_run_goes_on_alike(tmp_path):
    def start(**options):
        model = laid_out("one")
        made = OPTIMIZERS["sgd"](model.parameters())
        return (
            model,
            made,
            private_trainer(model, made, pipeline=hushgrad.SemiSync(lookups_of(model)), **options),
        )

    def finish(trainer, made):
        for step in trainer:
            made.param_groups[0]["lr"] *= 0.9
            if step.step == 2:
                trainer.save(tmp_path)

    model, made, trainer = start(loss_fn=rating_loss)
    finish(trainer, made)
    batches = [[ratings()[i] for i in sample] for sample in samples_of(trainer)]
    assert_close(
        plain_weights(model), delayed_loop(batches, 0, True, OPTIMIZERS["sgd"], BOUND, 4, drains=[2])
    )
    twin, made, trainer = start()
    trainer.load(tmp_path)
    finish(trainer, made)
    assert_close(plain_weights(twin), plain_weights(model), 0)
