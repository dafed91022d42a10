"""Small passes on single examples, beside those that count. Only `StateCheck` is part of the privacy argument."""

import itertools
import pickle
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from hushgrad._core.errors import FallbackWarning, HushgradError, PeerError, PeerOutOfMemoryError
from hushgrad._per_example.guards.fixed_randomness import FixedRandomness, probing, same_losses, tolerances
from hushgrad._per_example.lockstep.level import Lockstep
from hushgrad._per_example.lockstep.passes import Runner
from hushgrad._per_example.lockstep.stack import Bucket, Stack, Values
from hushgrad._per_example.lockstep.state import KEEPS_STATE, Stale
from hushgrad._per_example.losses import one_loss_each
from hushgrad._per_example.tape import Tape, TrackedParameter
from hushgrad._torch.devices import is_out_of_memory
from hushgrad._torch.private import TorchDispatchMode, operator_name, without_dispatch_modes
from hushgrad._torch.randomness import seeded

NEEDS_COMPANY = (
    "The loss has a gradient for a batch, but none for an example alone, as a contrastive, ranking or Cox loss "
    "does, so training would spend ε on noise. Make the group the item: let each item of the dataset hold the rows "
    "that are compared, with each person's rows in one item only, and return one loss for each item."
)
DIFFERS = (
    "an example's loss alone differs from its loss in a batch: the model, the loss or collate_fn mixes examples, as "
    "with mixup, a mean over the batch, or padding without a mask"
)
_T = TypeVar("_T")
# Of one rung, at a time.
_MOST_SAMPLES = 3
_REPEATS = 30
_IN_ATTRIBUTE = (
    "The model's attribute {name!r} keeps private data without noise. It is not in state_dict(), and ε does not cover "
    "it: do not use it, and do not publish a pickle of the model."
)


class Survey(NamedTuple):
    """A few fixed items of the dataset, the same on every process."""

    alone: Sequence[Stack]  # each of one example
    together: Callable[[], Any] | None  # makes the batch that collate_fn gave for all of them
    repeats: bool  # whether collate_fn draws nothing that cannot be held constant


def is_fatal(runner: Runner, error: BaseException) -> bool:
    """Whether the step must end with `error`, and no other way of running the pass could do better."""
    if runner.strategy.peers.is_severed or is_out_of_memory(error) or isinstance(error, PeerOutOfMemoryError):
        return True
    return isinstance(error, HushgradError | Warning) and not isinstance(error, PeerError)


def trial(runner: Runner, example: Stack, backward: bool, lockstep: Lockstep | None = None) -> Tensor | None:
    """An example's loss and, with `backward`, its gradient's size; None if it raises. It leaves no trace in Python."""
    lockstep, squares, tape = lockstep or runner.new_pass(), list[Tensor](), Tape(1, "auto")

    def measure(tracked: TrackedParameter) -> None:
        with without_dispatch_modes():
            squares.extend(
                torch.linalg.vector_norm(term.tensors[0]).double().cpu() ** 2 for term in tracked.take()
            )

    def run() -> Tensor:
        batch, tape.sink = example.alone(0, runner.strategy.device), measure
        if not backward:
            return one_loss_each(runner.forward(batch, lockstep), 1).detach().double().cpu()
        loss = runner.alone(batch, lockstep, tape).losses.double().cpu()
        return torch.cat([loss, sum(squares, torch.zeros_like(loss)).sqrt()])

    return attempt(runner, run, lockstep)


def attempt(runner: Runner, run: Callable[[], _T], lockstep: Lockstep) -> _T | None:
    """None if it raises. It leaves no trace in Python."""
    state = runner.python_state()
    try:
        with runner.strategy.peers.together():
            return run()
    except Exception as error:
        if is_fatal(runner, error) and not lockstep.is_stale:
            raise
        return None
    finally:
        state.restore()


