"""The arguments of one call of the model, and where the examples lie in them."""

from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from hushgrad._errors import HushgradError
from hushgrad._grads.caller.padding import Lengths, cut_to
from hushgrad._grads.checks.probe import varied
from hushgrad._grads.recording.axis import BatchAxis
from hushgrad._torch_private import version
from hushgrad._trees import Path, is_column, leaves, replaced, spelled

_SETTINGS = (type(None), bool, int, float, str, torch.dtype, torch.device)


class IndivisibleError(HushgradError):
    """The model cannot run on a part of its batch."""


@dataclass(frozen=True)
class Inputs:
    """The arguments of a call on `size` examples. Calls with one `signature` have outputs of one form."""

    tree: tuple[tuple[Any, ...], dict[str, Any]]  # the positional arguments and the keywords
    dims: Mapping[Path, int]  # for each argument that holds the examples, where
    size: int
    signature: Hashable
    origin: "Inputs | None" = None  # the program's call, if this is a part of it
    # For each argument that is known to hold the batch: by padded dimension, which of the `groups` of lengths it has.
    padded: Mapping[Path, Mapping[int, int]] = field(default_factory=dict)
    groups: tuple[Lengths, ...] = ()
    order: tuple[int, ...] | None = None  # the example in each row, if the program has reordered them
    sizes: Container[Path] = ()  # the whole numbers that the program has read from a tensor's shape
    # The arguments with several rows for each example, such as views that are stacked, and how those lie.
    folds: Mapping[Path, BatchAxis] = field(default_factory=dict)
    mismatch: str | None = None  # why the shapes are not the batch's, unless they turn out to be such folds

    @cached_property
    def leaves(self) -> dict[Path, Any]:
        return leaves(self.tree)

    def _factors(self, path: Path) -> tuple[int, int, int]:
        """Of the dimension that holds the examples: (outer, batch, inner)."""
        if (axis := self.folds.get(path)) is None:
            return 1, self.size, 1
        return axis.factors(self.leaves[path].shape[axis.dim], self.size)

    def examples_of(self, path: Path) -> list[int]:
        """For each row of an argument, the example's place in the call."""
        outer, size, inner = self._factors(path)
        return [row // inner % size for row in range(outer * size * inner)]

    def _rows_of(self, path: Path, indices: Sequence[int]) -> list[int]:
        factors = self._factors(path)
        return list(np.arange(np.prod(factors)).reshape(factors)[:, indices].flatten().tolist())

    @property
    def outer_sizes(self) -> list[int]:
        return [self._factors(path)[0] for path in self.folds]

    @property
    def folding(self) -> Hashable:
        """How each example's rows lie, whatever the batch's size."""
        return frozenset((path, axis.dim, self._factors(path)[::2]) for path, axis in self.folds.items())

    def rows(self, indices: Sequence[int], trimmed: Container[int] | None = None) -> "Inputs":
        """The same call on some of its examples, padded to the longest of those: in the `trimmed` groups, or all."""
        groups = [own.among(indices, trimmed is None or n in trimmed) for n, own in enumerate(self.groups)]
        shorter = [before.padded - after.padded for before, after in zip(self.groups, groups, strict=True)]

        def pick(path: Path, value: Any) -> Any:
            if path in self.sizes and value in self._padded_lengths:
                return value - shorter[self._padded_lengths[value]]
            for dim, group in self._padded_dims(path, value).items():
                value = cut_to(value, dim, value.shape[dim] - shorter[group], groups[group].left)
            if path not in self.dims:
                return value
            if isinstance(value, Tensor):
                rows = torch.tensor(self._rows_of(path, indices), device=value.device)
                return value.index_select(self.dims[path], rows)
            if isinstance(value, np.ndarray):
                return value.take(indices, self.dims[path])
            return type(value)(value[index] for index in indices)

        return replace(
            self, tree=replaced(self.tree, pick), size=len(indices), origin=self, groups=tuple(groups)
        )

    def _padded_dims(self, path: Path, value: Any) -> Mapping[int, int]:
        """A tensor that the program has made from the padded length alone, such as a causal mask, has that length."""
        if path in self.padded or not isinstance(value, Tensor):
            return self.padded.get(path, {})
        lengths = self._padded_lengths
        return {d: lengths[n] for d, n in enumerate(value.shape) if n in lengths and d != self.dims.get(path)}

    @cached_property
    def _padded_lengths(self) -> dict[int, int]:
        """The group of each."""
        found = self.leaves
        return {found[path].shape[dim]: n for path, dims in self.padded.items() for dim, n in dims.items()}

    def copy(self) -> "Inputs":
        """For a model that writes to its arguments."""
        divided = self._divided()
        return replace(
            self, tree=replaced(self.tree, lambda path, own: own.clone() if path in divided else own)
        )

    def restore(self, copy: "Inputs") -> None:
        for own, before in zip(self._divided().values(), copy._divided().values(), strict=True):
            own.copy_(before)

    def versions(self) -> list[int]:
        return list(map(version, self._divided().values()))

    def _divided(self) -> dict[Path, Tensor]:
        found = self.leaves
        tensors = {path: found[path] for path in self.dims if isinstance(found[path], Tensor)}
        return {path: own for path, own in tensors.items() if own.is_sparse or 0 not in own.stride()}

    def other_readings(self) -> list["Inputs"]:
        """A mask of [tokens, tokens] passes for the examples while there are as many of those as tokens."""
        squares = [path for path, v in self.leaves.items() if _shape(v) == (self.size, self.size)]
        squares = [path for path in squares if path not in self.padded]
        readings = [{path: dim for path, dim in self.dims.items() if path != square} for square in squares]
        return [replace(self, dims=dims) for dims in readings if dims]

    def undivided(self) -> list[str]:
        """The arguments that could hold data, and that `rows` hands on whole."""
        return [
            named(path)
            for path, value in self.leaves.items()
            if path not in self.dims
            and not isinstance(value, _SETTINGS)
            and not (isinstance(value, Tensor) and value.dim() == 0)
        ]

    def indivisible(self, cause: str) -> IndivisibleError:
        divided, undivided = ", ".join(map(named, self.dims)), ", ".join(self.undivided()) or "none"
        return IndivisibleError(
            f"{cause}. Its arguments may not divide among the examples (divided: {divided}; handed on whole: "
            f"{undivided}). Give each a dimension of the batch's size, make it inside the model, or use "
            f"PrivateTrainer, which also runs graphs and flat ids with offsets."
            f"{' If it needs the padding, give every item one fixed length.' * bool(self.groups)}"
        )

    @cached_property
    def lengths(self) -> list[int]:
        """Each example's own length, or else a count that masking lowers: its whole numbers that are not zero."""
        if self.groups:
            return [sum(own) for own in zip(*(group.own for group in self.groups), strict=True)]
        total = torch.zeros(self.size, dtype=torch.long, device="cpu")
        for path, value in self.leaves.items():
            if path in self.dims and isinstance(value, Tensor) and not value.is_floating_point():
                rows = self.folds.get(path, BatchAxis(self.dims[path])).split(value, self.size)
                total += rows.reshape(self.size, -1).count_nonzero(1).cpu()
        return list(total.tolist())

    @property
    def padded_to(self) -> int:
        return sum(group.padded for group in self.groups)

    def all_items(self) -> Sequence[tuple["Inputs", int]]:
        return [(self, index) for index in range(self.size)]

    def varied_items(self, count: int) -> Sequence[tuple["Inputs", int]]:
        return [(self, index) for index in self.varied(count)]

    def varied(self, count: int) -> list[int]:
        return varied(range(self.size), count, self.lengths.__getitem__)


def named(path: Path) -> str:
    return f"argument {path[1]!r}{spelled(path[2:])}"


class InputReader:
    """A dimension holds the examples if it has had the batch's size at every call so far.

    Poisson batches vary in size, so a coincidence with another dimension does not last.
    """

    def __init__(self, batch_first: bool) -> None:
        self._usual = 0 if batch_first else 1
        self._candidates: dict[Hashable, dict[Path, set[int]]] = {}
        self._folds: dict[tuple[Hashable, Path], BatchAxis] = {}  # the latest of each argument
        self._unfolded: set[tuple[Hashable, Path]] = set()

    @property
    def may_meet_folds(self) -> bool:
        return bool(self._folds) or not self._candidates

    def settled(self, inputs: Inputs) -> Inputs:
        """The call with all its folds. An argument that holds no data has that of one with as many rows."""
        if not inputs.folds:
            if inputs.mismatch:
                raise HushgradError(f"The model {inputs.mismatch}.")
            return inputs
        found, folds = inputs.leaves, dict(inputs.folds)
        for path, axis in inputs.folds.items():
            key = inputs.signature, path
            # One example does not show the order of its rows.
            folds[path] = self._folds[key] = self._folds.get(key, axis) if inputs.size == 1 else axis
        by_rows = {(axis.dim, found[path].shape[axis.dim]): axis for path, axis in folds.items()}
        for path, value in found.items():
            if (shape := _shape(value)) and path not in inputs.padded and path not in folds:
                key = inputs.signature, path
                fitting = [by_rows[own] for own in enumerate(shape[:2]) if own in by_rows]
                # A mask of [tokens, tokens] has as many rows now and then.
                is_square = len(shape) == 2 and shape[0] == shape[1]
                if not fitting:
                    self._unfolded.add(key)
                elif key not in self._unfolded and (key in self._folds or not is_square):
                    if not isinstance(value, Tensor):
                        raise HushgradError(
                            f"The model was given {named(path)}, which has several rows for each example and is no "
                            "tensor, so nothing shows whose they are. Give a tensor, or call the model once for each "
                            "view. If it holds no data, make it inside the model."
                        )
                    folds[path] = self._folds[key] = fitting[0]
        dims = {**inputs.dims, **{path: axis.dim for path, axis in folds.items()}}
        return replace(inputs, dims=dims, folds=folds, signature=(inputs.signature, *folds.items()))

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any], size: int) -> Inputs | str:
        """The call as one on `size` examples, or why it is not."""
        found = leaves((args, kwargs))
        if any(isinstance(value, PackedSequence) for value in (*args, *kwargs.values())):
            return "was given a PackedSequence, whose rows are not examples. Pack inside the model"
        for path, value in found.items():
            if isinstance(value, Tensor) and value.requires_grad:
                return (
                    f"was given {named(path)} with requires_grad set, so an unclipped gradient would leave the "
                    "model. Detach it, or make the module that computes it a part of the model. For a pass that "
                    "reads no private data, call disable_hooks() first"
                )
        shapes = {path: shape for path, value in found.items() if (shape := _shape(value))}
        flags = {(path, value) for path, value in found.items() if isinstance(value, bool | None)}
        signature = frozenset({(path, len(shape), None) for path, shape in shapes.items()} | flags)
        earlier = self._candidates.get(signature)
        candidates = {
            path: {d for d in (earlier[path] if earlier else range(len(shape))) if shape[d] == size}
            for path, shape in shapes.items()
        }
        if not any(min(self._usual, len(shapes[path]) - 1) in dims for path, dims in candidates.items()):
            given = ", ".join(str(list(shape)) for shape in shapes.values())
            mismatch = (
                f"was given shapes ({given}), but the loader's batch has {size} examples, expected along "
                f"dimension {self._usual}. Pass the whole batch from the loader that make_private returned, set "
                "batch_first to match, and use BatchMemoryManager to split batches. Where examples differ in their "
                "number of rows, as graphs and flat ids with offsets do, use PrivateTrainer"
            )
            if not any(shape[min(self._usual, len(shape) - 1)] % size == 0 for shape in shapes.values()):
                return mismatch
            return Inputs((args, kwargs), {}, size, signature, mismatch=mismatch)
        self._candidates[signature] = candidates
        dims = {
            path: self._usual if self._usual in own else min(own) for path, own in candidates.items() if own
        }
        return Inputs((args, kwargs), dims, size, signature)


def _shape(value: Any) -> tuple[int, ...]:
    if isinstance(value, Tensor | np.ndarray):
        return tuple(value.shape)
    return (len(value),) if is_column(value) else ()
