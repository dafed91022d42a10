"""The ledger, in the shape of an Opacus accountant."""

import secrets
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from hushgrad._accounting import Phase, best_renyi_order, bound, least_noise, renyi_bound, tally
from hushgrad._errors import SettingError, check_count, check_number
from hushgrad._mechanisms import BACKENDS, UNRECORDED, VERDICTS, Ledger
from hushgrad.opacus._left_out import refuse_arguments

_BOUNDS = {"prv": bound, "rdp": renyi_bound}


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
        self.load_state_dict({"history": history})

    def __len__(self) -> int:
        return len(self._ledger.phases)

    def mechanism(self) -> str:
        return self._kind

    def step(self, *, noise_multiplier: float, sample_rate: float) -> None:
        """Charge a step that was taken elsewhere. Those of `make_private`'s optimizer are charged without it."""
        for cost in tally([(noise_multiplier, sample_rate, 1)]):
            _append(self._ledger.phases, cost)
            self._ledger.note_independence(UNRECORDED, ())

    def get_optimizer_hook_fn(self, sample_rate: float) -> Callable[[Any], None]:
        """For `attach_step_hook`. It charges no step twice, and none at less than the rate that was sampled."""

        def charge(optimizer: Any) -> None:
            if optimizer._session.accountant is not self:
                rate = max(sample_rate, optimizer._session.population.sample_rate)
                self.step(noise_multiplier=optimizer.noise_multiplier, sample_rate=rate)

        return charge

    def get_epsilon(self, delta: float, alphas: Sequence[float] | None = None, **unsupported: Any) -> float:
        """With `alphas`, the bound is Rényi's at those orders."""
        refuse_arguments(unsupported)
        if alphas is not None:
            return self.get_privacy_spent(delta=delta, alphas=alphas)[0]
        return _BOUNDS[self._kind](self.history, delta).epsilon

    def get_privacy_spent(
        self, *, delta: float, alphas: Sequence[float] | None = None
    ) -> tuple[float, float]:
        """The ε that Rényi differential privacy shows, and the order that shows it."""
        if alphas is not None and not len(alphas):
            raise SettingError("alphas is empty. Give orders above 1, or leave it out.")
        return best_renyi_order(self.history, delta, alphas)

    def state_dict(self, destination: dict[str, Any] | None = None) -> dict[str, Any]:
        state = {} if destination is None else destination
        state.update(
            history=self.history,
            mechanism=self._kind,
            # Only a seed needs them. How far workers have read ahead follows the samples' private sizes.
            draws=self._draws if self._ledger.seeded else self._ledger.steps,
            seeded=self._ledger.seeded,
            independence=self._ledger.independence,
            tested=list(self._ledger.tested),
            lineage=dict(self._ledger.lineage),
            backends=list(self._ledger.backends),
        )
        return state

    def _include(self, state: Mapping[str, Any]) -> None:
        """Count the steps of `state` that are not counted yet, and forget none."""
        own, (other, draws) = self._ledger, read_state(state)
        shared = _common_steps(own.phases, other.phases)
        # They may have gone separate ways, with steps that look alike.
        if _is_ahead(own, other) and _is_ahead(other, own):
            shared = min(shared, own.steps - own.steps_missing_from(other))
        self._draws = max(self._draws, draws)
        if shared == other.steps:
            return
        # A name vouches for a history's first steps, so those that now come behind the other's need a new one.
        for name, end in own.lineage.items() if shared else ():
            other.lineage[name] = max(min(end, shared), other.lineage.get(name, 0))
        if shared < own.steps:
            other.lineage[secrets.token_hex(8)] = other.steps + own.steps - shared
        for phase in own.phases:
            if phase.steps > shared:
                _append(other.phases, phase._replace(steps=phase.steps - shared))
            shared = max(0, shared - phase.steps)
        other.seeded |= own.seeded
        other.backends += [name for name in own.backends if name not in other.backends]
        if own.independence:
            other.note_independence(own.independence, own.tested)
        self._ledger, self._draws = other, max(self._draws, other.steps)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """It takes a state that Opacus wrote, too."""
        ledger, draws = read_state(state_dict)
        forgotten = self._ledger.steps - ledger.steps
        # Only a seeded run that goes back is meant to meet its samples again.
        self._draws = draws if self._ledger.seeded else max(draws, self._draws)
        self._ledger = ledger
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


def read_state(state: Mapping[str, Any]) -> tuple[Ledger, int]:
    """The ledger and the number of samples drawn."""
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
        verdict = state.get("independence")
        ledger.note_independence(
            verdict if verdict in VERDICTS else UNRECORDED, map(str, state.get("tested", ()))
        )
    return ledger, max(ledger.steps, check_count("draws", state.get("draws", 0), low=0))
