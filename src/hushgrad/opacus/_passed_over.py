"""Charges for samples that the user's loop drew and took no step on.

If it chooses among them by what they hold, those that it steps on are no Poisson samples. ε therefore counts each
sample that training has passed over as a step. Only the way in which the loader is read tells training from evaluation.
"""

from dataclasses import dataclass, field

from hushgrad._privacy.accounting import Phase

# Readings before the first step that count as a look at the data, unless the program later passes a sample over.
_LOOKS = 2


@dataclass(eq=False)
class Reading:
    """One iteration over the private loader, to its end or not."""

    # By the sample's number, what a step on it would cost.
    unused: dict[int, Phase] = field(default_factory=dict)
    samples: int = 0
    trains: bool = False  # whether a step has been taken in it
    evaluates: bool = False  # whether it was read, or the model was called, in eval mode or without gradients


class PassedOver:
    """Follows the readings, and says what must be charged."""

    def __init__(self) -> None:
        self._since_step: list[Reading] = []  # those that were read since the last step
        self._looks: list[Phase] | None = None  # None until the first step

    def handed_over(self, reading: Reading, draw: int, cost: Phase) -> None:
        if reading not in self._since_step:
            # Of the evaluations that have gone by, only those of one sample can still come to count.
            self._since_step = [earlier for earlier in self._since_step if _may_count(earlier)] + [reading]
        reading.samples += draw not in reading.unused
        reading.unused[draw] = cost

    def left_behind(self, reading: Reading, draw: int | None) -> list[Phase]:
        """What is due as a reading that trains moves on to the sample `draw`, or ends."""
        numbers = [number for number in reading.unused if number != draw] if reading.trains else []
        due = [reading.unused.pop(number) for number in numbers]
        if due and self._looks:
            due, self._looks = due + self._looks, []
        return due

    def due_before(self, reading: Reading, draw: int) -> list[Phase]:
        """What must be charged if a step is now taken on the sample `draw`."""
        due = [cost for number, cost in reading.unused.items() if number != draw]
        others = self._others(reading)
        if self._looks is not None or len(others) > _LOOKS:
            due += _costs(others)
        return due + (self._looks or []) if due else due

    def stepped(self, reading: Reading, draw: int) -> None:
        """Note that the step was taken, and that what was due before it has been charged."""
        others = self._others(reading)
        if self._looks is None:
            self._looks = _costs(others) if len(others) <= _LOOKS else []
        elif self.due_before(reading, draw):
            self._looks = []
        for charged in (reading, *others):
            charged.unused.clear()
        reading.trains, self._since_step = True, []

    def _others(self, reading: Reading) -> list[Reading]:
        """The other readings whose unused samples count.

        A loop that scores one new sample after another, until it likes one, looks like evaluation throughout.
        """
        scoring = reading.evaluates and reading.samples == 1
        return [
            other
            for other in self._since_step
            if other is not reading
            and other.unused
            and (other.trains or not other.evaluates or (scoring and other.samples == 1))
        ]


def _may_count(reading: Reading) -> bool:
    return reading.trains or not reading.evaluates or reading.samples == 1


def _costs(readings: list[Reading]) -> list[Phase]:
    return [cost for reading in readings for cost in reading.unused.values()]
