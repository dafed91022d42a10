"""What other runs on the same data have spent."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from hushgrad._privacy.accounting import Phase, Spending, tally

_NOTHING = Spending()


@dataclass(frozen=True)
class EarlierRun:
    """One run's own spending, without that of the runs before it."""

    phases: tuple[Phase, ...]
    steps: int
    unit: str  # "item" or "person"
    lineage: Mapping[str, int]  # as in `Ledger`
    cautions: tuple[str, ...]  # those of its report that pass on to every later one
    date: str | None = None
    weights_sha256: str | None = None
    beside_steps: Spending = _NOTHING  # on its size, its labels and the steps that it abandoned

    @property
    def spending(self) -> Spending:
        return self.beside_steps.after(self.phases)

    def covers(self, other: "EarlierRun") -> bool:
        """Whether every step of `other` is known to be one of this run's. Equal settings do not show that."""
        is_named = max(other.lineage.values(), default=0) == other.steps
        return (
            is_named
            and all(self.lineage.get(name, 0) >= steps for name, steps in other.lineage.items())
            # Names alone could be wrong. With these, leaving `other` out drops no charge and no caution.
            and _charges(self) >= _charges(other)
            and self.beside_steps.epsilon >= other.beside_steps.epsilon
            and self.beside_steps.delta >= other.beside_steps.delta
            and set(self.cautions) >= set(other.cautions)
            and self.unit == other.unit
        )


def _charges(run: EarlierRun) -> Counter[tuple[float, float]]:
    return Counter({(sigma, rate): steps for sigma, rate, steps in tally(run.spending.phases)})


def distinct(runs: Iterable[EarlierRun]) -> tuple[EarlierRun, ...]:
    """`runs` without those that took no step, or that another covers. Each keeps its first place."""
    kept: list[EarlierRun] = []
    for run in runs:
        if run.steps and not any(other.covers(run) for other in kept):
            place = next((place for place, other in enumerate(kept) if run.covers(other)), len(kept))
            kept[place:] = [run, *(other for other in kept[place:] if not run.covers(other))]
    return tuple(kept)