def compare_with_batch(runner: Runner, survey: Survey) -> bool | None:
    """Whether each example's loss alone is its loss as written, on a batch; None if that cannot be told.

    It refuses a loss that has no gradient for an example alone.
    """
    if (together := survey.together) is None:
        return True
    count, lockstep = len(survey.alone), runner.new_pass(keeps_batch_axis=False)
    with probing(runner.strategy.module) as randomness:
        written = attempt(
            runner, lambda: one_loss_each(runner.forward(together(), lockstep), count), lockstep
        )
        if written is None:
            return None
        written, losses_alone = written.detach().double().cpu(), []
        for example in survey.alone:
            randomness.rewind()
            if (loss := trial(runner, example, False)) is None:
                return None
            losses_alone.append(loss)
        tolerance = tolerances(randomness)[0]
        alone = torch.cat(losses_alone)
        if survey.repeats and not randomness.left_to_chance and alone.isfinite().all():
            is_same = same_losses(
                written.sort().values, alone.sort().values, tolerance
            )  # collate_fn may sort
        elif alone[0].isfinite():  # only the first example meets the same draws of NumPy's and Python's
            is_same = any(same_losses(found, alone[0], tolerance) for found in written)
        else:
            is_same = bool(alone.isfinite().any() or not written.isfinite().any())
        if not runner.strategy.peers.any(not is_same):
            return True
        randomness.rewind()
        sizes = [trial(runner, example, True) for example in survey.alone]
    if sizes[0] is not None and alone[0].isfinite() and not same_losses(sizes[0][0], alone[0], tolerance):
        return True  # it has a random generator that is out of reach
    if not any(size is None or (size.isfinite().all() and size[1] > 0) for size in sizes):
        raise HushgradError(NEEDS_COMPANY)
    return False


def warn_of_mixing() -> None:
    warnings.warn(
        f"Training uses each example's loss on a batch of one, and not the loss as written, because {DIFFERS}. "
        "The guarantee holds. To train on what you wrote, compute each loss from its example alone.",
        FallbackWarning,
        stacklevel=2,
    )


def needs_values(runner: Runner, example: Stack) -> bool:
    """Whether the loss tells a placeholder from the Python value for which it stands, as by `type(value)`."""
    if not any(isinstance(column, Values) for column in example.columns):
        return False
    with probing(runner.strategy.module) as randomness:
        expected, lockstep = trial(runner, example, False), runner.new_pass()
        randomness.rewind()
        batch = partial(example.alone, 0, runner.strategy.device, hides_values=True)
        found = attempt(
            runner, lambda: one_loss_each(runner.forward(batch(), lockstep), 1).double().cpu(), lockstep
        )
    return runner.strategy.peers.any(expected is not None and _differ([expected], [found]))


class PaddingCheck:
    """Examples are padded to a rung only once one of them has shown that the model takes it, to no effect.

    `measure` gives an example's results, with its gradient if asked; `agree` compares those without and with padding.
    """

    def __init__(
        self,
        runner: Runner,
        measure: Callable[[Stack, bool], Sequence[Tensor] | None] | None = None,
        agree: Callable[[Any, Any, FixedRandomness], bool] | None = None,
    ) -> None:
        self._runner, self._measure, self._agree = runner, measure or self._trial, agree or _same_trial
        self._fits: dict[Hashable, bool] = {}
        self._is_harmless, self._due = True, 0

    def renew(self) -> None:
        """Try two more examples, so that no single one decides. The first one's gradient is compared too."""
        self._due = 2

    def give_up(self) -> None:
        self._is_harmless = False

    def stacks(self, buckets: Sequence[Bucket]) -> list[Stack]:
        """All peers call it. They run the same example, so that an error in it stops all at one place."""
        peers, samples = self._runner.strategy.peers, self._samples(buckets)
        while self._is_harmless:
            sample = next(samples, None)
            if peers.size > 1 and (shared := peers.first(offered := sample and pickle.dumps(sample).hex())):
                if sample and shared != offered and sample[0] not in self._fits:  # it waits its turn
                    samples = itertools.chain([sample], samples)
                sample = pickle.loads(bytes.fromhex(shared))
            if sample is None:
                break
            self._try(*sample)
        pads = [b.rung is None or (self._is_harmless and self._fits.get(b.rung)) for b in buckets]
        return [
            stack
            for b, is_on in zip(buckets, pads, strict=True)
            for stack in ([b.padded] if is_on else b.unpadded())
        ]

    def _samples(self, buckets: Sequence[Bucket]) -> Iterator[tuple[Hashable, Stack, Stack]]:
        """Examples with and without their padding, for as long as their rung needs another."""
        for bucket in (bucket for bucket in buckets if bucket.rung is not None):
            for row in range(min(_MOST_SAMPLES, len(bucket.padded))):
                if bucket.rung in self._fits and not (self._due and self._fits[bucket.rung]):
                    break
                unpadded = next(s for s in bucket.unpadded() if bucket.padded.indices[row] in s.indices)
                place = unpadded.indices.tolist().index(bucket.padded.indices[row])
                yield bucket.rung, unpadded.select([place]), bucket.padded.select([row])

    def _try(self, rung: Hashable, unpadded: Stack, padded: Stack) -> None:
        """A loss may be blind to padding where its gradient is not, as with a head that starts at zero."""
        runner, peers, backward = self._runner, self._runner.strategy.peers, self._due == 2
        with probing(runner.strategy.module) as randomness, _InBounds():  # type: ignore[no-untyped-call]
            expected = self._measure(unpadded, backward)
            if expected is None or peers.any(any(bool(part.isnan().any()) for part in expected)):
                return
            randomness.rewind()
            try:
                found = self._measure(padded, backward)
            except HushgradError:  # as for a position that a table lacks
                found = None
                if peers.is_severed:
                    raise
        self._fits[rung] = found is not None
        if found is not None:
            self._due = max(0, self._due - 1)
            self._is_harmless = not peers.any(not self._agree(expected, found, randomness))

    def _trial(self, example: Stack, backward: bool) -> Sequence[Tensor] | None:
        result = trial(self._runner, example, backward)
        return None if result is None else result.where(result.isfinite(), torch.nan).tensor_split([1])


