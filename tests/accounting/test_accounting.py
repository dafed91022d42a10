import logging
import math
import random
import subprocess
import sys
import tracemalloc

import dp_accounting
import pytest
from scipy import optimize, stats

from hushgrad import HushgradError
from hushgrad._privacy.accounting import steps_for
from hushgrad._privacy.accounting.bounds import bound
from hushgrad._privacy.accounting.history import condense, tally
from hushgrad.accounting import Phase, calibrate, epsilon


def stock(accountant, history, delta):
    for sigma, rate, steps in history:
        event = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(sigma))
        accountant.compose(event, steps)
    return accountant.get_epsilon(delta)


def stock_pld(history, delta, spacing=1e-3):
    return stock(dp_accounting.pld.PLDAccountant(value_discretization_interval=spacing), history, delta)


def one_step_epsilon(sigma, rate, delta):
    """The exact ε of removing one example from one step, from the best threshold test."""

    def excess(eps):
        threshold = sigma**2 * math.log((math.expm1(eps) + rate) / rate) + 0.5
        absent, present = stats.norm.sf([threshold / sigma, (threshold - 1) / sigma])
        return rate * present - (math.expm1(eps) + rate) * absent - delta

    return optimize.brentq(excess, 0, 100, xtol=1e-14)


def test_the_reference_figure():
    assert bound([Phase(1.0, 0.01, 1000)], 1e-5) == (pytest.approx(1.828, abs=5e-4), "PLD")


@pytest.mark.parametrize("history", [[], [(1.0, 0.01, 0)], [(0.0, 0.01, 0)], [(0.0, 0.0, 10)]])
def test_nothing_is_spent_before_data_is_read(history):
    assert epsilon(history, 1e-5) == 0


def test_one_step_without_noise_spends_everything():
    assert epsilon([(5.0, 0.01, 10), (0, 0.01, 1)], 1e-5) == math.inf


def test_order_and_grouping_do_not_matter():
    whole = epsilon([(2.0, 0.1, 30), (3.0, 0.2, 10)], 1e-5)
    assert epsilon(iter([(2.0, 0.1, 10), Phase(3.0, 0.2, 10), [2.0, 0.1, 20]]), 1e-5) == whole
    assert whole == pytest.approx(stock_pld([(2.0, 0.1, 30), (3.0, 0.2, 10)], 1e-5), rel=1e-3)


@pytest.mark.parametrize("seed", range(8))
def test_one_step_is_never_below_the_closed_form(seed):
    rng = random.Random(seed)
    sigma, rate, delta = 0.5 * 20 ** rng.random(), 0.01 ** rng.random(), 10 ** rng.uniform(-10, -5)
    exact = one_step_epsilon(sigma, rate, delta)
    assert exact <= epsilon([(sigma, rate, 1)], delta) <= 1.01 * exact


@pytest.mark.parametrize("seed", range(4))
def test_agrees_with_the_stock_accountant_and_is_monotone(seed):
    rng = random.Random(seed)
    sigma, rate, steps = rng.uniform(1, 3), rng.uniform(0.05, 0.5), rng.randrange(1, 300)
    spent = epsilon([(sigma, rate, steps)], 1e-6)
    assert spent == pytest.approx(stock_pld([(sigma, rate, steps)], 1e-6), rel=1e-3)
    assert epsilon([(sigma * 1.02, rate, steps)], 1e-6) < spent < epsilon([(sigma, rate, steps + 1)], 1e-6)


def test_full_batches_are_one_gaussian_mechanism():
    exact = one_step_epsilon(1.0, 1.0, 1e-5)
    assert exact <= epsilon([(10.0, 1.0, 36), (5.0, 1.0, 16)], 1e-5) <= exact * (1 + 1e-6)


@pytest.mark.parametrize("rate", [1.0, 0.5])
def test_a_huge_epsilon_takes_little_memory(rate):
    tracemalloc.start()
    try:
        spent = epsilon([(0.3, rate, 10**6)], 1e-5)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    # ε is above the mean privacy loss, which the entropy of sampling lowers by at most log 2 a step.
    mean_loss = 10**6 * rate / (2 * 0.3**2)
    assert mean_loss - (rate < 1) * 10**6 * math.log(2) < spent < 1.01 * mean_loss
    assert peak < 2**29


def test_a_delta_below_the_rounding_error_of_pld_takes_rdp(caplog):
    history = [(1.0, 0.3, 100)]
    handlers = list(logging.getLogger().handlers)
    spent, accountant = bound(history, 1e-14)
    assert not caplog.records and logging.getLogger().handlers == handlers
    assert accountant == "RDP"
    assert spent == pytest.approx(stock(dp_accounting.rdp.RdpAccountant(), history, 1e-14), rel=0.01)
    assert spent > epsilon(history, 1e-10)


