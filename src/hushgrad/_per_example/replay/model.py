"""The private model, as the engine runs it on each example's own arguments."""

import math
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hushgrad._core.errors import FallbackWarning
from hushgrad._per_example.engine import Engine, Finished
from hushgrad._per_example.guards.buffers import restored_buffers
from hushgrad._per_example.guards.fixed_randomness import FixedRandomness, tolerances
from hushgrad._per_example.guards.writes import Write, first_difference
from hushgrad._per_example.lockstep import checks
from hushgrad._per_example.lockstep.halves import Halves
from hushgrad._per_example.lockstep.level import Lockstep
from hushgrad._per_example.lockstep.passes import Runner
from hushgrad._per_example.lockstep.stack import Bucket, Stack
from hushgrad._per_example.lockstep.state import restored_parameters
from hushgrad._per_example.replay.modules import outermost
from hushgrad._per_example.replay.outputs import Output
from hushgrad._per_example.replay.public import PublicValues
from hushgrad._per_example.replay.recording import holds_data, plain
from hushgrad._per_example.replay.rows import Placement, are_close
from hushgrad._per_example.strategy import Strategy
from hushgrad._torch.randomness import seeded
from hushgrad._torch.shards import local
from hushgrad._torch.trees import put_together, taken_apart

_MIXES = (
    "Training uses the model's result for each example alone, and not the one for the batch, because they differ: "
    "the model mixes examples, or reads the padding. The guarantee holds. To train on what you wrote, compute each "
    "row from its example alone, and mask the padding."
)
_NEXT_PROBE = 16


class _Examples(NamedTuple):
    """As the engine takes them."""

    buckets: Sequence[Bucket]
    seeds: tuple[bytes, bytes]
    limit: int | None = None
    last: bool = True


