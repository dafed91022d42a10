"""A tensor that takes a table's place for one pass, and answers lookups from fetched rows."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from hushgrad._core.errors import HushgradError
from hushgrad._per_example.lookups import Fetched, fault_in_bags, fault_in_ids, rows_of
from hushgrad._torch.private import tree_leaves, without_dispatch_modes, without_interception

# From the ids that a lookup names, or from a fault in them, to rows that should hold them.
Supply: TypeAlias = Callable[[Tensor, str | None], Fetched]

_ABOUT = frozenset({"size", "dim", "numel", "is_floating_point", "__len__", "__hash__"})
_ATTRIBUTES = frozenset({"shape", "dtype", "device", "ndim", "requires_grad", "is_cuda", "is_cpu", "layout"})


def stand_in(name: str, proxy: Tensor, supply: Supply) -> Tensor:
    """Make a table's stand-in, which holds no values. Gradients go to `proxy`, of the table's shape and as empty."""
    made = proxy.detach().as_subclass(_StandIn)
    made.table = name, proxy, supply
    return made


def with_padding(ids: Tensor, padding_idx: int | None, height: int) -> Tensor:
    """The distinct rows that a lookup of `ids` needs, ascending."""
    flat = ids.flatten().long()
    return torch.unique(flat if padding_idx is None else F.pad(flat, (0, 1), value=padding_idx % height))  # type: ignore[no-any-return]


class _StandIn(Tensor):
    """Answers lookups and questions about its shape, and refuses every other use."""

    table: tuple[str, Tensor, Supply]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.embedding, F.embedding_bag) and isinstance(args[1], _StandIn):
            return _look_up(func, args[0], *args[1].table, **(kwargs or {}))
        if func.__name__ in _ABOUT or (func.__name__ == "__get__" and func.__self__.__name__ in _ATTRIBUTES):
            with without_interception():
                return func(*args, **(kwargs or {}))
        name = next(value for value in tree_leaves((args, kwargs)) if isinstance(value, _StandIn)).table[0]
        raise read_directly(name, func.__name__)


def read_directly(name: str, how: str) -> HushgradError:
    return HushgradError(
        f"The model reads table {name!r} through {how}, but a table that is sharded, in a pipeline or lazily "
        "noised can only be looked up. Call its module, and do not tie it to a layer or use it in a penalty."
    )


def _look_up(
    func: Callable[..., Tensor], ids: Tensor, name: str, proxy: Tensor, supply: Supply, **options: Any
) -> Tensor:
    with without_interception(), without_dispatch_modes():
        height, padding_idx = len(proxy), options["padding_idx"]
        fault = fault_in_ids(ids, height)
        if func is F.embedding_bag:
            fault = fault or fault_in_bags(ids, options["offsets"], options["include_last_offset"])
        if options["max_norm"] is not None or options["scale_grad_by_freq"]:
            fault = "has max_norm or scale_grad_by_freq set, which need the whole table. Leave them out."
        fetched = supply(ids, fault and f"The table {name!r} {fault}")
    slots = fetched.slots(ids)
    with without_dispatch_modes():
        if not fetched.holds(ids, slots):
            raise HushgradError(
                f"The model asks table {name!r} for ids that its function in lookups did not give. "
                "Make that function return the module's input, from the batch alone."
            )
        if padding_idx is not None:
            options["padding_idx"] = int(fetched.slots(slots.new_tensor([padding_idx % height])))
    if options.get("offsets") is not None:
        options["offsets"] = options["offsets"].long()
    return func(slots, rows_of(proxy, fetched), **options | {"sparse": False})
