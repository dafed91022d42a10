"""What one forward and backward pass leaves behind, and the handle through which rules write to it."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from hushgrad._per_example.causes import DIFFERENTIATED, Cause, Remedy, Unsupported
from hushgrad._per_example.factors.combining import Form, sum_densely, wants_dense
from hushgrad._per_example.factors.grouped import Grouped
from hushgrad._per_example.factors.held import HeldSums
from hushgrad._per_example.factors.kinds import Dense, Factors, GhostFactors, Rows, copied
from hushgrad._torch.private import has_saved_tensor_hooks, is_tracing, version, viewed


class Site(NamedTuple):
    """A place where parameters meet other tensors."""

    operation: str
    parameters: tuple[str, ...]
    has_derived: bool  # whether an operand is computed from parameters


@dataclass(eq=False)
class Tape:
    """The terms of one pass over `batch` examples, by the name of their parameter."""

    batch: int
    form: Form
    narrow: bool = False  # whether dense terms of bf16 products stay in bf16
    tracked: dict[str, "TrackedParameter"] = field(default_factory=dict)
    parameters: Mapping[str, nn.Parameter] = field(default_factory=dict)  # the model's, frozen ones too
    derived: list[Callable[[], Tensor | None]] = field(default_factory=list)
    in_backward: bool = False
    failure: Cause | None = None  # why the terms must not be used
    # It hears of each term of a parameter, and may take it.
    sink: Callable[["TrackedParameter"], None] | None = None
    summed: HeldSums | None = None  # what a sink has made of them
    in_lockstep: Callable[..., Any] | None = None  # runs each operation on a tracked tensor

    def fail(self, parameters: Sequence[str], text: str, remedy: Remedy) -> None:
        if self.failure is None:
            self.failure = Cause(f"parameter {parameters[0]!r} {text}", remedy)

    def blank(self) -> "Tape":
        """Another with the same settings."""
        return Tape(self.batch, self.form, narrow=self.narrow)

    def clear(self) -> None:
        """Free the terms now. A tape and its parameters refer to each other, and would wait for the collector."""
        for tracked in self.tracked.values():
            tracked.take(checked=True)
        self.tracked, self.sink, self.summed, self.in_lockstep = {}, None, None, None


@dataclass(eq=False, slots=True)
class TrackedParameter:
    """A parameter, or a tensor computed from parameters alone, with the terms of its uses so far."""

    tape: Tape
    parameters: tuple[str, ...]
    is_derived: bool = False
    _kept: list[tuple[Factors, object]] = field(default_factory=list)  # each with its stamp

    def add(self, term: Factors) -> None:
        # Going dense at once frees the factors while the backward pass still runs.
        form = "ghost" if self.is_derived else self.tape.form
        if isinstance(term, GhostFactors) and wants_dense(term.tokens, *term.split, form):
            term = term.dense() if self._kept else term.multiplied_out(self.tape.narrow)
        elif isinstance(term, Grouped) and wants_dense(term.tokens, *term.shape[1:], form):
            term = term.dense()
        if isinstance(term, Dense) and self._kept:
            term = sum_densely([term, *self.take()])
        self._kept.append((term, _stamp(term)))
        if self.tape.sink and not self.is_derived:
            self.tape.sink(self)

    def copy_latest(self) -> None:
        """Put the latest term out of reach of the backward pass. A kernel's write does not change a stamp."""
        term = copied(self._kept.pop()[0])
        self._kept.append((term, _stamp(term)))

    def check(self) -> None:
        """Fail the tape if a term has changed. Autograd watches a saved tensor only until it is unpacked."""
        for term, stamp in self._kept:
            if _stamp(term) != stamp:
                text = "has an input or a gradient that the backward pass overwrites or frees"
                self.tape.fail(self.parameters, text, Remedy.NEW_TENSORS)
                self._kept = []

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for term, _ in self._kept for tensor in term.tensors]

    def take(self, *, checked: bool = False) -> list[Factors]:
        """Hand over the terms, so that each is freed as soon as it has been used."""
        if not checked:
            self.check()
        kept, self._kept = self._kept, []
        return [term for term, _ in kept]

    def add_gradient(self, gradient: Tensor) -> None:
        """Add what autograd gave for a batch of one."""
        gradient = gradient.data  # it is right as it stands, so `check` must not count writes to its base
        if gradient.is_sparse and gradient.sparse_dim() == 1 and gradient.dim() == 2:
            gradient = gradient.coalesce()
            self.add(Rows.of(gradient.indices(), gradient.values()[None], len(gradient)))
        else:
            self.add(Dense.of(gradient.to_dense()[None]))


def _stamp(term: Factors) -> object:
    """It changes when one of the term's tensors is written to, or its memory is freed, as FSDP2 does."""
    has_memory = not is_tracing()
    return [(version(tensor), has_memory and tensor.data_ptr()) for tensor in term.tensors]


TRACKED_AS = "_hushgrad_tracked"


def tracked_as(value: object) -> TrackedParameter | None:
    return getattr(value, TRACKED_AS, None)


