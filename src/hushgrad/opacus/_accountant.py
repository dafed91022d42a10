"""Opacus's accountants, built on the ledger: hushgrad's list of the steps that ε counts."""

import secrets
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from hushgrad._core.errors import SettingError, check_count, check_number
from hushgrad._privacy.accounting import Phase, best_renyi_order, least_noise, renyi_bound, tally, total_bound
from hushgrad._privacy.mechanisms import BACKENDS, UNRECORDED, EarlierRun, Ledger, Plan, distinct
from hushgrad._storage.checkpoint import restored_runs, restored_stretches, stored_runs
from hushgrad._training import Provenance
from hushgrad.opacus._left_out import refuse_arguments

# The runs of a plan do not depend on these.
_ANY_PLAN = Plan(1, 1, 0, 0.0, 1e-5, None)


_followed: "WeakKeyDictionary[Accountant, list[Provenance]]" = WeakKeyDictionary()


def follow(accountant: "Accountant", provenance: Provenance) -> None:
    """Let the accountant update what the model's weights say of their training.

    The link is kept outside the accountant, so that it can still be pickled.
    """
    _followed.setdefault(accountant, []).append(provenance)


def check_kind(kind: str) -> str:
    if kind not in ("prv", "rdp"):
        raise SettingError(
            f'accountant is {kind!r}. Give "prv" or "rdp", which are upper bounds on ε; "gdp" is an estimate that '
            "can come out too low."
        )
    return kind


def calibrate(kind: str, epsilon: float, delta: float, sample_rate: float, steps: int) -> float:
    """A σ at which the accountant `kind` reports at most `epsilon`, and within 1% of it."""
    epsilon, delta = check_number("target_epsilon", epsilon), check_number("target_delta", delta, high=1.0)
    tightest = least_noise(epsilon, delta, sample_rate, steps)
    if check_kind(kind) == "prv":
        return tightest
    if renyi_bound([(128 * tightest, sample_rate, steps)], delta).epsilon > epsilon:
        raise SettingError(f'accountant="rdp" cannot show a target_epsilon of {epsilon:g}. Use "prv".')
    return least_noise(epsilon, delta, sample_rate, steps, renyi_bound)


