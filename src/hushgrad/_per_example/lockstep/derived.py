"""Tensors computed from parameters alone: `1 + weight`, a class token, a position bias, a cast.

Such a tensor is recorded like a parameter where it meets the batch. In the backward pass its
terms are pulled back, one operation at a time, to the parameters that it came from.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hushgrad._per_example.factors.combining import sum_densely
from hushgrad._per_example.factors.grouped import Grouped
from hushgrad._per_example.factors.kinds import Dense, Factors, GhostFactors, Patches, Rows
from hushgrad._per_example.lookups import rows_of
from hushgrad._per_example.rules.embedding import looked_up_rows
from hushgrad._per_example.tape import TrackedParameter, tracked_as
from hushgrad._torch.private import is_tracing, tree_flatten, tree_unflatten

# From a term of an operation's output to one for each of its tracked arguments, or None for any that it cannot give.
Shortcut = Callable[[Factors], Sequence[Factors | None]]

_CASTS = frozenset({"to", "type", "type_as", "float", "double", "half", "bfloat16", "contiguous", "clone"})


def derive(
    func: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    mark: Callable[[Tensor, TrackedParameter], None],
    call: Callable[..., Any] | None = None,
) -> Any:
    """Run `func`, through `call` if given, and `mark` each result that depends on a tracked argument."""
    values, structure = tree_flatten((args, kwargs))
    inputs, parents, leaves = [], [], []
    for position, value in enumerate(values):
        if isinstance(value, Tensor):
            values[position] = value.detach()
            if tracked := tracked_as(value):
                inputs.append(value)
                parents.append(tracked)
                leaves.append(values[position].requires_grad_())
    args, kwargs = tree_unflatten(values, structure)
    # This small graph is differentiated on its own, so activation checkpointing must not take it over.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        result = (call or func)(*args, **kwargs)

    names = tuple(sorted({name for parent in parents for name in parent.parameters}))
    outputs, structure = tree_flatten(result)
    if not any(isinstance(output, Tensor) and output.requires_grad for output in outputs):
        return result
    for position, output in enumerate(outputs):
        if isinstance(output, Tensor) and output.requires_grad:
            shortcut = _shortcut(func, args, kwargs, leaves, output)
            tracked = TrackedParameter(parents[0].tape, names, is_derived=True)
            link = _Link(tracked, output, leaves, parents, shortcut)
            outputs[position] = _Derive.apply(link, *inputs)  # type: ignore[no-untyped-call]
            mark(outputs[position], tracked)
    return tree_unflatten(outputs, structure)


@dataclass(frozen=True)
class _Link:
    """One operation of the small graph: `output` was computed from `leaves`, the values of `parents`."""

    tracked: TrackedParameter
    output: Tensor
    leaves: list[Tensor]
    parents: list[TrackedParameter]
    shortcut: Shortcut | None

    def pull_back(self) -> None:
        rest = []
        for term in self.tracked.take():
            moved = [part for part in self.shortcut(term) if part] if self.shortcut else []
            if len(moved) == len(self.parents):
                for parent, part in zip(self.parents, moved, strict=True):
                    parent.add(part)
            else:
                rest.append(term)
        if rest:
            values = sum_densely(rest).values
            gradients = values.to(self.output.dtype).reshape(values.shape[0], *self.output.shape)
            for parent, pulled in zip(self.parents, self.differentiate(gradients, True), strict=True):
                if pulled is not None:
                    parent.add(Dense.of(pulled))

    def differentiate(self, gradient: Tensor, batched: bool) -> Sequence[Tensor | None]:
        pull = partial(torch.autograd.grad, self.output, self.leaves, retain_graph=True)
        if batched and is_tracing():  # autograd's own batching takes no size that is a symbol
            return torch.vmap(partial(pull, materialize_grads=True))(gradient)
        return pull(gradient, allow_unused=True, is_grads_batched=batched)


class _Derive(torch.autograd.Function):
    """Gives a link its place in the backward pass: after all its uses, while FSDP2 holds its weights."""

    @staticmethod
    def forward(ctx: Any, link: _Link, *inputs: Tensor) -> Tensor:
        ctx.link = link
        ctx.set_materialize_grads(False)
        return link.output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        link: _Link = ctx.link
        link.pull_back()
        if gradient is None:
            return (None,) * (1 + len(link.leaves))
        # A use went unrecorded. Its gradient goes on to the parameters, where the escape check sees it.
        return None, *link.differentiate(gradient, False)


def _shortcut(
    func: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    leaves: list[Tensor],
    output: Tensor,
) -> Shortcut | None:
    """A way to pull terms back that keeps their ghost form, where the operation has one."""
    if func.__name__ == "baddbmm" and [*map(id, leaves)] == [*map(id, args[1:])] and len(args) == 3:
        return partial(_through_product, args[1], args[2], kwargs.get("alpha", 1))
    if len(leaves) > 1:
        return None
    [leaf] = leaves
    if func is F.embedding and not kwargs.get("scale_grad_by_freq"):
        return lambda term: [_through_lookup(term, args[0], leaf, kwargs.get("padding_idx"))]
    if func is rows_of:
        return lambda term: [_through_fetch(term, args[1].ids, len(leaf))]
    if func.__name__ in _CASTS and output.device == leaf.device:
        return lambda term: [term]
    if output.untyped_storage() is not leaf.untyped_storage() or output.dtype != leaf.dtype:
        return None
    start = int(output.storage_offset() - leaf.storage_offset())
    if output.is_contiguous() and leaf.is_contiguous():
        return lambda term: [_through_window(term, start, leaf.numel() - start - output.numel())]
    if leaf.dim() > 1 and (start, output.shape, output.stride()) == (0, leaf.mT.shape, leaf.mT.stride()):
        return lambda term: [_through_transpose(term, output.shape)]
    return None


def _through_product(first: Tensor, second: Tensor, scale: float, term: Factors) -> Sequence[Factors]:
    """The output is frozen experts plus `scale * first @ second`, which is how PEFT gives them LoRA."""
    if not (isinstance(term, Grouped) and term.shape == (*first.shape[:2], second.shape[2])):
        return ()
    first, second = first.detach() * scale, second.detach() * scale
    return term.times(second.mT), term.transposed().times(first).transposed()


def _through_lookup(term: Factors, ids: Tensor, table: Tensor, padding_idx: int | None) -> Factors:
    values = term.dense().values
    vectors = values.reshape(values.shape[0], ids.numel(), table.shape[1])
    return looked_up_rows(ids.reshape(1, -1).expand(values.shape[0], -1), vectors, len(table), padding_idx)


def _through_fetch(term: Factors, ids: Tensor, height: int) -> Factors:
    if not isinstance(term, Rows):
        values = term.dense().values
        return Rows.of(ids.expand(len(values), -1), values.unflatten(1, (len(ids), -1)), height)
    return replace(term, ids=ids[term.ids], height=height)


def _through_window(term: Factors, before: int, after: int) -> Factors | None:
    """The output is its parent without the first `before` and the last `after` elements."""
    if before == after == 0:
        return term
    if not isinstance(term, GhostFactors | Patches | Rows):
        return Dense(F.pad(term.dense().values, (before, after)))
    if isinstance(term, Patches):
        term = term.outer()
    width = term.split[1]
    if before % width or after % width:
        return None
    if isinstance(term, Rows):
        return replace(term, ids=term.ids + before // width, height=term.height + (before + after) // width)
    return GhostFactors(F.pad(term.left, (before // width, after // width)), term.right)


def _through_transpose(term: Factors, shape: torch.Size) -> Factors | None:
    if isinstance(term, GhostFactors) and term.split == shape:
        return GhostFactors(term.right, term.left)
    return term.transposed() if isinstance(term, Grouped) and term.shape == shape else None