def is_tracked(value: object) -> bool:
    return hasattr(value, TRACKED_AS)


def plain(value: Any) -> Any:
    """A tracked tensor's value, cut off from autograd; anything else as it is."""
    return value.detach() if hasattr(value, TRACKED_AS) else value


FactorsOf: TypeAlias = Callable[..., Iterable[Factors | None] | None]


class OperatorContext(NamedTuple):
    """One call of an operation, as its rule sees it. The examples come first in its output, each with all its rows."""

    tape: Tape
    site: Site

    @property
    def batch(self) -> int:
        return self.tape.batch

    def tokens(self, tensor: Tensor, features: int = 1) -> Tensor:
        """→ [batch, tokens, width], where the last `features` dimensions make up the width."""
        shape, batch = tensor.shape, self.tape.batch
        if (cut := len(shape) - features) < 1:
            raise Unsupported(f"is applied across the examples by {self.site.operation}")
        if shape[0] == batch and (cut, features) == (2, 1):
            return tensor
        return tensor.reshape(batch, math.prod(shape[:cut]) // batch, math.prod(shape[cut:]))

    def on_backward(
        self,
        output: Tensor,
        saved: Sequence[Tensor],
        tensors: Sequence[object],
        factors_of: FactorsOf,
        fresh: bool = False,
    ) -> Tensor:
        """Return `output`, set so that the backward pass calls `factors_of(gradient, *saved)`.

        That gives a term for each of `tensors`, or None for one that is not tracked. It takes activations from
        `saved`, never from its closure, or checkpointing cannot free them. `fresh` promises that `output` is new
        memory, or a reshaped view of it, which allows a cheaper hook.
        """
        hook = BackwardHook(self.tape, self.site, tensors, factors_of)
        # A derived tensor must wait for its terms, and checkpointing must be able to free `saved`. A hook
        # serves one backward pass only, and a sink may want more.
        needs_node = self.site.has_derived or self.tape.sink or has_saved_tensor_hooks()
        if fresh and output.requires_grad and not needs_node:
            return hook.by_hook(output, saved)
        return hook.by_node(output, saved, tensors)


class BackwardHook:
    """Takes an output's gradient in the backward pass, and hands the terms made from it to their parameters."""

    def __init__(self, tape: Tape, site: Site, tensors: Sequence[object], factors_of: FactorsOf) -> None:
        self._tape, self._site, self._factors_of = tape, site, factors_of
        self._tracked = [getattr(tensor, TRACKED_AS, None) for tensor in tensors]

    def by_node(self, output: Tensor, saved: Sequence[Tensor], tensors: Iterable[object]) -> Tensor:
        return _BackwardHookNode.apply(output, self, saved, *filter(is_tracked, tensors))  # type: ignore[no-untyped-call,no-any-return]

    def by_hook(self, output: Tensor, saved: Sequence[Tensor]) -> Tensor:
        """The hook is on the node that made `output`'s memory, which in-place changes leave in the graph."""
        self._saved: list[tuple[Tensor, int]] | None = [
            (tensor.detach(), version(tensor)) for tensor in saved
        ]
        self._shape = output.shape
        viewed(output).grad_fn.register_hook(self._hook)  # type: ignore[union-attr]
        return output

    def _hook(self, _: object, gradients: Sequence[Tensor | None]) -> None:
        gradient, saved, self._saved = gradients[0], self._saved, None
        if saved is None:  # a second backward pass through one node
            self._tape.fail(self._site.parameters, *DIFFERENTIATED)
        elif [tensor for tensor, before in saved if version(tensor) != before]:
            self._tape.fail(
                self._site.parameters, "has an input that is changed in place", Remedy.NEW_TENSORS
            )
        elif gradient is not None:
            gradient = gradient if gradient.shape == self._shape else gradient.reshape(self._shape)
            self.receive(gradient, [tensor for tensor, _ in saved])

    def receive(self, gradient: Tensor, saved: Sequence[Tensor]) -> None:
        try:
            if not self._tape.in_backward:
                raise Unsupported(*DIFFERENTIATED)
            for tracked, made in zip(self._tracked, self._factors_of(gradient, *saved) or (), strict=True):
                if tracked and made:
                    tracked.add(made)
        except Unsupported as cause:
            self._tape.fail(self._site.parameters, cause.text, cause.remedy)


class _BackwardHookNode(torch.autograd.Function):
    """The identity. The tracked tensors are inputs only so that autograd comes here before it goes to them."""

    @staticmethod
    def forward(
        ctx: Any, output: Tensor, on_backward: BackwardHook, saved: Sequence[Tensor], *tracked: Tensor
    ) -> Tensor:
        ctx.on_backward = on_backward
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*[tensor.detach() for tensor in saved])
        # Returned as it is, the output would count as a view, and in-place activations would be refused.
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is not None:
            ctx.on_backward.receive(gradient, ctx.saved_tensors)
        needed = ctx.needs_input_grad
        return gradient if needed[0] else None, *[None] * (len(needed) - 1)
