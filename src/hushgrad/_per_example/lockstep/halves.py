"""A pass in two halves, for a loop that computes its loss between them."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hushgrad._per_example.guards.writes import redone
from hushgrad._per_example.lockstep import tracking
from hushgrad._per_example.lockstep.intercept import mark
from hushgrad._per_example.lockstep.level import Lockstep, running
from hushgrad._per_example.lockstep.passes import Pass, Repeat, Runner
from hushgrad._per_example.lockstep.stack import Stack
from hushgrad._per_example.lockstep.state import Retired, revived
from hushgrad._per_example.tape import Tape, tracked_as
from hushgrad._torch.private import without_interception
from hushgrad._torch.trees import taken_apart
from hushgrad._torch.vmap import nodes_made


@dataclass(frozen=True, kw_only=True)
class ForwardHalf(Pass):
    """The model's result, as `taken_apart` gives it, with each tensor stacked. Its tape is still empty."""

    lockstep: Lockstep
    structure: bytes
    leaves: list[Any]
    retired: list[Retired]
    backward: Callable[[Mapping[int, Tensor]], None]  # takes some leaves' gradients, by their places

    def free(self) -> None:
        """Let go of its graph and its terms."""
        self.leaves.clear()
        self.retired.clear()
        self.tape.clear()


@dataclass(frozen=True)
class Halves:
    """In place of a `Runner`'s own passes, it runs `outputs_of` and stops. The model is then an ordinary one."""

    runner: Runner
    outputs_of: Callable[[Any], Any]

    def together(
        self,
        stack: Stack,
        lockstep: Lockstep,
        tape: Tape,
        later: ExitStack | None,
        repeat: Repeat | None = None,
    ) -> Pass:
        return self._forward(
            partial(stack.together, lockstep, self.runner.strategy.device), lockstep, tape, True
        )

    def alone(self, batch: Any, lockstep: Lockstep, tape: Tape) -> Pass:
        return self._forward(lambda: batch, lockstep, tape, False)

    def _forward(self, batch: Callable[[], Any], lockstep: Lockstep, tape: Tape, is_together: bool) -> Pass:
        runner, gathered, retired = self.runner, dict[str, nn.Parameter](), list[Retired]()
        with (
            runner.recording(lockstep, tape, is_together, None, gathered, retired) as (_, writes),
            running(lockstep, is_together),
        ):
            before = nodes_made()
            with lockstep.mode():
                structure, leaves = taken_apart(self.outputs_of(batch()))
            with lockstep if is_together else nullcontext(), without_interception():
                stacked = {
                    id(leaf): tracking.stacked(lockstep, leaf) for leaf in leaves if isinstance(leaf, Tensor)
                }
            leaves = [stacked.get(id(leaf), leaf) for leaf in leaves]
            nodes, derived = (
                nodes_made() - before,
                [(tensor, tracked_as(tensor())) for tensor in tape.derived],
            )

        def backward(gradients: Mapping[int, Tensor]) -> None:
            with (
                redone(writes),
                revived(retired),
                runner.recording(lockstep, tape, is_together, None, gathered) as (parameters, later_writes),
                running(lockstep, is_together),
                lockstep if is_together else nullcontext(),
            ):
                for reference, tracked in derived:  # a checkpointed block may be computed from them again
                    if tracked and (tensor := reference()) is not None:
                        mark(tensor, tracked)
                seed = _Seed.apply([*gradients.values()], *(leaves[place] for place in gradients))  # type: ignore[no-untyped-call]
                runner.backward(seed, tape, parameters, nodes, None)
            for name in later_writes.keys() - writes.keys():
                raise later_writes[name].refusal()

        losses = torch.zeros(lockstep.size, device=runner.strategy.device)
        return ForwardHalf(
            tape,
            losses,
            writes,
            lockstep=lockstep,
            structure=structure,
            leaves=leaves,
            retired=retired,
            backward=backward,
        )


class _Seed(torch.autograd.Function):
    """A scalar whose backward pass gives the outputs these gradients."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *outputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return torch.zeros((), device=outputs[0].device if outputs else "cpu")

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *vars(ctx).pop("gradients")
