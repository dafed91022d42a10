"""The user's code that runs in the backward pass: an `autograd.Function`, and a checkpointed block."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from hushgrad._per_example.guards.writes import same_values
from hushgrad._per_example.lockstep.level import Lockstep, in_level, in_user_code
from hushgrad._per_example.lockstep.shims.patches import patch, replace
from hushgrad._per_example.lockstep.tracking import stacked
from hushgrad._per_example.tape import is_tracked
from hushgrad._torch.private import is_tracing, without_interception
from hushgrad._torch.vmap import (
    FUNCTION_APPLY,
    TRANSFORMS_ACTIVE,
    apply_function,
    is_batched,
    is_checkpoint_hook,
    saves_checkpoint_inputs,
)


@patch(*TRANSFORMS_ACTIVE, in_level)
def _transforms_active(*_: object) -> bool:
    """So `Function.apply` goes on to `_apply`, also where it was bound to a name before the pass."""
    return False


def _apply(function: Any, *args: Any, **kwargs: Any) -> Any:
    if (
        function is CheckpointFunction and in_user_code()
    ):  # whose own backward pass would be hidden from this one
        block, keeps_draws, *inputs = args
        return checkpoint(block, *inputs, use_reentrant=False, preserve_rng_state=keeps_draws)
    if (lockstep := in_level()) is None:
        return apply_function(function, *args, **kwargs)
    if saves_checkpoint_inputs(function):
        with without_interception(), lockstep:
            return apply_function(function, *args)
    with without_interception(), lockstep:
        are_apart = [isinstance(arg, Tensor) and (is_batched(arg) or arg.requires_grad) for arg in args]
        # It gets copies of parameters, since a fused optimizer, say, would write the examples' data into them.
        copies = {id(arg): (arg.detach(), arg.detach().clone()) for arg in args if is_tracked(arg)}
        plain = [
            stacked(lockstep, arg, copies.get(id(arg), (None, None))[1]) if apart else arg
            for arg, apart in zip(args, are_apart, strict=True)
        ]
    with lockstep:
        inner = _Context(lockstep, function, are_apart, kwargs, [*copies.values()])
        outputs = apply_function(_InLockstep, inner, *plain)
    return _each(lockstep.apart, outputs)


replace(*FUNCTION_APPLY, lambda _: classmethod(_apply))


def _each(change: Any, values: Any) -> Any:
    if isinstance(values, tuple):
        return tuple(change(value) if isinstance(value, Tensor) else value for value in values)
    return change(values) if isinstance(values, Tensor) else values


class _Context:
    """The `ctx` that the user's function gets. Tensors are saved by the real one, so that checkpointing frees them."""

    def __init__(
        self,
        lockstep: Lockstep,
        function: Any,
        are_apart: Sequence[bool],
        kwargs: dict[str, Any],
        copies: Sequence[tuple[Tensor, Tensor]],
    ) -> None:
        self._call, self._copies = (lockstep, function, are_apart, kwargs), copies
        self._to_save: tuple[Any, ...] = ()
        self._constants: tuple[Tensor, ...] = ()
        self._materializes = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self._to_save = tensors

    def save_for_forward(self, *tensors: Tensor | None) -> None:
        pass

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self._constants = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self._materializes = value

    def mark_dirty(self, *tensors: Tensor) -> None:
        self._call[0].refuse("an autograd.Function changes its input in place")


class _InLockstep(Function):
    """Runs both halves of the user's function within the level, between plain tensors."""

    @staticmethod
    def forward(ctx: Any, inner: Any, *plain: Any) -> Any:
        lockstep, function, are_apart, kwargs = inner._call
        args = [lockstep.apart(arg) if apart else arg for arg, apart in zip(plain, are_apart, strict=True)]
        ctx.shapes = [arg.shape if apart else None for arg, apart in zip(args, are_apart, strict=True)]
        ctx.inner, inner.needs_input_grad = inner, ctx.needs_input_grad[1:]
        with lockstep.inside():
            if function.setup_context is Function.setup_context:
                outputs = function.forward(inner, *args, **kwargs)
            else:
                function.setup_context(inner, tuple(args), outputs := function.forward(*args, **kwargs))
        made: dict[int, Tensor] = {}  # one plain tensor for each, as autograd knows an output by its identity

        def plain_of(tensor: Tensor) -> Tensor:
            return made.setdefault(id(tensor), lockstep.stacked(tensor))

        ctx.were_batched = [tensor is not None and is_batched(tensor) for tensor in inner._to_save]
        ctx.save_for_backward(*_each(lambda x: plain_of(x) if is_batched(x) else x, inner._to_save))
        ctx.mark_non_differentiable(*map(plain_of, inner._constants))
        ctx.set_materialize_grads(inner._materializes)
        inner._to_save = inner._constants = ()
        return _each(plain_of, outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Any, ...]:
        inner, (lockstep, function, _, _) = ctx.inner, ctx.inner._call
        saved = zip(ctx.saved_tensors, ctx.were_batched, strict=True)
        inner.saved_tensors = tuple(lockstep.apart(x) if was_batched else x for x, was_batched in saved)
        with lockstep.inside():
            given = function.backward(inner, *_each(lockstep.apart, gradients))
            # Autograd would sum a gradient that was broadcast, and might take the examples' axis for one to sum over.
            results = tuple(
                None if result is None or shape is None else result.sum_to_size(shape)
                for result, shape in zip(
                    given if isinstance(given, tuple) else (given,), ctx.shapes, strict=False
                )
            )
        del inner.saved_tensors
        if not (is_tracing() or all(same_values(*pair) for pair in inner._copies)):
            lockstep.refuse("an autograd.Function writes to a parameter")
        return None, *_each(lockstep.stacked, results)


@patch(saved_tensors_hooks, "__enter__", in_level)
def _enter_hooks(lockstep: Lockstep, original: Any, hooks: Any) -> None:
    """Such hooks see what autograd saves, which holds all examples. Checkpointing only drops it, and runs it again."""
    if is_checkpoint_hook(hooks):
        unpack = hooks.unpack_hook

        def unpack_inside(packed: object) -> Any:
            with lockstep.inside(), torch.autograd.set_multithreading_enabled(False):
                return unpack(packed)

        hooks.unpack_hook = unpack_inside
    elif type(hooks) is not save_on_cpu:
        lockstep.refuse("the model has hooks of its own on the tensors that autograd saves")
    original(hooks)
