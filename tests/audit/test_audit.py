"""The audit passes the real build in every layout, and catches builds that are broken on purpose."""

import dataclasses
import functools
import math
from unittest import mock

import numpy as np
import pytest
import torch
from scipy.stats import binom, norm
from support.layouts import spread
from support.ranks import run_ranks

import hushgrad
from hushgrad._kernels import Noise
from hushgrad._privacy.clipping import Clipping
from hushgrad._privacy.mechanisms import Keys, correlated, poisson
from hushgrad._privacy.mechanisms.ledger import Ledger
from hushgrad._tools.audit import bounds
from hushgrad._tools.audit.canaries import Observer, tally
from hushgrad.accounting import Phase

SMALL = {"noise_multiplier": 2.0, "sample_rate": 0.25, "steps": 8, "canaries": 4000, "seed": 0}
LAYOUTS = ["ddp", "fsdp", "hsdp"]


def small_audit(**options):
    return hushgrad.audit(**SMALL | options)


def altered_noise(change):
    def make(*arguments):
        return dataclasses.replace(noise := Noise(*arguments), **change(noise))

    return mock.patch("hushgrad._kernels.Noise", make)


def undercharge(self, cost, *others, record=Ledger.record):
    record(self, cost._replace(sample_rate=cost.sample_rate / 10), *others)


BROKEN = {
    "no clipping": lambda: mock.patch.object(
        Clipping, "_clip_factors", lambda _, norms, __: torch.ones_like(norms)
    ),
    "a quarter of the noise": lambda: altered_noise(lambda noise: {"std": noise.std / 4}),
    "the same noise at every step": lambda: altered_noise(lambda _: {"step": 0}),
    "the same noise for two parameters": lambda: altered_noise(lambda _: {"stream": 0}),
    "every example in every step": lambda: mock.patch.object(
        poisson, "poisson_sample", lambda key, step, size, rate: np.arange(size)
    ),
    "a tenth of the rate is charged": lambda: mock.patch.object(Ledger, "record", undercharge),
}


@pytest.fixture(scope="module")
def real():
    return small_audit()


def test_the_real_build_passes_and_the_bounds_are_not_empty(real):
    print(f"\nunbroken: {real}")
    assert real.passed
    assert 0 < real.lower_bound < real.empirical_epsilon < real.claimed_epsilon
    assert real.claimed_epsilon == hushgrad.accounting.epsilon([(2.0, 0.25, 8)], 1e-5)
    assert str(real).startswith(f"Passed: claimed ε = {real.claimed_epsilon:.2f}")


@pytest.mark.parametrize(
    "options",
    [
        {"clipping": hushgrad.AdaptiveClipping(), "fused": False, "micro_batch_size": 300},
        {"clipping": hushgrad.PerLayerClipping({"matrix": 2.0, "table": 2.0}), "method": "ghost"},
    ],
    ids=["adaptive", "per-layer"],
)
def test_other_rules_and_paths_leak_the_same(real, options):
    result = small_audit(**options)
    assert result.passed
    assert result.empirical_epsilon == pytest.approx(real.empirical_epsilon, rel=0.15)


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_build_is_caught(fault):
    with BROKEN[fault]():
        result = small_audit()
    print(f"\n{fault}: {result}")
    assert not result.passed
    assert str(result).startswith("FAILED")
    assert result.empirical_epsilon > result.claimed_epsilon


# The wrong constant shows only in a run that is several times as long as the 1 / (1 − λ) steps that noise lasts.
CORRELATED = {
    "mechanism": hushgrad.CorrelatedNoise(2, 0.95),
    "sample_rate": 0.5,
    "steps": 80,
    "noise_multiplier": 12.0,
}


