"""ε for several runs, each of which may have been chosen from the results of those before it."""

import math

import numpy as np
import pytest
from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent, SelfComposedDpEvent
from dp_accounting.rdp import RdpAccountant

from hushgrad._privacy.accounting import Phase, Spending, bound, renyi_bound, total_bound, total_hit_rate
from hushgrad._privacy.accounting.bounds import ORDERS

DELTA = 1e-5


def divergences(phases):
    accountant = RdpAccountant(ORDERS)
    for sigma, rate, steps in phases:
        accountant.compose(SelfComposedDpEvent(PoissonSampledDpEvent(rate, GaussianDpEvent(sigma)), steps))
    return np.array([np.nanmin(accountant.rdp[order:]) for order in range(len(ORDERS))])


@pytest.mark.heavy
def test_the_figure_is_the_least_budget_from_which_on_every_filter_admits_the_runs():
    rng, orders = np.random.default_rng(0), np.array(ORDERS, dtype=float)
    conversion = np.log((orders - 1) / orders) - (math.log(DELTA) + np.log(orders)) / (orders - 1)
    for _ in range(6):
        phases = [
            Phase(rng.uniform(0.7, 4), 10 ** rng.uniform(-2.5, 0), int(rng.integers(1, 200)))
            for _ in range(3)
        ]
        epsilon = total_bound([Spending((phase,)) for phase in phases], DELTA).epsilon
        unit, needed = divergences([phases[0]._replace(steps=1)]), divergences(phases) + conversion
        budgets = epsilon * np.array([0.9999, *np.geomspace(1.0001, 30, 300)])
        fixed_orders = ((budgets[:, None] - conversion) / unit).argmax(
            1
        )  # from the first run's setting alone
        assert (needed[fixed_orders] <= budgets).tolist() == [False] + [True] * 300
        assert epsilon >= needed.min() * (1 - 1e-9)


@pytest.mark.parametrize("phase", [Phase(0.65, 0.05, 60), Phase(1.1, 0.004, 5000), Phase(9.0, 1.0, 4)])
def test_runs_of_one_setting_cost_what_their_best_order_gives(phase):
    found = total_bound([Spending((phase,))] * 3, DELTA)
    assert found.epsilon == pytest.approx(renyi_bound([phase] * 3, DELTA).epsilon, rel=1e-6)
    assert found.accountant == "RDP filter"


def test_one_run_keeps_the_tightest_bound_and_pays_for_its_size_and_labels():
    steps, labels = Phase(1.0, 0.1, 30), Phase(20.0, 1.0, 1)
    assert total_bound([Spending(), Spending((steps,)), Spending()], DELTA) == bound([steps], DELTA)
    run = Spending((steps, labels), 0.05, DELTA / 10)
    assert total_bound([run], DELTA).epsilon == pytest.approx(
        0.05 + bound([steps, labels], 0.9 * DELTA).epsilon
    )
    assert total_hit_rate([run], DELTA, 0.01) > total_hit_rate([Spending((steps, labels))], DELTA, 0.01)
    assert (
        total_bound([run] * 2, DELTA).epsilon > total_bound([Spending(run.phases)] * 2, DELTA).epsilon + 0.05
    )
    assert (
        total_bound([run] * 10, DELTA).epsilon
        == total_bound([run, Spending((Phase(0, 1, 1),))], DELTA).epsilon
        == math.inf
    )
