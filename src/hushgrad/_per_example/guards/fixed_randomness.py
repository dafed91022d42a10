"""The conditions under which two passes are compared: no randomness, no trace left behind, and a tolerance."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hushgrad._torch.precision import exact_fp32, tf32_banned
from hushgrad._torch.private import (
    TorchDispatchMode,
    is_in_backward,
    operator_arguments,
    operator_name,
    tree_map_only,
)
from hushgrad._torch.randomness import generator_rewinder, states_outside_torch
from hushgrad._torch.trees import tensors_in

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
# An operator with one of these in its name may round fp32 inputs, as cuDNN's convolutions do by default.
_PRODUCTS = ("mm", "mv", "conv", "rnn", "attention")
_CONVOLUTIONS = frozenset(getattr(torch, f"conv{kind}{n}d") for kind in ("", "_transpose") for n in (1, 2, 3))
_DROPOUT_RATES = ("dropout_p", "dropout")
_HELD = frozenset(
    {"rand", "uniform", "dropout", "bernoulli", "randn", "normal", "exponential", "randint", "randperm"}
)
# By the coarsest rounding in the pass: the relative tolerances for losses and for gradients. Gradients get
# more, since a batch and a single example round differently and may fall on either side of a ReLU's kink.
_TOLERANCES = ((1e-15, 1e-9, 1e-7), (1e-6, 2e-4, 5e-3), (1e-3, 1e-2, 5e-2), (1.0, 5e-2, 0.15))
# For gradients that were computed in a wider dtype, and rounded for each use of a parameter: by the bytes kept.
_ROUNDED_ONCE = {2: 0.1, 4: 5e-3}


class FixedRandomness(TorchDispatchMode):
    """Makes random draws constant, so that an example meets the same dropout in a batch and alone.

    It also turns TF32 off, and notes the coarsest dtype in use. With `wide`, torch's operators compute in that dtype
    where they would use a narrower one.
    """

    def __init__(self, wide: torch.dtype | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.rounding = torch.finfo(torch.float64).eps
        self._wide, self._narrow = (
            wide,
            [dtype for dtype in _FLOATS if wide and dtype.itemsize < wide.itemsize],
        )
        self.widened: set[torch.dtype] = set()
        self.drawn: set[str] = set()  # the kinds of draws that were made
        self._streams, self._has_used_streams = states_outside_torch(), False
        self._rewind = generator_rewinder(torch.device("cpu"))

    @property
    def left_to_chance(self) -> bool:
        """Whether there were draws that cannot be held constant."""
        return self._has_used_streams or self._streams != states_outside_torch() or not self.drawn <= _HELD

    def rewind(self) -> None:
        """Put the host's random streams back to where they were at the start."""
        self._has_used_streams |= self._streams != states_outside_torch()
        self._rewind()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, arguments, written, draws, multiplies = _facts(func)
        is_view = self._wide and func.is_view
        if self._wide and not is_view and func.namespace == "aten":
            args, kwargs = self._widened(name, args, kwargs or {}, bool(written))
        named = dict(zip(arguments, args, strict=False)) | (kwargs or {}) if draws else {}
        # Only the operator sees the changed flags: torch refuses to read its older ones while they disagree.
        with exact_fp32() if multiplies else nullcontext():
            if draws:
                kind = name.removesuffix("_like").removesuffix("_")
                self.drawn.add("dropout" if _is_dropout(name, named) else kind)
                return _without_chance(func, name, named)
            result = func(*args, **(kwargs or {}))
        is_rounded = isinstance(result, Tensor) and result.is_floating_point() and result.dim()
        if is_rounded and not is_view and not (self.widened and is_in_backward()):
            self.rounding = max(self.rounding, torch.finfo(result.dtype).eps)
        return result

    def _widened(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], writes: bool) -> Any:
        """Without gradients, an operator may serve autograd, a collective or a kernel, which need the dtype that they
        ask for. So there it is widened only if it has a wide operand already.
        """
        dtypes = {kwargs.get("dtype"), *(tensor.dtype for tensor in tensors_in(args))}
        narrow = dtypes.intersection(self._narrow)
        if not narrow or (writes and tensors_in([*args[:1], kwargs])[0].dtype in narrow):
            return args, kwargs
        if not torch.is_grad_enabled() and (name == "_to_copy" or self._wide not in dtypes):
            return args, kwargs
        self.widened.update(dtype for dtype in self._narrow if dtype in narrow)
        args, kwargs = tree_map_only(
            Tensor, lambda tensor: tensor.to(self._wide) if tensor.dtype in narrow else tensor, (args, kwargs)
        )
        return args, kwargs | ({"dtype": self._wide} if kwargs.get("dtype") in narrow else {})


class _WideConvolutions(TorchFunctionMode):
    """A convolution compares its bias's dtype with its input's before any dispatch mode sees it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _CONVOLUTIONS and len(args) > 2 and args[2] is not None:
            args = *args[:2], args[2].to(torch.promote_types(args[0].dtype, args[2].dtype)), *args[3:]
        return func(*args, **(kwargs or {}))


@functools.cache
def _facts(func: Any) -> tuple[str, list[str], list[str], bool, bool]:
    """An operator's name, its arguments, those that it writes to, whether it draws, and whether it multiplies."""
    name, schema = operator_name(func), operator_arguments(func)
    arguments, written = [name for name, _ in schema], [name for name, writes in schema if writes]
    # The backward operators of attention and RNNs draw their dropout again, and have no tag that says so.
    draws = torch.Tag.nondeterministic_seeded in func.tags or any(
        rate in arguments for rate in _DROPOUT_RATES
    )
    return name, arguments, written, draws, any(word in name for word in _PRODUCTS)


def _is_dropout(name: str, named: dict[str, Any]) -> bool:
    return "dropout" in name or "attention" in name or any(rate in named for rate in _DROPOUT_RATES)


def _without_chance(func: Any, name: str, named: dict[str, Any]) -> Any:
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
        "rand": 0.5,
        "uniform": (named.get("from", 0.0) + named.get("to", 1.0)) / 2,
        "randn": 1 / 3,
        "normal": 1 / 3,
        "exponential": 1.0,
        "randint": named.get("low", 0),
    }.get(kind)
    return result if constant is None else result.fill_(constant)


@contextmanager
def probing(model: nn.Module, wide: torch.dtype | None = None) -> Iterator[FixedRandomness]:
    """Enter `FixedRandomness`, and afterwards put back the random streams of torch, NumPy and Python."""
    devices = {parameter.device for parameter in model.parameters()} or {torch.device("cpu")}
    with ExitStack() as stack:
        for device in devices:
            stack.callback(generator_rewinder(device))
        with (
            tf32_banned(),
            FixedRandomness(wide) as randomness,
            _WideConvolutions() if wide else nullcontext(),
        ):
            yield randomness


def tolerances_at(rounding: float) -> tuple[float, float]:
    """For losses and for gradients, if `rounding` is that of the coarsest dtype in use."""
    return next((losses, gradients) for most, losses, gradients in _TOLERANCES if rounding <= most)


def tolerances(randomness: FixedRandomness) -> tuple[float, float]:
    losses, gradients = tolerances_at(randomness.rounding)
    return losses, max([gradients, *(_ROUNDED_ONCE[dtype.itemsize] for dtype in randomness.widened)])


def same_losses(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    return bool(((found.to(expected) - expected).abs() <= tolerance * (1 + expected.abs())).all())
