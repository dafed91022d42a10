"""Correlated noise before any model: its calibration, its choice of settings, and its sampler."""

import itertools
import math

import numpy as np
import pytest
from scipy import stats
from support.seeds import for_seeds

from hushgrad import CorrelatedNoise, HushgradError, accounting
from hushgrad._privacy.mechanisms import CorrelatedDPSGD, Keys, correlated, make_plan


def plan_for(size, batch, steps, epsilon, *settings, sigma=None):
    return make_plan(
        dataset_size=size,
        batch_size=batch,
        epochs=None,
        steps=steps,
        epsilon=epsilon,
        delta=1e-5,
        noise_multiplier=sigma,
        mechanism=CorrelatedNoise(*settings),
    )


def scale_of(plan):
    return plan.mechanism.noise(Keys(bytes(32)), 1, plan.noise_multiplier)(0, 0).std


@pytest.mark.filterwarnings("ignore:delta=")
@pytest.mark.parametrize(
    ("settings", "sigma", "scale"),
    [
        ((60_000, 512, 4688, 2.4, 1, 0), 1.2183, 1.2183),
        ((60_000, 512, 4688, 2.4, 8, 0.7), 2.9462, 4.3706),
        ((50_000, 512, 977, 8, 32, 0.9), 1.3571, 3.2222),
        ((10**6, 1024, 2930, 8, 128, 0.97), 0.7704, 3.2339),
    ],
)
def test_the_noise_matches_figures_that_were_computed_apart(settings, sigma, scale):
    plan = plan_for(*settings)
    assert (plan.noise_multiplier, scale_of(plan)) == pytest.approx((sigma, scale), rel=0.003)
    assert 0.99 * settings[3] <= accounting.epsilon([plan.mechanism.cost(plan.steps)], 1e-5) <= settings[3]


@for_seeds(range(3), range(3, 40))
def test_the_chosen_settings_never_do_worse_than_independent_noise(seed):
    rng = np.random.default_rng(seed)
    batch, steps, epsilon = int(10 ** rng.uniform(1.5, 4)), int(10 ** rng.uniform(0, 3)), rng.uniform(1, 10)
    plain = accounting.calibrate(epsilon=epsilon, delta=1e-5, sample_rate=batch / 20_000, steps=steps)
    by_target = plan_for(20_000, batch, steps, epsilon)
    for horizon in (max(1, steps / 4), steps, math.inf):
        left = 1 + by_target.decay**2 - 2 * by_target.decay * (1 - 1 / horizon)
        assert scale_of(by_target) ** 2 * left <= plain**2


def test_the_choice_gains_much_for_one_epoch_and_is_plain_for_large_batches():
    plan = plan_for(50_000, 256, 196, 8.0)
    assert plan.groups >= 8 and 0.7 < plan.decay < 1
    again = plan_for(50_000, 256, 196, None, sigma=plan.noise_multiplier)
    assert (again.groups, again.decay) == (plan.groups, plan.decay)
    assert not plan_for(50_000, 20_000, 100, 1.0).is_correlated
    assert not plan_for(50_000, 256, 196, None, sigma=0.0).is_correlated


def test_a_setting_that_is_given_is_kept():
    assert plan_for(1000, 50, 40, 8.0, None, 0.5).decay == 0.5
    plan = plan_for(1000, 50, 40, 8.0, 20)
    assert (plan.groups, plan.mechanism.sample_rate) == (20, 1.0) and plan.decay > 0.5


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ((21,), "at most 20"),
        *(((groups,), "groups is") for groups in (0, 2.5, True, "4")),
        *(((2, decay), "at least 0 and below 1") for decay in (1, -0.1, math.nan, "0.5", False)),
    ],
)
def test_bad_settings_are_refused(settings, cause):
    with pytest.raises(HushgradError, match=cause):
        plan_for(1000, 49, 40, 8.0, *settings)


def test_groups_are_uniform_and_owe_nothing_to_the_index_or_to_each_other(monkeypatch):
    monkeypatch.setattr(correlated, "_ITEMS_AT_ONCE", 3000)
    groups = correlated.draw_groups(bytes(32), 30_000, 5)
    assert np.array_equal(np.sort(np.concatenate(groups)), np.arange(30_000))
    labels = np.empty(30_000, int)
    for label, members in enumerate(groups):
        labels[members] = label
    for lag in (1, 5, 3000):
        assert stats.chisquare(np.bincount(5 * labels[lag:] + labels[:-lag])).pvalue > 1e-3
    assert len(set(map(len, groups))) > 1, "groups of one size would tie each item's to the others'"
    assert not np.array_equal(groups[0][:20], correlated.draw_groups(bytes(31) + b"x", 30_000, 5)[0][:20])


def test_an_item_takes_its_groups_steps_independently_at_the_rate_that_is_charged():
    mechanism, keys = CorrelatedDPSGD(5000, 500, 1.0, 4, 0.5), Keys(bytes(32))
    counts = np.bincount(np.concatenate([mechanism.sample(keys, step) for step in range(24)]), minlength=5000)
    _, rate, rounds = mechanism.cost(24)
    assert stats.chisquare(np.bincount(counts), 5000 * stats.binom.pmf(range(7), rounds, rate)).pvalue > 1e-3


def test_a_group_may_be_empty():
    mechanism, keys = CorrelatedDPSGD(12, 1, 1.0, 12, 0.5), Keys(bytes(32))
    samples = [mechanism.sample(keys, step).tolist() for step in range(12)]
    assert [] in samples and sorted(itertools.chain(*samples)) == list(range(12))
