"""Whether a batch may run as a whole, with the memory of the routes that have been probed and proved."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from hushgrad._grads.causes import Cause, Remedy
from hushgrad._grads.checks.probe import EXAMPLES, probe, with_new_route
from hushgrad._grads.checks.trials import carry_out, mixing_through
from hushgrad._grads.proof.escapes import Escape
from hushgrad._grads.proof.flow import Flow
from hushgrad._grads.recording.axis import BatchAxis
from hushgrad._grads.recording.passes import Pass, PassRunner
from hushgrad._grads.recording.split_pass import SplitPass
from hushgrad._grads.recording.tape import Site, Tape
from hushgrad._grads.records.combining import Form

_ALIKE = Cause(
    "the probe's examples were all alike, or had no finite gradient other than zero", Remedy.VARY_EXAMPLES
)
_OTHER_ROUTE = Cause("the forward pass takes a route that the probe's examples do not", Remedy.ONE_ROUTE)
_UNPROVED = Cause("the pass's branches differ from one run of the same batch to the next", Remedy.ONE_ROUTE)
# The probe runs again when the batch's size, or its padded length, has grown by these factors.
_LARGER, _LONGER = 2, 1.5
# A pass may be run to find that its route is new, then to follow it, and again once its branches have been tried.
_ATTEMPTS = 3
# The proof is made anew after this many micro-batches, and whenever their number has doubled: a Python value may have
# changed what a route does, as at the end of a warm-up.
_FIRST_RENEWAL = 16

AnyPass = TypeVar("AnyPass", Pass, SplitPass)


class Probed(Protocol):
    """What it takes to choose the path for some examples."""

    @property
    def size(self) -> int: ...

    @property
    def padded_to(self) -> int:
        """The size of the longest item, or 0 if the items did not differ in size."""

    def varied_items(self, count: int) -> Sequence[Any]:
        """`count` items, as unlike each other as can be seen, made up from the dataset if need be."""

    def all_items(self) -> Sequence[Any]: ...


class Miss(NamedTuple):
    """Why a batch must run one example at a time."""

    cause: Cause
    is_final: bool  # whether it holds for every batch


class FastPath:
    """A route is probed on a few examples, and then proved by following the data of a whole micro-batch.

    `run(tape, follows)` makes a pass over all the examples. All processes get the same kind of result.
    """

    def __init__(self, runner: PassRunner, form: Form, narrow: bool) -> None:
        self._runner, self._ranks, self._form, self._narrow = runner, runner.layout.ranks, form, narrow
        self._axes: dict[Site, BatchAxis | None] = {}
        self._probed: set[Hashable] = set()
        self._proved: set[Hashable] = set()
        self._tried: set[Escape] = set()
        self._untried: dict[Escape, None] = {}  # answers that could mix, and have not been given yet
        self._followed: set[frozenset[Hashable]] = (
            set()
        )  # the calls of each proved route, as one that is left out matters too
        self._passes, self._renewal = 0, _FIRST_RENEWAL
        self._probed_size = self._probed_length = self._proved_size = self.probes = 0
        self._has_widened = False  # in the latest probe
        self.doubts: dict[str, None] = {}  # what could only be tested

    def new_tape(self, examples: Probed) -> Tape:
        return Tape(max(1, examples.size), self._form, dict(self._axes), narrow=self._narrow)

    def count_batch(self) -> bool:
        """Whether the proof is due again."""
        self._passes += 1
        if is_due := self._passes == self._renewal:
            self._renewal *= 2
        return is_due

    def forget_proofs(self) -> None:
        self._proved_size = 0
        self._tried.clear()

    def verified_pass(
        self, examples: Probed, size: int, run: Callable[[Tape, bool], AnyPass]
    ) -> AnyPass | Miss:
        """No process has more than `size` examples."""
        result: AnyPass | Miss = Miss(_ALIKE, False)
        if self._probed and size <= _LARGER * self._probed_size:
            # A slice or a chunk may reach into another example only from some size on.
            result = self._proved_pass(examples, size, run, size > self._proved_size)
        if isinstance(result, Miss) and not result.is_final:
            for items, widens in self._probes(examples):
                if failure := self._probe(examples, items, size, widens):
                    return Miss(failure, True)
                if self._probed:
                    result = self._proved_pass(examples, size, run, True)
                if not isinstance(result, Miss) or result.cause != _OTHER_ROUTE:
                    break
        return result

    def _probes(self, examples: Probed) -> Iterator[tuple[Sequence[Any], bool]]:
        """Items to probe, and whether to widen 16 bits, for as long as the batch takes another route than they."""
        yield (items := examples.varied_items(EXAMPLES)), True
        if self._has_widened:  # which takes a model that looks at dtypes along another route
            yield items, False
        if found := with_new_route(self._runner, examples.all_items(), self._probed):
            yield found, True

    def _proved_pass(
        self, examples: Probed, size: int, run: Callable[[Tape, bool], AnyPass], follows: bool
    ) -> AnyPass | Miss:
        for _ in range(_ATTEMPTS):
            result = run(self.new_tape(examples), follows and examples.size > 1)
            escapes = self._new_escapes(result.flow, result.answers) if result.flow else []
            if not (cause := self._ranks.first_cause(self._objection(examples, result, escapes))):
                self._proved_size = max(self._proved_size, size)
                return result
            result.tape.clear()
            if cause != _UNPROVED:
                return Miss(cause, cause.is_mixing)
            if failure := self._try(escapes, examples.all_items):
                return Miss(failure, True)
            follows = True
        return Miss(_UNPROVED, False)

    def _objection(self, examples: Probed, result: Pass | SplitPass, escapes: list[Escape]) -> Cause | None:
        if result.tape.failure and not result.tape.sites <= self._probed:
            return _OTHER_ROUTE
        # One example cannot be mixed with another, but only a finished pass shows that nothing escaped.
        if result.tape.failure or (examples.size <= 1 and isinstance(result, Pass)):
            return result.tape.failure
        if not (route := result.route) <= self._probed or examples.padded_to > _LONGER * self._probed_length:
            return _OTHER_ROUTE
        if result.flow and not escapes:
            self._proved |= route
            self._followed.add(frozenset(result.calls))
            self.doubts |= result.flow.doubts
        elif examples.size > 1:
            is_known = route <= self._proved and frozenset(result.calls) in self._followed
            if (
                escapes
                or not is_known
                or any((own.place[0], own.answer) in result.answers for own in self._untried)
            ):
                return _UNPROVED
        return None

    def _probe(self, examples: Probed, items: Sequence[Any], size: int, widens: bool) -> Cause | None:
        self.probes += 1
        larger = size if size > self._probed_size else 0
        verdict = probe(self._runner, items, self._form, self._axes, larger, widens)
        for site, axis in verdict.axes.items():
            old = self._axes.get(site, axis)
            if old and axis and old.folded and axis == BatchAxis(old.dim):
                continue  # sequences of one token: a special case of what is known
            if old != axis:
                self._probed.clear()
            self._axes[site] = axis
        if verdict.flow is None:
            return verdict.failure
        if failure := self._try(self._new_escapes(verdict.flow, verdict.answers), lambda: items):
            return failure
        self._probed |= verdict.route
        self.doubts |= verdict.flow.doubts
        self._probed_size = max(self._probed_size, size, EXAMPLES + 1)
        self._probed_length = max(self._probed_length, examples.padded_to)
        self._has_widened = verdict.has_widened
        return None

    def _new_escapes(self, flow: Flow, answers: set[Hashable]) -> list[Escape]:
        """A neutral answer needs no trial yet, if the other one would show among a pass's `answers`."""
        new = []
        for escape in (own for own in flow.escapes.found if own not in self._tried):
            if not (
                escape.is_neutral and (escape.place[0], escape.answer) in answers and not escape.is_backward
            ):
                new.append(escape)
            elif (other := escape._replace(answer=not escape.answer)) not in self._tried:
                self._untried[other] = None
        return new

    def _try(self, escapes: list[Escape], read: Callable[[], Sequence[Any]]) -> Cause | None:
        """Whether values that left torch, in a pass over the items that `read` gives, mix them."""
        if not self._ranks.any(bool(escapes)):
            return None
        items = read()
        plan = mixing_through(escapes, items, self.doubts)
        if not (failure := self._ranks.first_cause(carry_out(self._runner, plan, items[0]))):
            self._tried.update(escapes)
            self._untried = {own: None for own in self._untried if own not in self._tried}
        return failure
