import math

import numpy as np
import pytest
import torch
from scipy import stats
from support.layouts import samples_of
from support.regression import regression_data, regression_trainer, squared_error
from torch import nn
from torch.utils.data import Subset, TensorDataset

import hushgrad
from hushgrad import _kernels
from hushgrad._privacy.mechanisms.poisson import poisson_sample

KEY = bytes(range(32))


@pytest.mark.parametrize(("size", "rate"), [(30, 0.02), (30, 0.3), (30, 0.97), (1, 0.5)])
def test_each_item_is_drawn_independently_at_the_rate(size, rate):
    steps = 3000
    drawn = np.zeros((steps, size))
    for step in range(steps):
        sample = poisson_sample(KEY, step, size, rate)
        assert (np.diff(sample) > 0).all()
        drawn[step, sample] = 1
    scores = (drawn - rate) / math.sqrt(rate * (1 - rate))
    assert stats.chi2.sf((scores.sum(0) ** 2 / steps).sum(), size) > 1e-4
    # A batch of fixed size would have no variance, and linked items or steps would correlate.
    assert scores.sum(1).var() / size == pytest.approx(1, abs=0.15)
    assert abs((scores[1:] * scores[:-1]).mean()) < 5 / math.sqrt(steps * size)


def test_the_work_follows_the_batch_and_not_the_dataset(monkeypatch):
    asked, words = [], _kernels.random_words
    monkeypatch.setattr(_kernels, "random_words", lambda *args: asked.append(args[2]) or words(*args))
    sample = poisson_sample(KEY, 0, 10**15, 1e-13)
    assert 60 < len(sample) < 140 and sample[-1] < 10**15 and sum(asked) < 500


@pytest.mark.parametrize(("size", "batch"), [(999, 100), (1000, 100), (1001, 100), (49, 1)])
def test_the_divisor_is_the_expected_batch_size(size, batch):
    model = nn.Linear(1, 1, bias=False).double()
    dataset = TensorDataset(torch.linspace(2, 5, size, dtype=torch.float64)[:, None])
    trainer = regression_trainer(
        model, dataset=dataset, loss_fn=lambda m, b: m(b[0]), batch_size=batch, noise_multiplier=0
    )
    for step in trainer:
        assert float(model.weight.grad) == pytest.approx(step.diagnostics.batch_size / batch)


def test_the_batches_that_run_are_the_samples_and_a_subset_is_honoured():
    seen = []

    def loss_fn(model, batch):
        seen.append(batch[1])
        return squared_error(model, batch)

    x, _ = regression_data().tensors
    dataset = Subset(TensorDataset(x, torch.arange(40.0).double()), range(0, 40, 2))
    trainer = regression_trainer(dataset=dataset, loss_fn=loss_fn)
    for sample in samples_of(trainer):
        trainer.step()
        assert seen[-1].tolist() == [2 * index for index in sample]
    assert not any(label % 2 for batch in seen for label in batch.tolist())


def test_runs_without_a_seed_draw_other_samples_whatever_torchs_seed():
    first, second = (samples_of(regression_trainer(seed=None)) for _ in range(2))
    assert first != second


def test_an_empty_first_batch_is_a_step_of_noise_alone():
    model = nn.Linear(50, 50)
    options = {"dataset": torch.ones(1000, 50), "loss_fn": lambda m, x: m(x).sum(1), "batch_size": 1}
    trainers = (regression_trainer(model, seed=seed, **options) for seed in range(50))
    trainer = next(trainer for trainer in trainers if not samples_of(trainer)[0])
    assert trainer.step().diagnostics.batch_size == 0
    assert float(model.weight.grad.std()) == pytest.approx(1, rel=0.06)
    assert trainer.steps_taken == 1 and trainer.epsilon() > 0


def test_the_whole_plan_spends_the_target_and_no_more():
    trainer = regression_trainer(noise_multiplier=None, epsilon=2.0, steps=None, epochs=1.5)
    assert trainer.epsilon() == 0 and trainer.total_steps == 8
    trainer.fit(progress=False)
    assert 1.98 <= trainer.epsilon() <= 2.0
    assert trainer.epsilon() == hushgrad.accounting.epsilon([(trainer.noise_multiplier, 0.2, 8)], 1e-5)


def test_no_noise_is_no_privacy():
    trainer = regression_trainer(noise_multiplier=0)
    trainer.step()
    assert trainer.epsilon() == math.inf
