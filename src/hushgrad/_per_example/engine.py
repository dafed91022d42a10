"""A step's per-example gradients: in lockstep where `vmap` can run the code, and else one example at a time.

Each way gives an example the same gradient, that of its own batch of one. So the choice may depend on the others.
"""

import traceback
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol, TypeAlias, get_args

import numpy as np
import torch
from numpy.typing import NDArray

from hushgrad._core.errors import FallbackWarning, HushgradError, PeerError, SettingError
from hushgrad._per_example.causes import Cause, Remedy, place_in
from hushgrad._per_example.factors.combining import Form
from hushgrad._per_example.factors.gradients import Clipper, MicroBatchGradients
from hushgrad._per_example.guards.writes import ExtraStates, Write, first_difference
from hushgrad._per_example.lockstep import checks
from hushgrad._per_example.lockstep.halves import Halves
from hushgrad._per_example.lockstep.level import Diverged, Lockstep
from hushgrad._per_example.lockstep.passes import Pass, Runner
from hushgrad._per_example.lockstep.recompute import recomputed
from hushgrad._per_example.lockstep.shims import Rewriting
from hushgrad._per_example.lockstep.stack import Bucket, Stack, rows_by_key
from hushgrad._per_example.lockstep.state import KEEPS_STATE
from hushgrad._per_example.tape import Tape
from hushgrad._torch.private import own_buffers
from hushgrad._torch.randomness import reseed, torch_states

if TYPE_CHECKING:
    from hushgrad._per_example.compiled.capture import CompiledPath

Method: TypeAlias = Literal["auto", "ghost", "fast", "loop"]

_ASKED = Cause('method="loop" was asked for', Remedy.AUTO_METHOD)
_KEEPS_TENSOR = Cause(
    "the model or the loss uses a tensor that it kept from an earlier pass", Remedy.KEEP_NOTHING
)
_READS_VALUES = Cause(
    "the loss reads a Python value or a size that differs among the examples", Remedy.ONLY_TENSORS
)
# Beyond this many answers to one question, or this many regroupings of some examples, one at a time is faster.
_MOST_ANSWERS, _MOST_REGROUPINGS = 4, 16
# The loss is compared with the loss as written at the first step, and at each power of two from this one on.
_NEXT_COMPARISON = 16


class Examples(Protocol):
    """Some of this process's examples of one step. There may be none."""

    @property
    def buckets(self) -> Sequence[Bucket]: ...
    @property
    def limit(self) -> int | None:
        """The most examples in one pass."""

    @property
    def last(self) -> bool: ...
    @property
    def seeds(self) -> tuple[bytes, bytes]:
        """For torch's generators; and for NumPy's and Python's, whose draws all of a step's examples share."""


class _Group(NamedTuple):
    """The examples of one pass."""

    stack: Stack
    members: Sequence[int] | None = None  # the rows that count, if not all do
    seed: bytes | None = None  # if it has been tried, and must meet the same draws again
    is_padding_example: bool = False

    def counted(self) -> Stack:
        return self.stack if self.members is None else self.stack.select(self.members)


class Finished(NamedTuple):
    """A pass that counts, or a padding example."""

    done: Pass
    rows: NDArray[np.int64]  # the example in each of its rows
    members: Sequence[int] | None
    is_padding_example: bool
    last: bool  # of the logical batch

    @property
    def indices(self) -> list[int]:
        """The examples that count."""
        return (self.rows if self.members is None else self.rows[self.members]).tolist()  # type: ignore[no-any-return]


