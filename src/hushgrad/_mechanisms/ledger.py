"""What has been released."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from hushgrad._accounting import Phase

UNRECORDED = "not recorded"
# A run has the last of these that any of its steps had.
VERDICTS = ("proved", "one at a time", "tested", UNRECORDED)
BACKENDS = ("triton", "numba", "torch", UNRECORDED)


@dataclass
class Ledger:
    """It holds released values only, so all of it may go into a checkpoint or a report."""

    phases: list[Phase] = field(default_factory=list)
    bounds: list[tuple[int, float]] = field(default_factory=list)  # (first step, bound), one for each change
    seeded: bool = False  # whether any step's noise came from a seed
    lazy_noise: bool = False  # whether any step's noise for a table was put off until its rows were read
    independence: str | None = (
        None  # how the examples are known not to act on each other; None before any step
    )
    tested: tuple[str, ...] = ()  # the places in the code that were tested, and not proved
    losses: list[float] = field(default_factory=list)  # each step's noised loss, if the run releases it
    # A random name for each stretch between two loads, with the count of steps at its end. It tells one run from
    # another of the same settings.
    lineage: dict[str, int] = field(default_factory=dict)
    # With correlated noise, `phases` count rounds.
    prepaid_steps: int = 0  # those that came after the first of their round
    restarts: list[int] = field(default_factory=list)  # the steps at which a new key began a new round
    seed_fingerprint: str | None = None  # of the latest key, if it came from a seed
    backends: list[str] = field(default_factory=list)  # the kernels that ran, on any rank

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An older pickle lacks the newer fields."""
        vars(self).update(vars(Ledger()) | state)

    @property
    def steps(self) -> int:
        return sum(phase.steps for phase in self.phases) + self.prepaid_steps

    def rounds_at(self, steps: int, groups: int) -> int:
        """How many rounds had begun after `steps` of the steps, in a run with this many groups."""
        edges = [0, *(start for start in self.restarts if start < steps), steps]
        return sum(-((start - end) // groups) for start, end in pairwise(edges))

    def history_at(self, steps: int, groups: int) -> list[Phase]:
        """What had been charged by then."""
        left, history = self.rounds_at(steps, groups), []
        for phase in self.phases:
            history.append(phase._replace(steps=min(phase.steps, left)))
            left -= history[-1].steps
        return history

    def steps_missing_from(self, other: "Ledger") -> int:
        """How many of these steps `other` is not known to hold."""
        shared = (min(end, other.lineage.get(name, 0)) for name, end in self.lineage.items())
        return self.steps - max(shared, default=0)

    def note_key(self, seed_fingerprint: str | None) -> int:
        """Return the step from which the key is in force: the next one, unless a seed has given the same key again."""
        is_new = seed_fingerprint is None or seed_fingerprint != self.seed_fingerprint
        if is_new and self.steps > max(self.restarts, default=0):
            self.restarts.append(self.steps)
        self.seed_fingerprint = seed_fingerprint
        return max(self.restarts, default=0)

    def record(self, cost: Phase, bound: float, lazy_noise: bool) -> None:
        """One step. Its `cost` has no steps if its round has been charged."""
        self.lazy_noise |= lazy_noise
        if not self.bounds or self.bounds[-1][1] != bound:
            self.bounds.append((self.steps, bound))
        if not cost.steps:
            self.prepaid_steps += 1
        elif self.phases and self.phases[-1][:2] == cost[:2]:
            self.phases[-1] = cost._replace(steps=self.phases[-1].steps + cost.steps)
        else:
            self.phases.append(cost)

    def note_independence(self, verdict: str, tested: Iterable[str]) -> None:
        self.independence = max(self.independence or verdict, verdict, key=VERDICTS.index)
        if verdict == "tested":
            self.tested = tuple(dict.fromkeys([*self.tested, *tested]))