@pytest.mark.parametrize("sigma", [1e-300, 1e-5, 0.02, 1e7, 1e300])
def test_extreme_noise_gives_a_bound(sigma):
    spent = epsilon([(sigma, 0.01, 10)], 1e-5)
    assert spent > 0.4 * min(1 / sigma, 1e100) ** 2 if sigma < 1 else 0 <= spent < 1e-5


def test_an_enormous_epsilon_is_not_rounded_down():
    assert 5e24 < epsilon([(1e-5, 1.0, 10**15)], 1e-5) < 5.001e24


def test_a_plan_that_delta_alone_covers_calibrates():
    sigma = calibrate(epsilon=1e-300, delta=0.5, sample_rate=1e-15, steps=1)
    assert sigma > 0 and epsilon([(sigma, 1e-15, 1)], 0.5) == 0


def test_a_schedule_of_thousands_of_multipliers():
    sigmas = [4.0 * 0.9999**step for step in range(3000)]
    spent = epsilon([(sigma, 0.05, 1) for sigma in sigmas], 1e-5)
    # Each tenth at its greatest noise is a lower bound, and at its least noise an upper one.
    low = epsilon([(sigma, 0.05, 300) for sigma in sigmas[::300]], 1e-5)
    high = epsilon([(sigma, 0.05, 300) for sigma in sigmas[299::300]], 1e-5)
    assert low < spent < high


@pytest.mark.parametrize("seed", range(5))
def test_condensing_never_flatters_a_step(seed):
    rng = random.Random(seed)
    phases = tally((rng.uniform(0.5, 4), rng.choice([0.01, 0.1, 1]), rng.randint(1, 3)) for _ in range(200))
    few = condense(phases, 8)
    assert len(few) == 8
    real, charged = ([phase for phase in history for _ in range(phase.steps)] for history in (phases, few))
    for step, charge in zip(real, charged, strict=True):
        assert charge.noise_multiplier <= step.noise_multiplier and charge.sample_rate >= step.sample_rate


def test_the_reference_calibration():
    assert calibrate(epsilon=3, delta=1e-5, sample_rate=0.01, steps=5000) == pytest.approx(1.211, abs=2e-3)


@pytest.mark.parametrize(
    ("target", "delta", "rate", "steps"),
    [
        (3, 1e-5, 0.01, 5000),
        (0.01, 1e-5, 0.01, 1000),
        (1000, 1e-5, 0.01, 1000),
        (1000, 1e-5, 1.0, 1),
        (3, 1e-14, 0.01, 1000),
        (1, 1e-5, 1.0, 10),
        (8, 1e-5, 0.1, 1),
    ],
)
def test_the_whole_plan_spends_the_target(target, delta, rate, steps):
    sigma = calibrate(epsilon=target, delta=delta, sample_rate=rate, steps=steps)
    assert 0.99 * target <= epsilon([(sigma, rate, steps)], delta) <= target


@pytest.mark.parametrize(
    ("history", "delta", "cause"),
    [
        ([(-1.0, 0.1, 1)], 1e-5, "noise_multiplier"),
        ([(math.nan, 0.1, 1)], 1e-5, "noise_multiplier"),
        ([(1.0, 256, 1)], 1e-5, "sample_rate"),
        ([(1.0, 0.1, -1)], 1e-5, "steps"),
        ([(1.0, 0.1, 2.5)], 1e-5, "steps"),
        (Phase(1.0, 0.1, 1), 1e-5, "Give a list"),
        (None, 1e-5, "Give a list"),
        ([], 0, "delta"),
        ([], 1, "delta"),
    ],
)
def test_a_bad_history_is_refused(history, delta, cause):
    with pytest.raises(HushgradError, match=cause):
        epsilon(history, delta)


@pytest.mark.parametrize(
    ("name", "value"), [("epsilon", 0), ("epsilon", math.inf), ("delta", 1), ("sample_rate", 0), ("steps", 0)]
)
def test_a_bad_plan_is_refused(name, value):
    with pytest.raises(HushgradError, match=name):
        calibrate(**{"epsilon": 1, "delta": 1e-5, "sample_rate": 0.1, "steps": 10, name: value})


@pytest.mark.parametrize(
    ("epochs", "size", "batch", "steps"),
    [(1, 999, 100, 10), (1, 1000, 100, 10), (1, 1001, 100, 11), (1.1, 100, 10, 11), (1e-9, 49, 1, 1)],
)
def test_epochs_round_up_to_steps(epochs, size, batch, steps):
    assert steps_for(epochs, size, batch) == steps


def test_importing_loads_neither_torch_nor_the_accountant():
    code = "import sys, hushgrad.accounting; print({'torch', 'dp_accounting', 'scipy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
