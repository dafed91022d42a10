"""One forward and backward pass over a whole batch, onto a tape, for the Opacus front."""

import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from hushgrad._errors import HushgradError
from hushgrad._grads.causes import Cause, Remedy
from hushgrad._grads.checks.backward_guard import BackwardGuard
from hushgrad._grads.checks.buffers import restored_buffers
from hushgrad._grads.checks.forward_guard import ForwardGuard
from hushgrad._grads.checks.members import unchanged_members
from hushgrad._grads.checks.python_state import PythonState
from hushgrad._grads.checks.writes import Write
from hushgrad._grads.proof.conversions import Conversions
from hushgrad._grads.proof.flow import Flow
from hushgrad._grads.proof.memory import Memory
from hushgrad._grads.proof.owners import code, is_within
from hushgrad._grads.proof.sites import Sites, note_mixing
from hushgrad._grads.recording.intercept import Track, tracking
from hushgrad._grads.recording.out_of_memory import advising_on_pass
from hushgrad._grads.recording.tape import Tape
from hushgrad._grads.records.gradients import ExampleGradients
from hushgrad._grads.records.held import HeldSums


class Votes(Protocol):
    """How the processes keep to one path. Each call raises if another process has raised."""

    size: int

    @property
    def is_severed(self) -> bool: ...
    def together(self) -> AbstractContextManager[None]: ...
    def raise_if_peer_failed(self) -> None: ...
    def any(self, condition: bool) -> bool: ...
    def first(self, message: str | None) -> str | None: ...
    def first_cause(self, cause: Cause | None) -> Cause | None: ...


class Scatterer(Protocol):
    """Turns whole sums into shards during a backward pass. All processes call it at the same places."""

    def advance(self, sums: HeldSums) -> None: ...
    def finish(self, sums: HeldSums) -> None: ...


class ModelLayout(Protocol):
    """Where the model lives. Every process runs the same passes, in the same order."""

    module: nn.Module
    served_tables: set[str]

    @property
    def ranks(self) -> Votes: ...
    @property
    def peers(self) -> Votes: ...
    @property
    def is_sharded(self) -> bool: ...
    @property
    def device(self) -> torch.device: ...
    @property
    def modules(self) -> Mapping[str, nn.Module]: ...
    def parameters(self, *, look_again: bool = True) -> dict[str, nn.Parameter]: ...

    def is_under_fsdp(self, name: str, parameter: Tensor) -> bool: ...

    def scatterer(self) -> Scatterer | None: ...

    def between_blocks(self, call: Callable[[], None]) -> AbstractContextManager[None]:
        """For one pass, make `call` whenever the backward pass comes to a block that FSDP2 gathers."""

    def obstacle_to_compiling(self) -> str | None: ...

    def unwrapped(self) -> AbstractContextManager[None]:
        """For one pass, a wrapper around the model does nothing but call it."""

    def exposing(self, track: Track) -> AbstractContextManager[None]:
        """For the length of one pass, hand each parameter to `track` before the model uses it."""


@dataclass(frozen=True)
class Pass:
    """A finished pass."""

    tape: Tape
    losses: Tensor  # [batch]
    calls: set[Hashable]  # of torch, each with its place in the code
    answers: set[Hashable]  # at its branches
    writes: dict[str, Write]  # to the model, which have been undone
    flow: Flow | None

    @property
    def route(self) -> set[Hashable]:
        return self.calls | self.tape.sites

    def gradients(self) -> ExampleGradients:
        """Hand over the tape's records, which leaves it empty."""
        records = {name: source.take(checked=True) for name, source in self.tape.sources.items()}
        gradients = ExampleGradients(self.losses, records, self.tape.form)
        gradients.summed = self.tape.summed
        self.tape.clear()
        return gradients


