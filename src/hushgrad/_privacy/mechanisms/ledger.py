"""The ledger: a run's account of the steps that it has released, from which its ε is computed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from hushgrad._privacy.accounting import Phase

UNRECORDED = "not recorded"
BACKENDS = ("triton", "numba", "torch", UNRECORDED)


class Stretch(NamedTuple):
    """Steps that were taken under one name, from number `start` to before `end`, and what each cost at most."""

    start: int
    end: int
    noise_multiplier: float
    sample_rate: float

    def charge(self, groups: int) -> Phase:
        return Phase(self.noise_multiplier, self.sample_rate, -((self.start - self.end) // groups))


@dataclass
class Ledger:
    """The steps that a run has released. It holds nothing secret, so all of it may go into a checkpoint or report."""

    phases: list[Phase] = field(default_factory=list)
    bounds: list[tuple[int, float]] = field(default_factory=list)  # (first step, C), at each change
    seeded: bool = False  # whether any step's noise came from a seed
    lazy_noise: bool = False  # whether any step's noise for a table was put off until its rows were read
    losses: list[float] = field(default_factory=list)  # each step's noised loss, if the run releases it
    # A random name for each stretch between two loads, with the count of steps at its end. It tells one run from
    # another of the same settings.
    lineage: dict[str, int] = field(default_factory=dict)
    # By name, steps that were released before the run went back to an older checkpoint. They stay charged.
    abandoned: dict[str, Stretch] = field(default_factory=dict)
    # With correlated noise, `phases` count rounds.
    prepaid_steps: int = 0  # those that came after the first of their round
    restarts: list[int] = field(default_factory=list)  # the steps at which a new key began a new round
    seed_fingerprint: str | None = None  # of the latest key, if it came from a seed
    backends: list[str] = field(default_factory=list)  # the kernels that ran, on any rank
    distributed: bool = False  # whether any step was taken by several processes

    @property
    def steps(self) -> int:
        return sum(phase.steps for phase in self.phases) + self.prepaid_steps

    @property
    def abandoned_steps(self) -> int:
        return sum(stretch.end - stretch.start for stretch in self.abandoned.values())

    def keep_charged(
        self, lineage: Mapping[str, int], phases: Sequence[Phase], abandoned: Mapping[str, Stretch]
    ) -> None:
        """Given another ledger's fields, charge its steps that this one lacks, if both are of the same run."""
        if self.lineage.keys().isdisjoint(lineage):
            return
        dearest = min(phase.noise_multiplier for phase in phases), max(phase.sample_rate for phase in phases)
        taken = [
            (
                name,
                Stretch(max((other for other in lineage.values() if other < end), default=0), end, *dearest),
            )
            for name, end in lineage.items()
        ]
        for name, stretch in [*taken, *abandoned.items()]:
            known = self.abandoned.get(name, stretch)
            start, end = (
                max(min(stretch.start, known.start), self.lineage.get(name, 0)),
                max(stretch.end, known.end),
            )
            if start < end:
                self.abandoned[name] = known._replace(start=start, end=end)

    def rounds_at(self, steps: int, groups: int) -> int:
        """How many rounds had begun after `steps` of the steps, in a run with this many groups."""
        edges = [0, *(start for start in self.restarts if start < steps), steps]
        return sum(-((start - end) // groups) for start, end in pairwise(edges))

    def history_at(self, steps: int, groups: int) -> list[Phase]:
        """The phases that had been charged after `steps` of the steps."""
        left = self.rounds_at(steps, groups)
        history = []
        for phase in self.phases:
            history.append(phase._replace(steps=min(phase.steps, left)))
            left -= history[-1].steps
        return history

    def steps_missing_from(self, other: "Ledger") -> int:
        """How many of these steps `other` is not known to hold."""
        shared = (min(end, other.lineage.get(name, 0)) for name, end in self.lineage.items())
        return self.steps - max(shared, default=0)

    def note_key(self, seed_fingerprint: str | None) -> int:
        """Note a key, and return the first step that it is for: the next, unless a seed gave the same key again."""
        is_new = seed_fingerprint is None or seed_fingerprint != self.seed_fingerprint
        if is_new and self.steps > max(self.restarts, default=0):
            self.restarts.append(self.steps)
        self.seed_fingerprint = seed_fingerprint
        return max(self.restarts, default=0)

    def record(self, cost: Phase, clipping_norm: float, lazy_noise: bool) -> None:
        """Charge one step. Its `cost` has no steps if its round has been charged already."""
        self.lazy_noise |= lazy_noise
        if not self.bounds or self.bounds[-1][1] != clipping_norm:
            self.bounds.append((self.steps, clipping_norm))
        if not cost.steps:
            self.prepaid_steps += 1
        elif self.phases and self.phases[-1][:2] == cost[:2]:
            self.phases[-1] = cost._replace(steps=self.phases[-1].steps + cost.steps)
        else:
            self.phases.append(cost)
