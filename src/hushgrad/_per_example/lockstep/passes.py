"""One forward and backward pass of the user's loss: for many examples in lockstep, or on plain tensors."""

import functools
import gc
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from hushgrad._core.errors import SettingError
from hushgrad._per_example.factors.gradients import ExampleGradients
from hushgrad._per_example.guards.buffers import restored_buffers
from hushgrad._per_example.guards.loss_modules import held_by, loss_modules
from hushgrad._per_example.guards.members import unchanged_members
from hushgrad._per_example.guards.python_state import PythonState
from hushgrad._per_example.guards.writes import Write
from hushgrad._per_example.lockstep import intercept, shims, tracking
from hushgrad._per_example.lockstep.level import Lockstep, running
from hushgrad._per_example.lockstep.stack import Stack
from hushgrad._per_example.lockstep.state import OutsideLeaves, Retired, restored_parameters, retiring_tensors
from hushgrad._per_example.losses import one_loss_each
from hushgrad._per_example.out_of_memory import advising_on_pass
from hushgrad._per_example.strategy import Strategy
from hushgrad._per_example.tape import Tape
from hushgrad._torch.private import backward_to, without_interception
from hushgrad._torch.vmap import nodes_made

# It takes the backward pass over. It gets the losses, and a function that runs one and can keep the graph.
Repeat = Callable[[Tensor, Callable[[bool], None]], None]


@dataclass(frozen=True)
class Pass:
    """A finished pass."""

    tape: Tape
    losses: Tensor  # [examples]
    writes: dict[str, Write]  # to the model, which have been undone
    compiled: ExampleGradients | None = None  # from a graph, which leaves the tape empty

    def gradients(self) -> ExampleGradients:
        """Hand over the tape's terms, which leaves it empty."""
        if self.compiled:
            return self.compiled
        terms = {name: tracked.take(checked=True) for name, tracked in self.tape.tracked.items()}
        gradients = ExampleGradients(self.losses, terms, self.tape.form)
        gradients.summed = self.tape.summed
        self.tape.clear()
        return gradients