class Model:
    """What lasts from one batch to the next. `reduction` is how the loop's loss joins the examples: "mean" or "sum"."""

    def __init__(
        self, strategy: Strategy, call: Callable[..., Any], batch_first: bool, reduction: str
    ) -> None:
        self.strategy, self._call, self.reduction, self.dim = strategy, call, reduction, int(not batch_first)
        self.runner = Runner(strategy, self._stand_in_loss, None, counts_terms=True)
        self.engine, self._without_gradients = (
            Engine(self.runner, "auto", Halves(self.runner, outputs_of))
            for outputs_of in (self._outputs, torch.no_grad()(self._outputs))
        )
        self.padding = checks.PaddingCheck(self.runner, self._leaves_alone, self._ignores_padding)
        self.sides: Sequence[bool] = ()  # on which the present batch is padded
        # By the form of a call: the leaves of its result, and whether they were an ordinary call's.
        self.outputs: dict[Hashable, tuple[list[Output], bool]] = {}
        # The loss's factors as they were first seen, with the batch's size; None once one has not followed that.
        self._factors: dict[Hashable, tuple[float, int] | None] = {}
        self.grows_with_padding = (
            True  # whether an example's result was longer with it, when that was last tried
        )
        self._calls, self._has_warned = 0, False

    @cached_property
    def public(self) -> PublicValues:
        return PublicValues()

    @cached_property
    def other_modules(self) -> "weakref.WeakSet[nn.Module]":
        return weakref.WeakSet(outermost(self.public.modules, self.strategy.module))

    @property
    def modes(self) -> tuple[bool, ...]:
        return tuple([module.training for module in self.strategy.modules.values()])

    @property
    def independence(self) -> str:
        return self.engine.independence

    @property
    def fallback_reason(self) -> str | None:
        return self.engine.fallback_reason

    def reset(self) -> None:
        self.engine.reset()
        self.outputs.clear()

    def begin_step(self) -> None:
        """The engine's has begun before, with the first call on the logical batch."""

    def apply_writes(self) -> None:
        self.engine.apply_writes()

    def begin_call(self, sides: Sequence[bool]) -> None:
        """What has been learnt is looked at again after 16, 32, 64… calls."""
        self.sides, self._calls = sides, self._calls + 1
        if self._calls & (self._calls - 1) == 0:
            self.padding.renew()
            if self._calls >= _NEXT_PROBE:
                self.outputs.clear()

    def follows_batch_size(self, factors: Mapping[Hashable, float], size: int) -> bool:
        """Whether one of a loss's `factors` has changed in proportion to the batch's size, or inversely."""
        for operand, number in factors.items():
            if (first := self._factors.setdefault(operand, (number, size))) and first != (number, size):
                if any(
                    math.isclose(number / first[0], ratio) for ratio in (size / first[1], first[1] / size)
                ):
                    return True
                self._factors[operand] = None
        return False

    def warn_of_mixing(self) -> None:
        if not self._has_warned:
            warnings.warn(_MIXES, FallbackWarning, stacklevel=2)
            self._has_warned = True

    def norms_of_weights(self) -> Tensor:
        weights = self.strategy.parameters(look_again=False).values()
        return torch.stack([local(weight.detach()).norm().double().cpu() for weight in weights])

    def forward_halves(
        self, stacks: Sequence[Stack], has_grad: bool, seeds: tuple[bytes, bytes]
    ) -> list[Finished]:
        """The passes over these arguments. All peers run as many."""
        engine = self.engine if has_grad else self._without_gradients
        survey = checks.Survey([stacks[0].select([0]), stacks[-1].select([len(stacks[-1]) - 1])], None, True)
        if not has_grad:
            engine.begin_step()
        with seeded(seeds[0], self.strategy.device):
            passes = list(engine.passes([_Examples([Bucket(stack) for stack in stacks], seeds)], survey))
        if not has_grad:
            engine.apply_writes()
        return passes

    def on_batch(self, arguments: Any) -> list[Any]:
        """The leaves of an ordinary call's result. It leaves no trace in the model."""
        copies = _with_tensors(arguments, lambda tensor: tensor.detach().clone())
        lockstep = self.runner.new_pass(counts_terms=False)
        result = self.runner.forward_aside(
            copies, lockstep, self._outputs, with_graph=torch.is_grad_enabled()
        )
        return [leaf.detach() if isinstance(leaf, Tensor) else leaf for leaf in taken_apart(result)[1]]

    def ordinary(self, forward: Callable[..., Any], arguments: tuple[Any, Any]) -> Any:
        """A call on a batch's tensors that is not private. It must not write them into the model either."""
        args, kwargs = _with_tensors(arguments, plain)
        with self._undoing_writes() as writes:
            result = forward(*args, **kwargs)
        if writes:
            args, kwargs = _with_tensors(arguments, lambda tensor: torch.zeros_like(plain(tensor)))
            with self._undoing_writes() as blank_writes, torch.no_grad():
                forward(*args, **kwargs)
            if name := first_difference(writes, blank_writes):
                raise (writes.get(name) or blank_writes[name]).refusal()
            for write in writes.values():
                write.apply()
        return result

    @contextmanager
    def _undoing_writes(self) -> Iterator[dict[str, Write]]:
        """If there are any, the model's Python state is put back too."""
        writes, strategy, state = dict[str, Write](), self.strategy, self.runner.python_state()
        parameters = strategy.parameters(look_again=False)
        with (
            restored_buffers(strategy.modules, writes),
            restored_parameters(Lockstep(are_writes_watched=True), parameters, writes),
        ):
            yield writes
        if writes:
            state.restore()

    def _outputs(self, arguments: Any) -> Any:
        return self._call(*arguments[0], **arguments[1])

    def _stand_in_loss(self, arguments: Any) -> Tensor:
        """For the engine's checks. It changes with any of the outputs."""
        tensors = [leaf for leaf in taken_apart(self._outputs(arguments))[1] if isinstance(leaf, Tensor)]
        terms = (
            tensor.float().nan_to_num(0, 0, 0).atan().sum().to(self.strategy.device) for tensor in tensors
        )
        return sum(terms, torch.zeros(1, device=self.strategy.device))

    def _leaves_alone(self, example: Stack, backward: bool) -> list[Tensor] | None:
        lockstep, arguments = self.runner.new_pass(), example.alone(0, self.strategy.device)
        run = partial(self.runner.forward, arguments, lockstep, self._outputs, with_graph=False)
        result = checks.attempt(self.runner, lambda: taken_apart(run())[1], lockstep)
        return result and [
            leaf[None] for leaf in result if isinstance(leaf, Tensor) and leaf.is_floating_point()
        ]

    def _ignores_padding(
        self, unpadded: list[Tensor], padded: list[Tensor], randomness: FixedRandomness
    ) -> bool:
        def agree(short: Tensor, longer: Tensor) -> bool:
            placements = [Placement(0, left=left) for left in self.sides]
            return short.dim() == longer.dim() and any(
                are_close(
                    placement.overlap(longer, short),
                    placement.overlap(short, longer),
                    tolerances(randomness)[0],
                )
                for placement in placements
            )

        self.grows_with_padding = [short.shape for short in unpadded] != [longer.shape for longer in padded]
        return len(unpadded) == len(padded) and all(map(agree, unpadded, padded))


def _with_tensors(arguments: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """`arguments` with the tensors that stem from a batch changed."""
    structure, leaves = taken_apart(arguments)
    return put_together(structure, [change(plain(leaf)) if holds_data(leaf) else leaf for leaf in leaves])