def regrouping(every):
    def sample(self, keys, number, kept=correlated.CorrelatedDPSGD.sample):
        return kept(self, Keys(keys.groups + bytes([number // every])), number)

    return mock.patch.object(correlated.CorrelatedDPSGD, "sample", sample)


BROKEN_CORRELATED = {
    "the column norm for Λ": lambda: mock.patch.object(
        correlated, "variance_factor", lambda _, decay: 1 / (1 - decay**2)
    ),
    "new groups at every step": lambda: regrouping(1),
    "new groups for every round": lambda: regrouping(2),
}


@pytest.mark.parametrize(
    "options", [CORRELATED, {"mechanism": hushgrad.CorrelatedNoise(3, 0.5), "fused": False}]
)
def test_correlated_noise_passes(options):
    result = small_audit(**options)
    print(f"\nunbroken: {result}")
    assert result.passed and 0 < result.empirical_epsilon < result.claimed_epsilon


@pytest.mark.parametrize("fault", BROKEN_CORRELATED)
def test_a_broken_build_of_correlated_noise_is_caught(fault):
    with BROKEN_CORRELATED[fault]():
        result = small_audit(**CORRELATED | ({"steps": 8} if "groups" in fault else {}))
    print(f"\n{fault}: {result}")
    assert not result.passed and result.kept_groups != ("groups" in fault)
    assert "groups" in fault or result.empirical_epsilon > result.claimed_epsilon


def on_ranks():
    def wrap(layout):
        return lambda model: spread(model, layout, blocks=[model.matrix])

    results = {layout: small_audit(wrap=wrap(layout)) for layout in LAYOUTS}
    with BROKEN["a quarter of the noise"]():
        return results, small_audit(wrap=wrap("fsdp"), seed=None, confidence=0.5)


@pytest.mark.heavy
def test_every_layout_gives_the_result_of_one_process(real):
    first, second = run_ranks(on_ranks, 2)
    assert first == second
    results, broken = first
    assert results == dict.fromkeys(LAYOUTS, real)
    assert not broken.passed


def test_without_delta_the_lower_bound_is_clopper_and_pearsons():
    epsilon = bounds.lower_bound(bounds.Guesses(1000, 100, 90), 0.0, 0.05)
    assert binom.sf(89, 100, 1 / (1 + math.exp(-epsilon))) == pytest.approx(0.05, rel=0.01)
    assert 0 < bounds.lower_bound(bounds.Guesses(1000, 100, 90), 1e-4, 0.05) < epsilon
    assert bounds.lower_bound(bounds.Guesses(1000, 100, 52), 0.0, 0.05) == 0


def test_the_curve_of_full_batches_is_the_gaussians():
    epsilons, deltas = bounds.curve_of(Phase(2.0, 1.0, 4), 1e-5)
    exact = norm.cdf(0.5 - epsilons) - np.exp(epsilons) * norm.cdf(-0.5 - epsilons)
    assert (deltas >= exact - 1e-12).all()
    assert deltas == pytest.approx(exact, rel=0.1)


def test_randomised_response_is_rejected_no_more_often_than_the_level():
    """Its right guesses are binomial, so the chance of a false alarm is known exactly."""
    curve = bounds.Curve(np.array([1.0]), np.array([0.0]))
    rejected = functools.partial(bounds.rejects, curve=curve, level=0.05)
    least = min(right for right in range(501) if rejected(bounds.Guesses(500, 500, right)))
    assert 1e-4 < binom.sf(least - 1, 500, 1 / (1 + math.exp(-1))) <= 0.05


def test_an_ideal_mechanism_is_rejected_only_for_a_claim_that_is_too_strong():
    rng = np.random.default_rng(0)
    curves = [bounds.curve_of(Phase(claimed, 0.5, 4), 1e-5) for claimed in (2.0, 5.0)]
    rejections = np.zeros(2)
    for _ in range(40):
        members, observer = rng.random(4000) < 0.5, Observer(4000, 2.0, 0.5)
        for _ in range(4):
            observer.see(members * (rng.random(4000) < 0.5) + rng.normal(0, 2.0, 4000))
        tries = tally(observer.scores()[0], members)
        rejections += [
            any(bounds.rejects(one, curve, 0.05 / len(tries)) for one in tries) for curve in curves
        ]
    assert rejections[0] <= 2
    assert rejections[1] >= 38


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"canaries": 10}, "canaries"),
        ({"confidence": 1.0}, "confidence"),
        ({"sample_rate": 1.5}, "sample_rate"),
        ({"sample_rate": 1e-9}, "less than one canary"),
        ({"noise_multiplier": 0.0}, "noise_multiplier"),
        ({"epsilon": 1.0}, "exactly one"),
        ({"steps": None}, "steps"),
        ({"wrap": "ddp"}, "wrap is"),
        ({"wrap": lambda model: None}, "wrap returned"),
        (
            {"wrap": torch.nn.Module.half, "clipping": hushgrad.FixedClipping(1e4), "canaries": 100},
            "overflowed",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore::hushgrad.FallbackWarning")
def test_bad_input_is_refused(options, cause):
    with pytest.raises(hushgrad.HushgradError, match=cause):
        small_audit(**options)