@dataclass(eq=False)
class Runner:
    """Runs `losses_of`, which is the user's `loss_fn` on a batch. A pass leaves nothing in the model."""

    strategy: Strategy
    losses_of: Callable[[Any], object]
    loss_fn: object
    recompute: bool = False
    counts_terms: bool = False  # as in `Lockstep`
    keeps_batch_axis: bool = False  # as in `Lockstep`, once a bare `squeeze()` has turned out to need it
    watches_writes: bool = False  # in lockstep too, once a pass has written to a parameter
    _holders: list[object] = field(default_factory=list)
    _state: PythonState | None = None
    _outside: OutsideLeaves = field(default_factory=OutsideLeaves)

    def __post_init__(self) -> None:
        if not isinstance(self.recompute, bool):
            raise SettingError(f"recompute is {self.recompute!r}. Give True or False.")
        self.find_holders()

    def find_holders(self) -> None:
        """Look for what the loss refers to, outside the model."""
        self._loss_modules = loss_modules(self.loss_fn, self.strategy.module)
        self._holders, self._state = [*held_by(self.loss_fn), *self._loss_modules.values()], None

    def watched_modules(self) -> Mapping[str, nn.Module]:
        return {**self._loss_modules, **self.strategy.modules}

    def python_state(self) -> PythonState:
        if not (self._state and self._state.is_current):
            self._state = PythonState([*self._holders, *self.strategy.modules.values()])
        return self._state

    def new_pass(self, size: int = 1, **options: Any) -> Lockstep:
        options = {
            "keeps_batch_axis": self.keeps_batch_axis,
            "counts_terms": self.counts_terms,
            "must_finish": self.strategy.peers.size > 1,
        } | options
        return Lockstep(size, model=self.strategy.module, **options)

    def together(
        self,
        stack: Stack,
        lockstep: Lockstep,
        tape: Tape,
        later: ExitStack | None,
        repeat: Repeat | None = None,
    ) -> Pass:
        """With `later`, changed buffers are put back when that closes, so that the host need not wait before."""
        with self.recording(lockstep, tape, True, later) as (parameters, writes), running(lockstep, True):
            before = nodes_made()
            with lockstep.mode():
                losses = one_loss_each(self.losses_of(stack.together(lockstep, self.strategy.device)), 1)
            with lockstep:
                with without_interception():
                    losses = tracking.stacked(lockstep, losses)[:, 0]
                if lockstep.members is not None:
                    counts = torch.zeros(lockstep.size, dtype=torch.bool, device="cpu")
                    counts[list(lockstep.members)] = True
                    losses = losses.where(counts.to(losses.device), torch.nan)
                losses = self.backward(losses, tape, parameters, nodes_made() - before, repeat)
        return Pass(tape, losses, writes)

    def alone(self, batch: Any, lockstep: Lockstep, tape: Tape) -> Pass:
        """One example under plain autograd, whose gradient is its term."""
        with self.recording(lockstep, tape, False) as (parameters, writes), running(lockstep, False):
            before, losses = nodes_made(), one_loss_each(self.losses_of(batch), 1)
            losses = self.backward(losses, tape, parameters, nodes_made() - before, None)
        return Pass(tape, losses, writes)

    def forward(
        self,
        batch: Any,
        lockstep: Lockstep | None = None,
        function: Callable[[Any], object] | None = None,
        *,
        with_graph: bool = True,
    ) -> object:
        """What the loss, or another `function`, gives for a plain batch of any size. No gradient is taken."""
        lockstep = lockstep or self.new_pass()
        with (
            self.recording(lockstep, tape := Tape(1, "auto"), False) as (parameters, _),
            running(lockstep, False),
        ):
            with torch.set_grad_enabled(with_graph):
                before, result = nodes_made(), (function or self.losses_of)(batch)
            if isinstance(result, Tensor) and result.requires_grad:
                self._outside.below(result, parameters, tape.parameters, nodes_made() - before)
        return result

    def forward_aside(self, *arguments: Any, with_graph: bool = True) -> object:
        """As `forward`, and it leaves no trace in Python either."""
        state = self.python_state()
        try:
            result = self.forward(*arguments, with_graph=with_graph)
            return result.clone() if isinstance(result, Tensor) else result
        finally:
            state.restore()

    @contextmanager
    def recording(
        self,
        lockstep: Lockstep,
        tape: Tape,
        is_together: bool,
        later: ExitStack | None = None,
        gathered: dict[str, nn.Parameter] | None = None,
        retired: list[Retired] | None = None,
    ) -> Iterator[tuple[list[nn.Parameter], dict[str, Write]]]:
        """Put the parameters on `tape`, and guard the model. It yields those that train, and the pass's writes.

        For a pass in two halves, `gathered` carries the parameters that FSDP2 has gathered from one to the other.
        """
        lockstep.are_writes_watched = self.watches_writes or not is_together
        if is_together:
            tape.in_lockstep = functools.partial(tracking.run_tracked, lockstep)
            shims.operators.add_kernels(self.strategy.device.type)
        strategy, parameters, writes = self.strategy, list[nn.Parameter](), dict[str, Write]()
        tape.parameters = strategy.parameters(look_again=False)
        exposed = {name: p for name, p in tape.parameters.items() if name not in strategy.prefetched_tables}
        with ExitStack() as now, advising_on_pass(tape, self.recompute), shims.exclusive:
            # A pass makes thousands of small objects that die with it, for which the collector need not run.
            if gc.isenabled():
                (later or now).callback(gc.enable)
                gc.disable()
            compare_buffers = (later or now).enter_context(restored_buffers(self.watched_modules(), writes))
            now.callback(self._note_writes, lockstep)
            with (
                unchanged_members(strategy.modules),
                restored_parameters(lockstep, exposed, writes),
                retiring_tensors(lockstep, [] if retired is None else retired)
                if is_together
                else nullcontext(),
                intercept.tracking(tape, is_together) as track,
            ):

                def remember(name: str, parameter: nn.Parameter, is_gathered: bool) -> None:
                    parameters.append(parameter)
                    track(name, parameter, is_gathered)
                    if is_gathered and gathered is not None:
                        gathered[name] = parameter

                for name, parameter in dict(gathered or {}).items():
                    remember(name, parameter, True)
                with strategy.exposing(remember), strategy.unwrapped(), torch.enable_grad(), _uncompiled():
                    # An autocast block around the whole loop would otherwise keep casts of the old weights.
                    torch.clear_autocast_cache()
                    with shims.installed():
                        yield parameters, writes
            compare_buffers()
        for tracked in tape.tracked.values():
            tracked.check()

    def _note_writes(self, lockstep: Lockstep) -> None:
        self.watches_writes |= lockstep.has_written

    def backward(
        self, losses: Tensor, tape: Tape, parameters: list[nn.Parameter], nodes: int, repeat: Repeat | None
    ) -> Tensor:
        """Backpropagate the sum of the losses, on this thread, where the user's hooks find their pass."""
        tape.in_backward = True
        others = (
            self._outside.below(losses, parameters, tape.parameters, nodes) if losses.requires_grad else []
        )
        # The layout refuses a gradient for one of the model's own that the pass should not have reached.
        outside = [leaf for leaf in others if not any(leaf is known for known in tape.parameters.values())]
        earlier = [leaf.grad for leaf in outside]

        def backpropagate(keeps_graph: bool) -> None:
            if losses.requires_grad and (inputs := [*parameters, *others]):
                backward_to(inputs, losses, keeps_graph)

        try:
            for leaf in outside:
                leaf.grad = None
            with (
                torch.autocast(losses.device.type, enabled=False),
                torch.autograd.set_multithreading_enabled(False),
            ):
                repeat(losses, backpropagate) if repeat else backpropagate(False)
        finally:
            for leaf, gradient in zip(outside, earlier, strict=True):
                leaf.grad = gradient
        return losses.detach()


def _uncompiled() -> Any:
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
