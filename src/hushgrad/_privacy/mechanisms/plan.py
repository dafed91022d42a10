"""A run's settings, checked and frozen."""

import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from hushgrad._core.errors import BudgetExhaustedError, SettingError, check_count, check_number
from hushgrad._core.rounding import round_up
from hushgrad._privacy.accounting import MOST_NOISE, Phase, Spending, steps_for, total_bound
from hushgrad._privacy.mechanisms.choice import Choice
from hushgrad._privacy.mechanisms.correlated import CorrelatedDPSGD
from hushgrad._privacy.mechanisms.earlier import EarlierRun
from hushgrad._privacy.mechanisms.ledger import Ledger
from hushgrad._privacy.mechanisms.poisson import PoissonDPSGD
from hushgrad._privacy.mechanisms.selection import Selection
from hushgrad._privacy.mechanisms.settings import CorrelatedNoise, PrivateLoss

# A mechanism binds a sampler, its noise and its accounting.
Mechanism: TypeAlias = PoissonDPSGD | CorrelatedDPSGD
# A run with a target spends at least this share of it, so what lies above is not left over.
_SPENT = 0.99
# What weakens one run's guarantee weakens that of any account which holds it.
LASTING_CAUTIONS = ("seeded", "lazy_noise", "correlated_noise")
_NO_BUDGET = "One of them had no noise, so no budget covers it: train on other data."


@dataclass(frozen=True)
class Plan:
    """Everything that decides a run's ε."""

    dataset_size: int
    batch_size: int  # expected, over all processes
    steps: int
    noise_multiplier: float
    delta: float
    target_epsilon: float | None  # for this run and the earlier ones together
    rows_per_person: int | None = None  # the most that are taken, where the unit is a person and not an item
    groups: int = 1
    decay: float = 0.0
    private_loss: PrivateLoss | None = None
    earlier: tuple[EarlierRun, ...] = ()
    on_other_data: tuple[EarlierRun, ...] = ()  # runs that the weights hold, and that do not count
    selection: Selection | None = None  # with one, `dataset_size` is noised
    # Where the dataset's own size is not the public `dataset_size`. It is never stored.
    true_size: int | None = field(default=None, repr=False)

    @property
    def unit(self) -> str:
        return "item" if self.rows_per_person is None else "person"

    @property
    def is_correlated(self) -> bool:
        return (self.groups, self.decay) != (1, 0)

    @property
    def earlier_steps(self) -> int:
        return sum(run.steps for run in (*self.earlier, *self.on_other_data))

    def run_of(self, ledger: Ledger) -> EarlierRun:
        """The run that has kept `ledger`, as a later one counts it."""
        raised = (ledger.seeded, ledger.lazy_noise, self.is_correlated)
        cautions = tuple(name for name, applies in zip(LASTING_CAUTIONS, raised, strict=True) if applies)
        abandoned = [stretch.charge(self.groups) for stretch in ledger.abandoned.values()]
        beside = (self.selection.spending if self.selection else Spending()).after(abandoned)
        return EarlierRun(
            tuple(ledger.phases), ledger.steps, self.unit, dict(ledger.lineage), cautions, beside_steps=beside
        )

    def unknown(self, runs: Iterable[EarlierRun], ledger: Ledger) -> tuple[EarlierRun, ...]:
        """Return the `runs` that are neither the one that has kept `ledger`, nor in this plan."""
        known = (*self.earlier, *self.on_other_data)
        return tuple(
            run
            for run in runs
            if run.lineage.keys().isdisjoint(ledger.lineage)
            and not any(other == run or other.covers(run) for other in known)
        )

    def spendings(self, ledger: Ledger, phases: Sequence[Phase] | None = None) -> list[Spending]:
        """What each earlier run has spent, and then this one. Given `phases`, they stand for this run's steps."""
        run = self.run_of(ledger)
        spending = run.spending if phases is None else run.beside_steps.after(phases)
        return [*(earlier.spending for earlier in self.earlier), spending]

    @property
    def mechanism(self) -> Mechanism:
        if self.is_correlated:
            return CorrelatedDPSGD(
                self.dataset_size,
                self.batch_size,
                self.noise_multiplier,
                self.groups,
                self.decay,
                self.true_size,
            )
        return PoissonDPSGD(self.dataset_size, self.batch_size, self.noise_multiplier, self.true_size)


