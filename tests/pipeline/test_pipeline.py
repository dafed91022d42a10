"""The pipeline's edges: short iterators, errors, threads, randomness."""

import contextlib
import signal
import threading
import time

import pytest
import torch
from support.layouts import OPTIMIZERS
from support.oracle import assert_close
from support.recommender import Recommender, delayed_loop, lookups_of, plain_weights, private_trainer, ratings
from torch import nn
from torch.utils.data import DataLoader, default_collate

import hushgrad
from hushgrad import HushgradError

BATCHES = [ratings()[start : start + 3] for start in (0, 3, 6, 9)]


def pipeline_for(model, optimizer=None, **options):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.01)
    return hushgrad.SemiSyncPipeline(model, optimizer, lookups_of(model), **options)


def exhaust(pipeline, batches):
    iterator = iter(batches)
    return list(iter(lambda: [pipeline.progress(iterator)], None))


def constant_rate(parameters):
    optimizer = torch.optim.SGD(parameters, lr=0.01)
    optimizer.register_step_pre_hook(lambda stepped, *_: stepped.param_groups[0].update(lr=0.01))
    return optimizer


@pytest.mark.parametrize("stash", [False, True])
@pytest.mark.parametrize("count", [0, 1, 2, 3])
def test_each_batch_of_a_short_iterator_runs_once_in_each_epoch(count, stash):
    pipeline = pipeline_for(model := Recommender(), stash_gradients=stash)
    for _ in range(2):
        assert len(exhaust(pipeline, [default_collate(batch) for batch in BATCHES[:count]])) == count
    assert_close(
        plain_weights(model), delayed_loop(BATCHES[:count] * 2, 0, stash, constant_rate, drains=[count])
    )


def test_an_evaluation_within_an_epoch_updates_nothing_and_loses_no_batch():
    pipeline = pipeline_for(model := Recommender())
    batches = [default_collate(batch) for batch in BATCHES]
    training = iter(batches)
    pipeline.progress(training)
    pipeline.progress(training)
    model.eval()
    outputs = exhaust(pipeline, batches)
    assert all(
        torch.equal(output, model(batch)[1]) for (output,), batch in zip(outputs, batches, strict=True)
    )
    assert_close(plain_weights(model), delayed_loop(BATCHES[:2], 0, True, constant_rate))
    model.train()
    assert len(exhaust(pipeline, training)) == 2
    assert_close(plain_weights(model), delayed_loop(BATCHES, 0, True, constant_rate, drains=[2]))


def test_a_parameter_without_a_gradient_in_one_batch_does_not_get_its_old_one_again():
    class Sometimes(Recommender):
        def forward(self, batch):
            losses, output = super().forward(batch)
            return losses + self.extra if len(losses) == 1 else losses, output

    model = Sometimes()
    model.extra = nn.Parameter(torch.zeros(()).double())
    exhaust(pipeline_for(model), [default_collate(ratings()[:size]) for size in (2, 1, 2, 2, 2)])
    assert model.extra.item() == -0.01


def test_sparse_tables_reach_a_sparse_optimizer():
    model = Recommender()
    model.users.sparse = model.items.sparse = True
    before = model.users.weight.detach().clone()
    optimizer = torch.optim.SparseAdam([model.users.weight, model.items.weight])
    exhaust(pipeline_for(model, optimizer), [batch := default_collate(BATCHES[0])] * 3)
    assert (model.users.weight != before).any(1).nonzero()[:, 0].tolist() == batch[0].unique().tolist()


@pytest.mark.parametrize("private", [False, True])
def test_loading_and_the_table_update_run_beside_the_dense_work(private):
    """Each forward pass waits until the worker has done both, which it could not do in turn."""
    model, loaded, updated = Recommender(), threading.Event(), threading.Event()

    def beside():
        return threading.current_thread() is not threading.main_thread()

    class Telling(torch.optim.SGD):
        def step(self):
            super().step()
            if beside():
                updated.set()

    def collate(items):
        if beside():
            loaded.set()
        return default_collate(items)

    optimizer = Telling(model.parameters(), lr=0.1)
    if private:
        pipeline = hushgrad.SemiSync(lookups_of(model))
        step = private_trainer(model, optimizer, pipeline=pipeline, collate_fn=collate, batch_size=12).step
    else:
        pipeline, batches = pipeline_for(model, optimizer), map(collate, BATCHES)
        step = lambda: pipeline.progress(batches)  # noqa: E731
    step()
    loaded.clear()
    met = []
    model.dense.register_forward_hook(lambda *_: met.append(loaded.wait(20) and updated.wait(20)))
    step()
    assert met and all(met)


def test_random_loading_does_not_race_with_dropout():
    class Noisy(list):
        def __getitem__(self, index):
            assert threading.current_thread() is threading.main_thread()
            users, items, rating = super().__getitem__(index)
            return users, items, rating + torch.randn(())

    def run():
        model = Recommender()
        model.dense.insert(1, nn.Dropout())
        exhaust(pipeline_for(model), DataLoader(Noisy(ratings()), 2, shuffle=True))
        pipeline = hushgrad.SemiSync(lookups_of(model))
        private_trainer(model, data=Noisy(ratings()), pipeline=pipeline).fit(progress=False)
        return plain_weights(model)

    assert_close(run(), run(), 0)