class Accountant:
    """`PrivacyEngine.accountant`. Its history is a list of (noise_multiplier, sample_rate, steps)."""

    # Other runs that the weights hold: those that count, and those that were on other data.
    _inherited: tuple[EarlierRun, ...] = ()
    _on_other_data: tuple[EarlierRun, ...] = ()

    def __init__(self, kind: str = "") -> None:
        if not kind:
            raise SettingError(
                "An accountant of your own could report too low an ε. Use PRVAccountant or RDPAccountant, and read "
                "its history for an analysis of your own."
            )
        self._kind = check_kind(kind)
        self._ledger = Ledger()
        self._draws = 0  # samples so far, whether or not a step was taken on them

    @property
    def history(self) -> list[tuple[float, float, int]]:
        return [(sigma, rate, steps) for sigma, rate, steps in self._ledger.phases]

    @history.setter
    def history(self, history: Iterable[tuple[float, float, int]]) -> None:
        held = self._runs_in_weights()
        self.load_state_dict({"history": history})
        if not self._ledger.steps:  # which starts an account on other data
            self._inherited, self._on_other_data = (), distinct(held)

    def __len__(self) -> int:
        return len(self._ledger.phases)

    def mechanism(self) -> str:
        return self._kind

    def step(self, *, noise_multiplier: float, sample_rate: float) -> None:
        """Charge a step that was taken elsewhere. Those of `make_private`'s optimizer are charged without it."""
        for cost in tally([(noise_multiplier, sample_rate, 1)]):
            _append(self._ledger.phases, cost)

    def get_optimizer_hook_fn(self, sample_rate: float) -> Callable[[Any], None]:
        """Return a hook for `attach_step_hook`. It charges no step twice, and none at less than the sampled rate."""

        def charge(optimizer: Any) -> None:
            if optimizer._session.accountant is not self:
                rate = max(sample_rate, optimizer._session.population.sample_rate)
                self.step(noise_multiplier=optimizer.noise_multiplier, sample_rate=rate)

        return charge

    def get_epsilon(self, delta: float, alphas: Sequence[float] | None = None, **unsupported: Any) -> float:
        """The ε spent so far at `delta`. With `alphas`, it is the Rényi bound at those orders."""
        refuse_arguments(unsupported)
        self._publish()
        if alphas is not None:
            return self.get_privacy_spent(delta=delta, alphas=alphas)[0]
        spent = self._with_runs().spendings(self._ledger)
        renyi = renyi_bound(self._all_phases(), delta).epsilon if self._kind == "rdp" else 0.0
        return max(renyi, total_bound(spent, delta).epsilon)

    def get_privacy_spent(
        self, *, delta: float, alphas: Sequence[float] | None = None
    ) -> tuple[float, float]:
        """The ε that Rényi differential privacy shows, and the order that shows it."""
        if alphas is not None and not len(alphas):
            raise SettingError("alphas is empty. Give orders above 1, or leave it out.")
        epsilon, order = best_renyi_order(self._all_phases(), delta, alphas)
        return max(epsilon, self.get_epsilon(delta) if self._inherited else 0.0), order

    def _with_runs(self, plan: Plan = _ANY_PLAN) -> Plan:
        """`plan` with the other runs, less any whose steps a loaded history has since brought."""
        this_run = plan.run_of(self._ledger)
        earlier, elsewhere = (
            tuple(run for run in runs if not this_run.covers(run))
            for runs in (self._inherited, self._on_other_data)
        )
        return replace(plan, earlier=earlier, on_other_data=elsewhere)

    def _all_phases(self) -> list[Phase]:
        return [phase for run in self._with_runs().spendings(self._ledger) for phase in run.phases]

    def _runs_in_weights(self) -> list[EarlierRun]:
        plan = self._with_runs()
        return [*plan.on_other_data, *plan.earlier, plan.run_of(self._ledger)]

    def _publish(self) -> None:
        """Write the steps into the models' provenance: a program that asks for ε or the state may save weights next."""
        for provenance in _followed.get(self, ()):
            provenance.publish()

    def _others_in_weights(self) -> list[EarlierRun]:
        return [run for provenance in _followed.get(self, ()) for run in provenance.others()]

    def _name_steps(self) -> None:
        """A history without names, as a program assigns it, is taken for the weights' own if it begins like that."""
        for run in self._inherited:
            if not self._ledger.lineage and _common_steps(self._ledger.phases, list(run.phases)) == run.steps:
                self._ledger.lineage = dict(run.lineage)

    def _found(self, runs: Iterable[EarlierRun], on_other_data: bool) -> None:
        new = self._with_runs().unknown(runs, self._ledger)
        self._inherit(*(((), new) if on_other_data else (new, ())))

    def _inherit(self, counted: Iterable[EarlierRun], on_other_data: Iterable[EarlierRun]) -> None:
        self._inherited = distinct([*self._inherited, *counted])
        self._on_other_data = distinct([*self._on_other_data, *on_other_data])
        self._name_steps()
        for run in self._inherited:
            if run.unit != "item":
                raise SettingError(
                    "The module's weights come from private training with a person as the unit of privacy, and here "
                    "it is an item. If that was on other data, say so with PrivacyEngine(other_data=True)."
                )

    def state_dict(self, destination: dict[str, Any] | None = None) -> dict[str, Any]:
        self._publish()
        state = {} if destination is None else destination
        state.update(
            history=self.history,
            mechanism=self._kind,
            # Only a seed needs them. How far workers have read ahead follows the samples' private sizes.
            draws=self._draws if self._ledger.seeded else self._ledger.steps,
            seeded=self._ledger.seeded,
            distributed=self._ledger.distributed,
            abandoned={name: list(stretch) for name, stretch in self._ledger.abandoned.items()},
            inherited=stored_runs(self._inherited),
            on_other_data=stored_runs(self._on_other_data),
            lineage=dict(self._ledger.lineage),
            backends=list(self._ledger.backends),
        )
        return state

    def _include(self, state: Mapping[str, Any]) -> None:
        """Count the steps of `state` that are not counted yet, and forget none."""
        current, (loaded, draws) = self._ledger, read_state(state)
        self._inherit(*_other_runs(state))
        current.abandoned = loaded.abandoned = loaded.abandoned | current.abandoned
        shared = _common_steps(current.phases, loaded.phases)
        # They may have gone separate ways, with steps that look alike.
        if _is_ahead(current, loaded) and _is_ahead(loaded, current):
            shared = min(shared, current.steps - current.steps_missing_from(loaded))
        self._draws = max(self._draws, draws)
        if shared == loaded.steps:
            return
        # A name stands for a history's first steps, so those that now follow the loaded ones need a new one.
        if shared:
            for name, end in current.lineage.items():
                loaded.lineage[name] = max(min(end, shared), loaded.lineage.get(name, 0))
        if shared < current.steps:
            loaded.lineage[secrets.token_hex(8)] = loaded.steps + current.steps - shared
        for phase in current.phases:
            if phase.steps > shared:
                _append(loaded.phases, phase._replace(steps=phase.steps - shared))
            shared = max(0, shared - phase.steps)
        loaded.seeded |= current.seeded
        loaded.backends += [name for name in current.backends if name not in loaded.backends]
        loaded.distributed |= current.distributed
        self._ledger, self._draws = loaded, max(self._draws, loaded.steps)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replace the history with that of a state which hushgrad or Opacus wrote."""
        ledger, draws = read_state(state_dict)
        self._inherit(*_other_runs(state_dict))
        if not (ledger.seeded and self._ledger.seeded):  # a seed takes the same steps again
            ledger.keep_charged(self._ledger.lineage, self._ledger.phases, self._ledger.abandoned)
        forgotten = self._ledger.steps - ledger.steps - ledger.abandoned_steps
        # Only a seeded run that goes back is meant to meet its samples again.
        self._draws = draws if self._ledger.seeded else max(draws, self._draws)
        self._ledger = ledger
        self._name_steps()
        if forgotten > 0:
            warnings.warn(
                f"The loaded history is shorter, so ε no longer counts {forgotten} of the steps taken. If anything "
                "from them was published or led to this choice, the true ε is higher than the one reported. To go "
                "back to earlier weights alone, call the module's load_state_dict.",
                stacklevel=2,
            )


class PRVAccountant(Accountant):
    """The tightest bound on ε, as from `hushgrad.accounting`."""

    def __init__(self) -> None:
        super().__init__("prv")


class RDPAccountant(Accountant):
    """The bound from Rényi differential privacy."""

    def __init__(self) -> None:
        super().__init__("rdp")


def create_accountant(mechanism: str) -> Accountant:
    return PRVAccountant() if check_kind(mechanism) == "prv" else RDPAccountant()


def _append(phases: list[Phase], new: Phase) -> None:
    if phases and phases[-1][:2] == new[:2]:
        new = new._replace(steps=phases.pop().steps + new.steps)
    phases.append(new)


def _common_steps(first: list[Phase], second: list[Phase]) -> int:
    """How many steps two histories begin alike with."""
    count = 0
    for one, other in zip(first, second, strict=False):
        count += min(one.steps, other.steps) if one[:2] == other[:2] else 0
        if one != other:
            break
    return count


def _is_ahead(ledger: Ledger, other: Ledger) -> bool:
    """Whether `ledger` is known to hold a step that `other` does not."""
    return any(end > other.lineage.get(name, 0) for name, end in ledger.lineage.items())


def _other_runs(state: Mapping[str, Any]) -> list[list[EarlierRun]]:
    keys = "inherited", "on_other_data"
    return [restored_runs(state.get(key, stored_runs(())), "The accountant's state") for key in keys]


def read_state(state: Mapping[str, Any]) -> tuple[Ledger, int]:
    """Check an accountant's state, and return its ledger and the number of samples drawn."""
    if not isinstance(state, Mapping) or not isinstance(state.get("history"), list | tuple):
        raise SettingError("The accountant's state has no history. Give what its state_dict() returned.")
    tally(state["history"])
    phases = [Phase(float(s), float(q), int(n)) for s, q, n in state["history"]]
    lineage = {str(name): check_count("lineage", end) for name, end in dict(state.get("lineage", {})).items()}
    ledger = Ledger(phases, seeded=bool(state.get("seeded")), lineage=lineage)
    if max(lineage.values(), default=0) > ledger.steps:
        lineage.clear()  # the history was edited, so the names are not its own
    if ledger.steps:
        ledger.backends = [name for name in state.get("backends", [UNRECORDED]) if name in BACKENDS]
        ledger.distributed = bool(state.get("distributed", True))
        ledger.abandoned = restored_stretches(state.get("abandoned", {})) if lineage else {}
    _other_runs(state)
    return ledger, max(ledger.steps, check_count("draws", state.get("draws", 0), low=0))