class Engine:
    """Chooses how each group of examples runs, and tells the user when they run one at a time."""

    def __init__(
        self,
        runner: Runner,
        method: Method,
        halves: Halves | None = None,
    ) -> None:
        if method not in get_args(Method):
            raise SettingError(f"method is {method!r}. Give one of {', '.join(map(repr, get_args(Method)))}.")
        self._runner, self._method, self._peers = runner, method, runner.strategy.peers
        self._passes = halves or runner
        self._form: Form = "auto" if method == "loop" else method
        self._state, self._extra_states = checks.StateCheck(runner), ExtraStates(runner.strategy.modules)
        self._warned: set[Cause | None] = set()
        self._uses: dict[str, int] = {}  # for `Recomputation`
        self._writes: Mapping[str, Write] | None = None  # those that every pass of the step has made
        self.is_as_written: bool | None = (
            None  # whether the loss on a batch is the loss on each example alone
        )
        self.looped = 0  # examples that have run one at a time
        self.compiled: CompiledPath | None = None
        self.reset()

    def reset(self) -> None:
        """Start anew, as after a parameter has been frozen or unfrozen."""
        self.cause = _ASKED if self._method == "loop" else None  # why examples run one at a time
        self._for_good: Cause | None = None  # one that a forward half cannot find again
        self._steps, self._rewrites, self._by_value = 0, False, False
        self._padding = checks.PaddingCheck(self._runner)
        self.tested: dict[str, object] = {}  # the user's rules that are in use, by name
        if self.compiled:
            self.compiled.reset()

    @property
    def fallback_reason(self) -> str | None:
        return self.cause.text if self.cause else None

    @property
    def independence(self) -> str:
        return "one at a time" if self.cause else "tested" if self.tested else "proved"

    def compile(self, sizes_vary: bool, is_seeded: bool, cuda_graphs: bool) -> None:
        """From now on, run passes in lockstep as a compiled graph where that can be done."""
        from hushgrad._per_example.compiled.capture import CompiledPath

        self.compiled = CompiledPath(self._runner, sizes_vary, is_seeded, cuda_graphs)

    def begin_step(self) -> None:
        self._writes = None
        self._extra_states.save()

    def gradients(
        self, micro_batches: Iterable[Examples], survey: checks.Survey, clipper: Clipper | None = None
    ) -> Generator[MicroBatchGradients, None, None]:
        """Those of one step. They may be released only once the iteration has ended, and nothing was refused.

        With the step's `clipper`, a `Recomputation` may go on to the sums.
        """
        with closing(self.passes(micro_batches, survey, clipper)) as passes:
            for finished in passes:
                gradients = finished.done.gradients()
                yield MicroBatchGradients(
                    gradients,
                    not finished.is_padding_example,
                    finished.last,
                    finished.members,
                    finished.indices,
                )

    def passes(
        self, micro_batches: Iterable[Examples], survey: checks.Survey, clipper: Clipper | None = None
    ) -> Generator[Finished, None, None]:
        number = self._steps + 1
        if is_due := number & (number - 1) == 0:
            self._runner.find_holders()
            self._padding.renew()
            self.cause = self._lasting_cause()
        if is_due and (
            self.is_as_written is None or (self.is_as_written and number not in range(2, _NEXT_COMPARISON))
        ):
            self.is_as_written = checks.compare_with_batch(self._runner, survey)
        if number == 1 and not self.cause:
            self._by_value = checks.needs_values(self._runner, survey.alone[0])
        self._state.has_exposed |= self.cause is not None
        with self._state.watching(survey.alone, is_due, self._forget_tensors):
            for examples in micro_batches:
                yield from self._passes_over(
                    examples, _Group(survey.alone[0], is_padding_example=True), clipper
                )
            self._check_writes(survey.alone[0])
        self._warn()
        self._steps = number

    def apply_writes(self) -> None:
        """How often the model is written to must not tell how many passes there were, so it is once for the step."""
        for write in (self._writes or {}).values():
            write.apply()
        self._writes = None

    def _passes_over(
        self, examples: Examples, padding: _Group, clipper: Clipper | None
    ) -> Iterator[Finished]:
        if self.cause == _ASKED:
            stacks = [stack for bucket in examples.buckets for stack in bucket.at_own_lengths()]
        else:
            stacks = self._padding.stacks(examples.buckets)
        waiting = deque(_Group(part) for stack in stacks for part in stack.split(examples.limit))
        if self._by_value:
            self._group_by_value(waiting)
        passes, self._regroupings, has_more = 0, 0, True
        while has_more:
            group, passes = waiting.popleft() if waiting else padding, passes + 1
            if self.cause and len(group.stack) > 1:
                group, *others = map(_Group, group.counted().split(1))
                waiting.extendleft(reversed(others))
            group = group._replace(seed=group.seed or examples.seeds[0] + passes.to_bytes(4))
            with ExitStack() as later:
                if (done := self._try(group, examples.seeds[1], clipper, later, waiting)) is None:
                    continue
                has_more = self._peers.any(bool(waiting))
                is_last = examples.last and not has_more
                yield Finished(done, group.stack.indices, group.members, group.is_padding_example, is_last)
            self._note_writes(done.writes)

    def _try(
        self,
        group: _Group,
        shared_seed: bytes,
        clipper: Clipper | None,
        later: ExitStack,
        waiting: deque[_Group],
    ) -> Pass | None:
        """None if the pass has failed on any peer. The group's examples are then `waiting` for another way."""
        runner, peers, tried = self._runner, self._peers, list[Lockstep]()
        assert group.seed is not None
        reseed(group.seed, runner.strategy.device, shared_seed)
        self._state.start.rewind_generators_outside_torch()
        done, error = None, None
        try:
            with peers.together():
                done = (
                    self._alone(group, tried) if self.cause else self._together(group, clipper, later, tried)
                )
        except (Exception, Diverged) as caught:
            error = caught
        lockstep = tried[-1] if tried else Lockstep()
        self._state.has_exposed |= lockstep.has_exposed or self.cause is not None
        error = lockstep.failure or error
        if error and checks.is_fatal(runner, error) and not lockstep.is_stale:
            raise error
        has_failed = (
            error or lockstep.is_stale or lockstep.answers is not None or (done and done.tape.failure)
        )
        if not peers.any(bool(has_failed)):
            self.looped += bool(self.cause) and not group.is_padding_example
            return done
        escape = done.tape.failure if done else None
        if done:
            done.tape.clear()
        groups = self._recover(group, lockstep, error, escape)
        waiting.extendleft(reversed([] if group.is_padding_example else groups))
        if self._by_value and not self.cause:
            self._group_by_value(waiting)
        return None

    def _alone(self, group: _Group, tried: list[Lockstep]) -> Pass:
        runner = self._runner
        tried.append(runner.new_pass(counts=not group.is_padding_example))
        return self._passes.alone(
            group.stack.alone(0, runner.strategy.device), tried[-1], Tape(1, self._form)
        )

    def _together(
        self, group: _Group, clipper: Clipper | None, later: ExitStack, tried: list[Lockstep]
    ) -> Pass:
        runner, device = self._runner, self._runner.strategy.device
        mode = partial(Rewriting, runner.strategy.is_sharded) if self._rewrites else nullcontext
        tape, before = Tape(len(group.stack), self._form, narrow=True), torch_states(device)

        def note_divergence(lockstep: Lockstep) -> None:
            lockstep.has_drawn = not all(map(torch.equal, before, torch_states(device)))
            lockstep.diverged_at = place_in(traceback.extract_stack())

        def start(tape: Tape, later: ExitStack | None = None) -> Callable[..., Pass]:
            options = {
                "members": group.members,
                "counts": not group.is_padding_example,
                "on_divergence": note_divergence,
            }
            tried.append(
                runner.new_pass(
                    tape.batch, mode=mode, tested=self.tested if self._rewrites else None, **options
                )
            )
            return partial(self._passes.together, group.stack, tried[-1], tape, later)

        if self.compiled and group.members is None and (graphed := self.compiled.run(group.stack, tape)):
            return Pass(tape, graphed.losses, {}, graphed)
        if not (runner.recompute and clipper):
            return start(tape, later)()
        counted = clipper._replace(clip_factors_for=torch.zeros_like) if group.is_padding_example else clipper
        return recomputed(runner, tape, counted, self._uses, start)

    def _recover(
        self, group: _Group, lockstep: Lockstep, error: BaseException | None, escape: Cause | None
    ) -> list[_Group]:
        """Choose the next way, alike on all peers, and return the groups to run in it."""
        runner, peers = self._runner, self._peers
        if peers.any(lockstep.is_stale):
            if self.cause:
                self._state.start.restore()
                raise HushgradError(KEEPS_STATE)
            self._forget_tensors()
        elif self.cause:
            if runner.keeps_batch_axis or not peers.any(lockstep.has_squeezed):
                self.cause, self._rewrites, runner.keeps_batch_axis = self._lasting_cause(), False, False
                raise error or HushgradError(
                    f"The pass cannot be recorded, because {escape and escape.text}."
                )
            self.cause, self._rewrites, runner.keeps_batch_axis = self._lasting_cause(), False, True
        elif peers.any(lockstep.needs_values) and not self._by_value:
            self._by_value = True
        elif peers.any(lockstep.has_custom_rule) and not self._rewrites:
            self._rewrites = True
        elif peers.any(lockstep.answers is not None):
            return self._regrouped(group, lockstep)
        elif cause := peers.first_cause(None if error else escape):
            self.cause = cause
        elif not self._rewrites:
            self._rewrites = True
        else:
            self.cause, self._rewrites = peers.first_cause(_cause_of(error)), False
        return [group]

    def falls_back(self, lockstep: Lockstep, error: BaseException | None, escape: Cause | None) -> bool:
        """After a backward half: whether it has failed on any peer, so that examples now run one at a time."""
        if error and (lockstep.level is None or checks.is_fatal(self._runner, error)):
            raise error
        if not self._peers.any(bool(error or escape)):
            return False
        if lockstep.level is None:
            raise HushgradError(f"The pass cannot be recorded, because {escape and escape.text}.")
        self.cause = self._for_good = self._peers.first_cause(escape or _cause_of(error))
        return True

    def _regrouped(self, group: _Group, lockstep: Lockstep) -> list[_Group]:
        """Examples that gave the same answer run together.

        An answer may have come from a random draw. To draw again would favour the answers of the others, so each
        example then keeps its row, and with it its draws.
        """
        members, answers, groups = group.members or range(len(group.stack)), lockstep.answers, [group]
        is_hopeless, self._regroupings = False, self._regroupings + 1
        if answers is not None:
            alike = [[members[row] for row in rows] for rows in rows_by_key(answers[row] for row in members)]
            most = max(2, min(len(members) // 2, _MOST_ANSWERS if lockstep.has_drawn else len(members)))
            is_hopeless = len(alike) > most or self._regroupings > _MOST_REGROUPINGS
            if not lockstep.has_drawn:
                groups = [_Group(group.stack.select(rows)) for rows in alike]
            else:
                filled = (
                    [row if row in rows else rows[0] for row in range(len(group.stack))] for rows in alike
                )
                groups = [
                    _Group(group.stack.select(a), rows, group.seed)
                    for a, rows in zip(filled, alike, strict=True)
                ]
        text = f"a value that differs among the examples leaves for Python{lockstep.diverged_at}"
        self.cause = self._peers.first_cause(Cause(text, Remedy.STAY_IN_TORCH) if is_hopeless else None)
        return groups

    def _group_by_value(self, waiting: deque[_Group]) -> None:
        groups = [
            part
            for g in waiting
            for part in ([g] if g.members is not None else map(_Group, g.stack.by_value()))
        ]
        waiting.clear()
        waiting.extend(groups)
        if self._peers.any(len(groups) > max(2, sum(len(group.stack) for group in groups) // 2)):
            self.cause = self.cause or _READS_VALUES

    def _lasting_cause(self) -> Cause | None:
        return self.cause if self.cause in (_ASKED, _KEEPS_TENSOR, self._for_good) else None

    def _forget_tensors(self) -> None:
        """A running total for a log is harmless, and one example at a time shows whether it is one."""
        self._state.start.restore()
        self.cause = self._lasting_cause() or _KEEPS_TENSOR

    def _warn(self) -> None:
        """Only once nothing has been refused, as that would be the true cause."""
        if self.is_as_written is False and None not in self._warned:
            checks.warn_of_mixing()
            self._warned.add(None)
        if (cause := self.cause) and cause not in self._warned and cause != _ASKED:
            warnings.warn(
                f"Examples run one at a time, which is exact but slower, because {cause.text}. {cause.remedy}",
                FallbackWarning,
                stacklevel=2,
            )
            self._warned.add(cause)

    def _note_writes(self, writes: Mapping[str, Write]) -> None:
        self._extra_states.require_unchanged()
        if self._writes is None:
            self._writes = writes
        elif name := first_difference(self._writes, writes):
            raise (writes.get(name) or self._writes[name]).refusal()

    def _check_writes(self, example: Stack) -> None:
        """A write that no data reaches, such as spectral norm's, is the same for a blank example."""
        runner = self._runner
        may_write = runner.watches_writes or any(map(own_buffers, runner.watched_modules().values()))
        stacks = [example] * (self._writes is None and may_write)
        while stacks or (self._peers.any(bool(self._writes)) and (stacks := [example.blank()])):
            stack, state = stacks.pop(), runner.python_state()
            try:
                done = runner.alone(
                    stack.alone(0, runner.strategy.device), runner.new_pass(), Tape(1, "auto")
                )
            except Exception as error:
                if not self._writes or checks.is_fatal(runner, error):
                    raise
                raise next(iter(self._writes.values())).refusal() from error
            finally:
                state.restore()
            done.tape.clear()
            self._note_writes(done.writes)
            if stack is not example:
                return


def _cause_of(error: BaseException | None) -> Cause | None:
    if error is None or isinstance(error, PeerError):
        return None
    what = next(iter(str(error).removeprefix("vmap: ").splitlines()), "").partition(". ")[0].rstrip(".")[:200]
    place = place_in(traceback.extract_tb(error.__traceback__))
    return Cause(f"they cannot run together{place} ({what or type(error).__name__})", Remedy.REWRITE)
