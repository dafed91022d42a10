"""Per-example gradients for any model: the fast path where the examples are proved apart, else one at a time."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias, get_args

import torch

from hushgrad._errors import FallbackWarning, SettingError
from hushgrad._grads.causes import Cause, Remedy
from hushgrad._grads.checks.padding import Paddings
from hushgrad._grads.checks.probe import EXAMPLES, require_meaning_alone
from hushgrad._grads.checks.roads import Roads
from hushgrad._grads.fast_path import AnyPass, Examples, FastPath, Miss, Probed
from hushgrad._grads.recompute import recomputed
from hushgrad._grads.recording.passes import Pass, PassRunner
from hushgrad._grads.recording.tape import Tape
from hushgrad._grads.records.combining import Form
from hushgrad._grads.records.gradients import ExampleGradients, Weighing

if TYPE_CHECKING:
    from hushgrad._grads.compiled.capture import CompiledPath

Method: TypeAlias = Literal["auto", "ghost", "fast", "loop"]
Independence: TypeAlias = Literal["proved", "tested", "one at a time"]

# Batches in a row that the probe cannot vouch for before the user is told.
_PATIENCE = 3


class Part(NamedTuple):
    """The gradients of some examples. Every process yields as many parts."""

    gradients: ExampleGradients
    real: bool  # false for a filler, which only keeps this process's collectives in step
    last: bool  # of the logical batch


class Engine:
    """Chooses the path for each micro-batch, and tells the user when examples run one at a time.

    Where lengths vary, one long example can turn a layer's ghost into a dense record. Rounding that to bf16 would
    then move all the others' gradients, so it is done only with `fixed_shapes`, or where records are always dense.
    """

    def __init__(self, runner: PassRunner, method: Method, fixed_shapes: bool = False) -> None:
        if method not in get_args(Method):
            raise SettingError(f"method is {method!r}. Give one of {', '.join(map(repr, get_args(Method)))}.")
        self._runner, self._method, self._narrow = runner, method, fixed_shapes or method == "fast"
        self._form: Form = "auto" if method == "loop" else method
        self.roads = Roads(runner, method != "loop")
        self._warned: set[Cause] = set()
        self._paddings = None if fixed_shapes else Paddings(runner)
        self._uses: dict[str, int] = {}  # for `Recomputation`
        self.looped = 0  # micro-batches that ran one example at a time
        self.compiled: CompiledPath | None = None
        self.reset()

    def reset(self) -> None:
        """Forget what the probe found. Freezing or unfreezing a parameter may change its verdict."""
        self.given_up = self._method == "loop"
        # The user is told of `latest_cause` only once it has lasted, and it is then the `fallback_reason`.
        self.latest_cause = (
            Cause('method="loop" was asked for', Remedy.AUTO_METHOD) if self.given_up else None
        )
        self.fallback_reason = self.latest_cause.text if self.latest_cause else None
        self.fast_path, self._misses = FastPath(self._runner, self._form, self._narrow), 0
        if self.compiled:
            self.compiled.reset()
        self.tested: dict[
            str, None
        ] = {}  # what the proof had to test in place of following it, on any process

    @property
    def independence(self) -> Independence:
        """How it is known that the examples do not act on each other."""
        return "one at a time" if self.fallback_reason else "tested" if self.tested else "proved"

    def compile(self, sizes_vary: bool, is_seeded: bool, cuda_graphs: bool) -> None:
        """From now on, run the fast path as a compiled graph where that can be done."""
        from hushgrad._grads.compiled.capture import CompiledPath

        self.compiled = CompiledPath(self._runner, sizes_vary, is_seeded, cuda_graphs)

    def gradients(self, examples: Examples, last: bool, weighing: Weighing | None = None) -> Iterator[Part]:
        """Yield the gradients together, or one at a time. `last` is whether these examples end a logical batch.

        With the step's `weighing`, a `Recomputation` may go on to the sums.
        """
        runner = self._runner
        self.count_batch()
        if not self.roads.is_checked:
            self.check_roads(examples)
        with self._together(examples, weighing) as gradients:
            if (
                gradients
                and self._paddings
                and (
                    fault := self._paddings.fault(
                        examples.batch, examples.padded_to > 0, examples.size, examples.all_items
                    )
                )
            ):
                gradients = None
                self._miss(examples, Miss(fault, True))
            if gradients:
                yield Part(gradients, examples.size > 0, last)
        if not gradients:
            runner.layout.ranks.raise_if_peer_failed()  # another process may have failed its checks
        for index in range(0 if gradients else examples.largest_size):
            item = examples.item(index)
            one = runner.run(runner.collate([item]), Tape(1, self._form, {}), intercept=False)
            self.roads.note(one.calls, one.writes, [item])
            yield Part(one.gradients(), index < examples.size, last and index == examples.largest_size - 1)
        self.check_roads(examples)

    @contextmanager
    def _together(self, examples: Examples, weighing: Weighing | None) -> Iterator[ExampleGradients | None]:
        if (compiled := self.compiled) and not self.given_up and compiled.takes(examples):
            if (gradients := compiled.run(examples, self.fast_path)) is None:
                if self._runner.layout.ranks.any(compiled.has_missed):
                    self._forget_proofs()
                with self._eager_pass(examples, []) as checked:
                    if checked:
                        checked.tape.clear()
                gradients = compiled.run(examples, self.fast_path, checked) if checked else None
            if gradients or not checked:
                yield gradients
                return
        with self._eager_pass(examples, [examples], weighing) as whole:
            yield whole.gradients() if whole else None

    @contextmanager
    def _eager_pass(
        self, examples: Examples, unused: list[Examples], weighing: Weighing | None = None
    ) -> Iterator[Pass | None]:
        """Its buffers are compared when the block ends. A batch that is not `unused` may have been changed in place."""
        runner = self._runner

        def start(tape: Tape, follows: bool) -> Callable[..., Pass]:
            own = unused.pop() if unused else examples.again()
            batch, tape.failure = own.batch, own.fault
            flow = runner.flow_over(batch, tape.batch, examples.all_items) if follows else None
            # A pass makes thousands of small objects that die with it. Counting them, Python's cycle collector
            # would keep walking the whole heap.
            if gc.isenabled():
                checks.callback(gc.enable)
                gc.disable()
            return partial(runner.run, batch, tape, flow=flow)

        def run(tape: Tape, follows: bool) -> Pass:
            if not (runner.recompute and weighing):
                return start(tape, follows)(later=None if follows else checks)
            counted = weighing if examples.size else weighing._replace(weigh=torch.zeros_like)
            return recomputed(runner, tape, counted, self._uses, partial(start, follows=follows))

        with ExitStack() as checks:
            yield (whole := self.on_fast_path(examples, examples.largest_size, run))
        if whole:
            self.roads.note(whole.calls, whole.writes)

    def count_batch(self) -> None:
        if self.fast_path.count_batch():
            self._forget_proofs()

    def _forget_proofs(self) -> None:
        self.fast_path.forget_proofs()
        self.roads.forget_routes()

    def check_roads(self, examples: Probed) -> None:
        """All processes call it, before the first pass and after those of each micro-batch."""
        ranks, doubts = self._runner.layout.ranks, self.fast_path.doubts
        if ranks.any(self.roads.has_news or not doubts.keys() <= self.tested.keys()):
            if ranks.any(self.roads.has_news):
                self.roads.check(examples.varied_items(EXAMPLES), doubts)
            while doubt := ranks.first(next((own for own in doubts if own not in self.tested), None)):
                self.tested[doubt] = None

    def on_fast_path(
        self, examples: Probed, largest_size: int, run: Callable[[Tape, bool], AnyPass]
    ) -> AnyPass | None:
        """The pass that `run` makes over all the examples, or None if the caller must take them one at a time.

        `run` is told whether to follow the data. No process has more than `largest_size` examples.
        """
        result = None if self.given_up else self.fast_path.verified_pass(examples, largest_size, run)
        if result is None or isinstance(result, Miss):
            self._miss(examples, result)
            return None
        self._misses, self.fallback_reason, self.latest_cause = 0, None, None
        return result

    def _miss(self, examples: Probed, miss: Miss | None) -> None:
        """Prepare for these examples to run one at a time."""
        if not self.looped and not self.fast_path.probes:
            require_meaning_alone(self._runner, examples.varied_items(EXAMPLES))
        if miss:
            self._misses, (self.latest_cause, self.given_up) = self._misses + 1, miss
            if self.given_up or self._misses >= _PATIENCE:
                self._warn(miss.cause)
        self.looped += 1
        examples.rewind()

    def _warn(self, cause: Cause) -> None:
        self.fallback_reason = cause.text
        if cause not in self._warned:
            self._warned.add(cause)
            cost = "slower, and trains on the loss of a batch of one instead of the loss as written"
            cost = cost if cause.is_mixing else "exact but slower"
            warnings.warn(
                f"Examples run one at a time, which is {cost}, because {cause.text}. "
                "hushgrad.verify gives the remedy.",
                FallbackWarning,
                stacklevel=2,
            )