def test_the_stash_holds_noised_gradients_and_leaving_early_leaves_no_thread():
    model, threads = Recommender(), threading.active_count()
    trainer = private_trainer(model, pipeline=hushgrad.SemiSync(lookups_of(model)), noise_multiplier=1e4)
    before = plain_weights(model)
    next(iter(trainer))
    assert threading.active_count() == threads
    assert_close(plain_weights(model), before, 0)
    assert all(total.abs().max() > 100 for total, _ in trainer._batches.schedule._dense.gradients.values())
    trainer.flush()
    assert all((weight != before[name]).all() for name, weight in plain_weights(model).items())


def test_an_error_in_loading_ahead_comes_at_its_own_step_with_earlier_updates_whole():
    def batches():
        yield from map(default_collate, BATCHES[:2])
        raise OSError("a bad file")

    pipeline, iterator = pipeline_for(model := Recommender()), batches()
    pipeline.progress(iterator)
    pipeline.progress(iterator)
    with pytest.raises(OSError, match="a bad file"):
        pipeline.progress(iterator)
    assert_close(plain_weights(model), delayed_loop(BATCHES[:2], 0, True, constant_rate))


def test_an_error_in_the_tables_update_reaches_the_caller():
    class Failing(torch.optim.SGD):
        def step(self):
            if threading.current_thread() is not threading.main_thread():
                raise MemoryError("no room")

    model = Recommender()
    trainer = private_trainer(
        model, Failing(model.parameters()), pipeline=hushgrad.SemiSync(lookups_of(model))
    )
    trainer.step()
    with pytest.raises(MemoryError, match="no room"):
        trainer.step()
    assert trainer.steps_taken == 1


@pytest.mark.parametrize("interruption", [ValueError, KeyboardInterrupt])
def test_a_step_that_was_cut_short_is_taken_again_on_its_own_sample(interruption):
    model, seen, failing = Recommender(), [], []

    def loss_fn(model, batch):
        seen.append(batch[2])
        if failing:
            raise interruption
        return model(batch)[0]

    trainer = private_trainer(
        model, loss_fn=loss_fn, pipeline=hushgrad.SemiSync(lookups_of(model)), batch_size=8
    )
    trainer.step(), trainer.step()
    before = len(seen)
    failing.append(True)
    with pytest.raises(interruption):
        trainer.step()
    failing.clear()
    trainer.step()
    assert seen[-1].tolist() == seen[before].tolist() and trainer.steps_taken == 3


def test_ctrl_c_while_waiting_for_the_worker_does_not_reuse_a_sample():
    def run(interrupt):
        def collate(items):
            if (
                trainer.steps_taken == 1
                and threading.current_thread() is not threading.main_thread()
                and next(interrupt, False)
            ):
                time.sleep(0.3)
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                time.sleep(0.1)
            return default_collate(items)

        pipeline = hushgrad.SemiSync(lookups_of(model := Recommender()))
        trainer = private_trainer(model, pipeline=pipeline, collate_fn=collate, batch_size=8)
        while trainer.steps_taken < 4:
            with contextlib.suppress(KeyboardInterrupt):
                trainer.step()
        assert not list(interrupt)
        return plain_weights(model)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert_close(run(iter([True])), run(iter([])), 0)
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("private", [False, True])
def test_lookups_that_do_not_match_the_model_are_refused(private):
    model = Recommender()
    before, optimizer = plain_weights(model), OPTIMIZERS["sgd"](model.parameters())
    lookups = {model.users: lambda batch: batch[0] * 0}
    with pytest.raises(
        HushgradError, match=r"'users\.weight' for ids that its function in lookups did not give"
    ):
        if private:
            private_trainer(model, optimizer, pipeline=hushgrad.SemiSync(lookups)).step()
        else:
            hushgrad.SemiSyncPipeline(model, optimizer, lookups).progress(map(default_collate, BATCHES))
    assert_close(plain_weights(model), before, 0)


@pytest.mark.parametrize("how", ["attribute", "reference"])
def test_a_table_that_is_read_outside_its_lookup_is_refused(how):
    model = Recommender()
    weight = model.users.weight

    def loss_fn(model, batch):
        return model(batch)[0] + (weight if how == "reference" else model.users.weight).square().sum()

    with pytest.raises(HushgradError, match=r"reads table 'users\.weight'"):
        private_trainer(model, loss_fn=loss_fn, pipeline=hushgrad.SemiSync(lookups_of(model))).step()
    assert weight.grad is None and model.users.weight is weight


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda model: hushgrad.SemiSync({}), "lookups"),
        (lambda model: hushgrad.SemiSync({model.users: 0}), "lookups"),
        (lambda model: hushgrad.SemiSync(lookups_of(model), -1), "start_batch"),
        (lambda model: hushgrad.SemiSync({model.dense: len}), "Sequential is given as a table"),
        (lambda model: hushgrad.SemiSync(lookups_of(Recommender())), "part of the model"),
        (lookups_of, "Give a hushgrad.SemiSync"),
    ],
)
def test_bad_settings(make, message):
    model = Recommender()
    with pytest.raises(HushgradError, match=message):
        private_trainer(model, pipeline=make(model))
