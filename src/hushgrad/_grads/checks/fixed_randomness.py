"""The conditions under which the probe runs: no randomness, and no trace left behind."""

import functools
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hushgrad._grads.checks.forward_guard import storage_of, storages_of
from hushgrad._grads.checks.writes import written_parameter
from hushgrad._grads.proof.operators import tensors_in
from hushgrad._precision import exact_fp32, tf32_banned
from hushgrad._torch_private import (
    TorchDispatchMode,
    is_in_backward,
    operator_arguments,
    operator_name,
    tree_leaves,
    tree_map_only,
)

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
# An operator with one of these in its name may round fp32 inputs, as cuDNN's convolutions do by default.
_PRODUCTS = ("mm", "mv", "conv", "rnn", "attention")
_PLUMBING = ("/torch/distributed/", "/hushgrad/_kernels/", "/triton/")
_CONVOLUTIONS = frozenset(getattr(torch, f"conv{kind}{n}d") for kind in ("", "_transpose") for n in (1, 2, 3))
_DROPOUT_RATES = ("dropout_p", "dropout")
LEVELLED = frozenset({"rand", "uniform"})
_HELD = LEVELLED | {"dropout", "bernoulli", "randn", "normal", "exponential", "randint", "randperm"}


class FixedRandomness(TorchDispatchMode):
    """Makes random draws constant, so that an example meets the same dropout in a batch and alone.

    It also turns TF32 off, notes the coarsest dtype in use, and refuses a write to a parameter that the forward pass's
    guard has not seen. With `wide`, torch's operators compute in that dtype where they would use a narrower one.
    """

    def __init__(self, model: nn.Module, wide: torch.dtype | None = None, guards: bool = True) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.rounding = torch.finfo(torch.float64).eps
        self._wide, self._narrow = wide, [own for own in _FLOATS if wide and own.itemsize < wide.itemsize]
        self.widened: set[torch.dtype] = set()
        self._parameters = storages_of(dict(model.named_parameters())) if guards else {}
        self.level = 0.5  # where in their range uniform draws fall
        self.drawn: set[str] = set()  # the kinds of draws that were made
        self._streams, self._has_used_streams = _other_streams(), False
        self._start = random.getstate(), np.random.get_state(), torch.get_rng_state()

    @property
    def left_to_chance(self) -> bool:
        """Whether there were draws that cannot be held constant."""
        return self._has_used_streams or self._streams != _other_streams() or not self.drawn <= _HELD

    def rewind(self) -> None:
        """Put the host's random streams back to where they were at the start."""
        self._has_used_streams |= self._streams != _other_streams()
        random.setstate(self._start[0])
        np.random.set_state(self._start[1])
        torch.set_rng_state(self._start[2])

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, arguments, written, draws, multiplies = _facts(func)
        is_view = self._wide and func.is_view
        if self._wide and not is_view and func.namespace == "aten":
            args, kwargs = self._widened(name, args, kwargs or {}, bool(written))
        named = dict(zip(arguments, args, strict=False)) | (kwargs or {}) if written or draws else {}
        for target in _flat([named.get(argument) for argument in written]):
            if owner := self._parameters.get(storage_of(target)):
                raise written_parameter(owner, "backward pass" if is_in_backward() else "pass")
        # Only the operator sees the changed flags: torch refuses to read its older ones while they disagree.
        with exact_fp32() if multiplies else nullcontext():
            if draws:
                kind = name.removesuffix("_like").removesuffix("_")
                self.drawn.add("dropout" if _is_dropout(name, named) else kind)
                return _without_chance(func, name, named, self.level)
            result = func(*args, **(kwargs or {}))
        is_rounded = isinstance(result, Tensor) and result.is_floating_point() and result.dim()
        if is_rounded and not is_view and not (self.widened and is_in_backward()):
            self.rounding = max(self.rounding, torch.finfo(result.dtype).eps)
        return result

    def _widened(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], writes: bool) -> Any:
        """Autograd must still get a gradient in its tensor's dtype."""
        narrow = {kwargs.get("dtype"), *(own.dtype for own in tensors_in(args))}.intersection(self._narrow)
        if not narrow or (writes and _flat([*args[:1], kwargs])[0].dtype in narrow) or _is_from_plumbing():
            return args, kwargs
        if name == "_to_copy" and is_in_backward() and not torch.is_grad_enabled():
            return args, kwargs
        self.widened.update(own for own in self._narrow if own in narrow)
        args, kwargs = tree_map_only(
            Tensor, lambda own: own.to(self._wide) if own.dtype in narrow else own, (args, kwargs)
        )
        return args, kwargs | ({"dtype": self._wide} if kwargs.get("dtype") in narrow else {})