@dataclass(frozen=True)
class PassRunner:
    """Runs the user's loss forward and backward."""

    layout: ModelLayout
    losses_of: Callable[[Any], object]
    collate: Callable[[Sequence[Any]], Any]
    mark: Callable[["PassRunner", Flow, Any, Callable[[], Sequence[Any]]], None]
    backward_guard: BackwardGuard = field(default_factory=BackwardGuard)

    def python_state(self) -> PythonState:
        return PythonState(self.layout.modules.values())

    def flow_over(
        self, batch: Any, size: int, items: Callable[[], Sequence[Any]], memory: Memory | None = None
    ) -> Flow:
        """A flow that knows whose each element of `batch` is. It was collated from `items`."""
        flow = Flow(size, memory)
        self.mark(self, flow, batch, items)
        return flow

    def run(
        self,
        batch: Any,
        tape: Tape,
        *,
        intercept: bool = True,
        flow: Flow | None = None,
        backward: bool = True,
    ) -> Pass:
        """Backpropagate the sum of the losses. With a `flow`, the tape fails unless the examples stay apart."""
        writes: dict[str, Write] = {}
        with (
            advising_on_pass(tape, False),
            restored_buffers(self.layout.modules, writes),
            recording(self.layout, tape, intercept, {}, writes, flow) as guard,
        ):
            with guard:
                result = self.losses_of(batch)
            losses = one_loss_each(result, tape.batch)
            tape.in_backward, seed = True, torch.ones_like(losses)
            if flow:
                flow.assign(seed, examples := code(range(tape.batch)))
                if intercept and not is_within(flow.owners(losses), examples):
                    note_mixing(tape, flow, losses)
            if backward and losses.requires_grad:
                self.backpropagate(tape, guard.route, [losses], [seed])
        for source in tape.sources.values():
            source.check()
        return Pass(tape, losses.detach(), guard.route, guard.answers, writes, flow)

    def backpropagate(
        self, tape: Tape, route: set[Hashable], outputs: Sequence[Tensor], gradients: Sequence[Tensor]
    ) -> None:
        with (
            torch.autocast(outputs[0].device.type, enabled=False),
            self.backward_guard.watching(route, outputs, tape.parameters, tape.tracked),
        ):
            torch.autograd.backward(outputs, gradients)


@contextmanager
def recording(
    layout: ModelLayout,
    tape: Tape,
    intercept: bool,
    gathered: dict[str, nn.Parameter],
    writes: dict[str, Write],
    flow: Flow | None = None,
) -> Iterator[ForwardGuard]:
    """Put the parameters on `tape`. `gathered` carries those that FSDP2 gathered over to a later block."""
    tape.parameters = layout.parameters(look_again=False)
    guard = ForwardGuard(layout.module, tape.parameters, flow)
    with unchanged_members(layout.modules), ExitStack() as stack:
        stack.callback(lambda: writes.update(guard.undo_writes()))
        if flow:
            tape.observer = tape.observer or (Sites(flow) if intercept else None)
            stack.enter_context(flow)
        track = stack.enter_context(tracking(tape, intercept))

        def remember(name: str, parameter: nn.Parameter, is_gathered: bool) -> None:
            tape.tracked.add(id(parameter))
            if is_gathered:
                gathered[name] = parameter
            track(name, parameter, is_gathered)

        for name, parameter in gathered.items():
            track(name, parameter, True)
        stack.enter_context(layout.exposing(remember))
        stack.enter_context(torch.enable_grad())
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if flow:
            stack.enter_context(Conversions(flow))
        # An autocast block around the whole loop would otherwise keep casts of the old weights.
        torch.clear_autocast_cache()
        yield guard
    if guard.caught and tape.batch > 1:
        text = (
            f"the model or the loss mixes examples: it catches an error of {guard.caught} for the whole batch"
        )
        tape.failure = Cause(text, Remedy.UNMIX)


def one_loss_each(result: object, batch: int) -> Tensor:
    if not isinstance(result, Tensor) or not result.is_floating_point():
        kind = f"a {result.dtype} tensor" if isinstance(result, Tensor) else f"a {type(result).__name__}"
        raise HushgradError(
            f"loss_fn returned {kind}. Return a floating-point tensor with one loss per example."
        )
    if result.numel() != batch or (batch > 1 and result.shape[0] != batch):
        remedy = (
            'Use reduction="none", and compute the loss from the logits instead of passing labels= to the model'
            if result.numel() == 1
            else "Reduce each example's own tokens or outputs to one number"
        )
        raise HushgradError(
            f"loss_fn returned shape {list(result.shape)} for a batch of {batch}, but clipping needs one loss "
            f"per example, shape [{batch}]. {remedy}; hushgrad.losses does so for token labels."
        )
    if batch > 1 and not result.requires_grad:
        raise HushgradError(
            "The loss does not depend on any trainable parameter. Compute it from the model's output, "
            "without detach() or torch.no_grad()."
        )
    return result.reshape(batch)