def _same_trial(expected: Sequence[Tensor], found: Sequence[Tensor], randomness: FixedRandomness) -> bool:
    of_loss, of_gradient = tolerances(randomness)
    return same_losses(found[0], expected[0], of_loss) and found[1].allclose(
        expected[1], of_gradient, of_loss
    )


class _InBounds(TorchDispatchMode):
    """A rung may exceed a model's positions. On a GPU the index would trip an assertion that ends the process."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, limits = func.namespace == "aten" and operator_name(func), []
        if name == "embedding":
            limits = [(args[1], args[0].shape[0])]
        elif name in ("index_select", "gather") and args[0].dim():
            limits = [(args[2], args[0].shape[args[1]])]
        elif name == "index" and all(index is None or index.dtype != torch.bool for index in args[1]):
            limits = [pair for pair in zip(args[1], args[0].shape, strict=False) if pair[0] is not None]
        if any(bool(((index >= size) | (index < -size)).any()) for index, size in limits):
            raise IndexError(f"An index of {name} is out of range.")
        return func(*args, **(kwargs or {}))


class StateCheck:
    """Refuses a step whose passes have changed what the loss gives for two fixed examples.

    State that can be reached from the model or the loss is put back to compare. Any other needs the examples' results
    from before the step, which are taken when they are `due`, and after a step in which Python saw the data.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.has_exposed = False  # whether Python has seen values of the data, in this step or else the last
        self._warned: set[str] = set()

    @contextmanager
    def watching(
        self, examples: Sequence[Stack], is_due: bool, on_stale: Callable[[], None]
    ) -> Iterator[None]:
        runner, peers = self._runner, self._runner.strategy.peers
        self.start, self._examples = runner.python_state(), examples[:2]
        backward = peers.any(self.has_exposed)
        before = self._results(1 + backward, backward) if is_due or backward else []
        self.has_exposed = False
        yield
        has_exposed = peers.any(self.has_exposed)
        has_changed = peers.any(self.start.has_changed() if before or has_exposed else self.start.may_count())
        if is_due:
            self._warn_of_attributes()
        if not (before or has_changed):
            return
        if has_changed:
            with self.start.rewound():
                before += self._results(2, backward, len(before))
        with self.start.rewound(only_generators=True):
            after = self._results(len(before), backward)
            if peers.any(self._is_stale):
                return on_stale()
            if not peers.any(_differ(before, after)):
                return
            # A loss that does not repeat itself may only have a random generator that is out of reach.
            again = (self._results(len(before), backward) for _ in range(0 if has_exposed else _REPEATS))
            if any(peers.any(_differ(after, results)) for results in again):
                return
        self.start.restore()
        raise HushgradError(KEEPS_STATE)

    def _results(self, count: int, backward: bool, first: int = 0) -> list[Tensor | None]:
        results, self._is_stale = [], False
        for example in self._examples[first:count]:
            with seeded(0, self._runner.strategy.device):
                results.append(trial(self._runner, example, backward, lockstep := self._runner.new_pass()))
            self._is_stale |= lockstep.is_stale
        return results

    def _warn_of_attributes(self) -> None:
        for path, module in self._runner.strategy.modules.items():
            for key, value in vars(module).items():
                if type(value) is Stale and (name := f"{path}.{key}".lstrip(".")) not in self._warned:
                    self._warned.add(name)
                    warnings.warn(_IN_ATTRIBUTE.format(name=name), stacklevel=1)


def _differ(before: Sequence[Tensor | None], after: Sequence[Tensor | None]) -> bool:
    """On a GPU, kernels with atomics do not repeat exactly, least of all in a backward pass."""
    for old, new in zip(before, after, strict=True):
        if old is not None and (
            new is None
            or not new[:1].allclose(old[:1], 1e-6, 0, equal_nan=True)
            or not new[1:].allclose(old[1:], 1e-3, 0, equal_nan=True)
        ):
            return True
    return False