class _WideConvolutions(TorchFunctionMode):
    """A convolution compares its bias's dtype with its input's before any dispatch mode sees it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _CONVOLUTIONS and len(args) > 2 and args[2] is not None:
            args = *args[:2], args[2].to(torch.promote_types(args[0].dtype, args[2].dtype)), *args[3:]
        return func(*args, **(kwargs or {}))


def _is_from_plumbing() -> bool:
    """Whether the operator serves collectives or kernels, which must get the dtype that they ask for."""
    frame: Any = sys._getframe(1)
    while frame and any(own in frame.f_code.co_filename for own in ("/hushgrad/_grads/", "/torch/_")):
        frame = frame.f_back
    return frame is not None and any(own in frame.f_code.co_filename for own in _PLUMBING)


@functools.cache
def _facts(func: Any) -> tuple[str, list[str], list[str], bool, bool]:
    """An operator's name, its arguments, those that it writes to, whether it draws, and whether it multiplies."""
    name, schema = operator_name(func), operator_arguments(func)
    arguments, written = [own for own, _ in schema], [own for own, writes in schema if writes]
    # The backward operators of attention and RNNs draw their dropout again, and have no tag that says so.
    draws = torch.Tag.nondeterministic_seeded in func.tags or any(
        rate in arguments for rate in _DROPOUT_RATES
    )
    return name, arguments, written, draws, any(word in name for word in _PRODUCTS)


def _flat(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _other_streams() -> tuple[object, ...]:
    return random.getstate(), *(np.asarray(part).tobytes() for part in np.random.get_state())


def _is_dropout(name: str, named: dict[str, Any]) -> bool:
    return "dropout" in name or "attention" in name or any(rate in named for rate in _DROPOUT_RATES)


def _without_chance(func: Any, name: str, named: dict[str, Any], level: float) -> Any:
    """Draws that are not listed stay random."""
    if name == "native_dropout":
        named["p"] = 0.0
    if name != "_cudnn_init_dropout_state":  # it only seeds cuDNN's generator, and insists on a rate above 0
        named |= {rate: 0.0 for rate in _DROPOUT_RATES if rate in named}
    first = [named.pop("self")] if "self" in named else []
    result = func(*first, **named)
    kind = name.removesuffix("_like").removesuffix("_")
    if kind == "bernoulli":
        chance = named.get("p", first[0] if name == kind else 0.5)
        return result.copy_(torch.as_tensor(chance) > 0)
    if kind == "multinomial":
        return result.copy_(first[0].argmax(-1, keepdim=True))
    if kind == "randperm":  # a rotation, so that no example is paired with itself
        return result.copy_(torch.arange(len(result)).roll(1))
    if kind == "normal" and not first:
        return result.copy_(torch.as_tensor(named.get("mean", 0.0) + named.get("std", 1.0) / 3))
    constant = {
        "rand": level,
        "uniform": named.get("from", 0.0) * (1 - level) + named.get("to", 1.0) * level,
        "randn": 1 / 3,
        "normal": 1 / 3,
        "exponential": 1.0,
        "randint": named.get("low", 0),
    }.get(kind)
    return result if constant is None else result.fill_(constant)


@contextmanager
def probing(
    model: nn.Module, wide: torch.dtype | None = None, guards: bool = True
) -> Iterator[FixedRandomness]:
    """Enter `FixedRandomness`, and afterwards put back the random streams of torch, NumPy and Python."""
    devices = {parameter.device for parameter in model.parameters() if not parameter.is_cpu}
    kind = next((device.type for device in devices), "cuda")
    python_state, numpy_state = random.getstate(), np.random.get_state()
    randomness = FixedRandomness(model, wide, guards)
    try:
        with (
            torch.random.fork_rng([device.index for device in devices], device_type=kind),
            tf32_banned(),
            randomness,
            _WideConvolutions() if wide else nullcontext(),
        ):
            yield randomness
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