def make_plan(
    *,
    dataset_size: int,
    batch_size: int,
    epochs: float | None,
    steps: int | None,
    epsilon: float | None,
    delta: float,
    noise_multiplier: float | None,
    rows_per_person: int | None = None,
    mechanism: CorrelatedNoise | None = None,
    private_loss: PrivateLoss | None = None,
    earlier: tuple[EarlierRun, ...] = (),
    selection: Selection | None = None,
) -> Plan:
    """Check the settings, and find the noise if a target ε is given."""
    batch_size = check_count("batch_size", batch_size)
    if batch_size > dataset_size:
        raise SettingError(
            f"batch_size is {batch_size}, but the dataset has {dataset_size} items. Give at most that many."
        )
    if (epochs is None) == (steps is None):
        raise SettingError("Give exactly one of epochs and steps: the length of the run decides its ε.")
    if (epsilon is None) == (noise_multiplier is None):
        raise SettingError("Give exactly one of epsilon and noise_multiplier: each follows from the other.")
    steps = check_count("steps", steps) if epochs is None else steps_for(epochs, dataset_size, batch_size)
    delta = check_number("delta", delta, high=1.0)
    if not isinstance(mechanism, CorrelatedNoise | None):
        raise SettingError(f"mechanism is {mechanism!r}. Give hushgrad.CorrelatedNoise(), or None.")
    if not isinstance(private_loss, PrivateLoss | None):
        raise SettingError(f"private_loss is {private_loss!r}. Give hushgrad.PrivateLoss(max_loss), or None.")
    epsilon = None if epsilon is None else check_number("epsilon", epsilon)
    sigma = 0.0 if epsilon else check_number("noise_multiplier", noise_multiplier, closed=True)
    plan = Plan(dataset_size, batch_size, steps, sigma, delta, epsilon, rows_per_person)
    plan = replace(plan, private_loss=private_loss, earlier=earlier, selection=selection)
    _check_earlier(plan)

    *spent, beside_steps = plan.spendings(Ledger())
    choice = Choice(dataset_size, batch_size, steps, delta, tuple(spent), beside_steps)
    groups, decay = choice.settle(mechanism, epsilon, sigma) if mechanism else (1, 0.0)
    sigma = choice.sigma(groups, epsilon) if epsilon else sigma
    if delta >= 1 / dataset_size:
        warnings.warn(
            f"delta={delta:g} is at least 1/{dataset_size}, so a mechanism that publishes a whole item would "
            f"meet it. Choose a delta well below {1 / dataset_size:.2g}.",
            stacklevel=3,
        )
    return replace(plan, noise_multiplier=sigma, groups=groups, decay=decay)


def _check_earlier(plan: Plan) -> None:
    for run in plan.earlier:
        if run.unit != plan.unit:
            raise SettingError(
                f"An earlier run's unit of privacy is one {run.unit}, and this run's is one {plan.unit}, so their ε "
                "values do not add up. Train with the same unit: with PerPerson (--person-column) in both runs, or in "
                "neither."
            )
    if not plan.earlier or (target := plan.target_epsilon) is None:
        return
    *earlier, own = plan.spendings(Ledger())

    def spent_of(budget: float) -> float:
        """A selection's pure ε is a share of the budget. Its Gaussian releases make do with whatever is left."""
        least = Spending((Phase(MOST_NOISE, 1.0, 1),), own.epsilon * budget / target, own.delta)
        return total_bound([*earlier, least], plan.delta).epsilon

    if (spent := spent_of(target)) >= _SPENT * target:
        if math.isfinite(spent):
            ample = 1.1 * spent  # above the figure that is named, so that its share is allowed for
            remedy = f"Give more than {round_up(spent_of(ample) / _SPENT)}."
        elif sum(run.delta for run in (*earlier, own)) >= plan.delta:
            remedy = "Selecting their labels took all of that δ. Give a larger delta."
        else:
            remedy = _NO_BUDGET
        raise BudgetExhaustedError(
            f"Once another follows them, the earlier runs count as ε = {round_up(spent)} at δ = {plan.delta:g}, which "
            f"leaves nothing of epsilon={target:g}, the budget for all the runs together. {remedy}"
        )
