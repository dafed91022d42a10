"""What the recording must know of torch's functions. One that is not listed here is recorded as it is."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hushgrad._per_example.replay.calls import leaves_of
from hushgrad._per_example.replay.rows import Placement
from hushgrad._torch.private import operator_arguments, operator_name

# These tell nothing of a tensor's values or sizes.
ABOUT = frozenset(
    {
        *(
            "dim",
            "ndim",
            "ndimension",
            "dtype",
            "device",
            "layout",
            "names",
            "itemsize",
            "element_size",
            "__hash__",
        ),
        *(
            "is_cpu",
            "is_cuda",
            "is_mps",
            "is_xpu",
            "is_meta",
            "is_sparse",
            "is_nested",
            "is_quantized",
            "is_mkldnn",
        ),
        *(
            "is_floating_point",
            "is_complex",
            "is_contiguous",
            "is_pinned",
            "is_inference",
            "is_conj",
            "is_neg",
        ),
        *(
            "requires_grad",
            "requires_grad=",
            "requires_grad_",
            "retain_grad",
            "retains_grad",
            "grad_fn",
            "is_leaf",
        ),
        *("output_nr", "get_device", "record_stream", "_version", "_is_view", "__dir__"),
    }
)
SIZES = frozenset({"shape", "size", "__len__", "numel", "nelement"})
# They give text, which is for people.
HARMLESS = frozenset({"__repr__", "__format__", "type"})
# torch would refuse these for a subclass, or hand its class on.
FOR_PLAIN = frozenset(
    {"__repr__", "__format__", "__reduce_ex__", "__array__", "__dlpack__", "numpy", "tolist"}
)
_LIKE = frozenset({"rand_like", "randn_like", "randint_like"})
_FILLS = frozenset({"normal_", "uniform_", "random_", "exponential_", "bernoulli_"})
_DROPOUTS = {
    name: getattr(torch.nn.functional, name) for name in ("dropout", "dropout1d", "dropout2d", "dropout3d")
}


def name_of(function: Any) -> str:
    """A property goes by its own name, with `=` where it is set."""
    if hasattr(function, "overloadpacket"):
        return operator_name(function)
    if (name := str(getattr(function, "__name__", function))) in ("__get__", "__set__"):
        return str(function.__self__.__name__) + "=" * (name == "__set__")
    return name


def is_collective(function: Any) -> bool:
    home = getattr(function, "namespace", None) or getattr(function, "__module__", None) or ""
    return "c10d" in home


def are_tensors(result: object) -> bool:
    if isinstance(result, tuple | list):
        return bool(result) and all(part is None or isinstance(part, Tensor) for part in result)
    return isinstance(result, Tensor)


def sizes(tensor: Tensor, dims: Sequence[int] | None) -> tuple[int, ...]:
    return (tensor.numel(),) if dims is None else tuple(tensor.shape[dim] for dim in dims)


def written_by(function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    if is_collective(function):
        targets: list[Any] = [args, kwargs]
    elif hasattr(function, "overloadpacket"):
        arguments = enumerate(operator_arguments(function))
        targets = [
            args[at] if at < len(args) else kwargs.get(key) for at, (key, writes) in arguments if writes
        ]
    else:
        targets = [kwargs.get("out"), args[:1] if _is_in_place(name) or kwargs.get("inplace") else ()]
    return [leaf for leaf in leaves_of(targets) if isinstance(leaf, Tensor)]


@functools.cache
def _is_in_place(name: str) -> bool:
    operators = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
    is_operator = name in (f"__i{operator}__" for operator in operators.split())
    return is_operator or name in ("__setitem__", "data=") or (name.endswith("_") and not name.endswith("__"))


def rewritten(
    function: Any,
    name: str,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    drawn: Callable[[Tensor, Tensor], Tensor],
) -> Callable[[], Any] | None:
    """The same call in steps that a batch of one can repeat. Random draws are made now, and handed to `drawn`."""
    if hasattr(function, "overloadpacket") or not (args and isinstance(tensor := args[0], Tensor)):
        return None
    if name in ("data", "__deepcopy__"):
        return tensor.detach if name == "data" else lambda: tensor.detach().clone()
    if name == "squeeze" and len(args) == 1 and not kwargs and tensor.dim():
        return functools.partial(
            tensor.squeeze, tuple(dim for dim, size in enumerate(tensor.shape) if size == 1)
        )
    if any(isinstance(other, Tensor) for other in (*args[1:], *kwargs.values())):
        return None
    if name in _LIKE:
        draws = drawn(tensor, getattr(torch, name)(tensor.detach(), *args[1:], **kwargs))
        return lambda: draws
    if name in _FILLS:
        draws = drawn(tensor, getattr(torch.empty_like(tensor), name)(*args[1:], **kwargs))
        return lambda: tensor.copy_(draws)
    if name in _DROPOUTS and kwargs.get("training"):
        draws = drawn(tensor, _DROPOUTS[name](torch.ones_like(tensor), *args[1:], **kwargs))
        return lambda: tensor.mul_(draws) if kwargs.get("inplace") else tensor * draws
    if name == "bernoulli" and len(args) == 1 and not kwargs:
        return lambda: (torch.rand_like(tensor) < tensor).to(tensor.dtype)
    return None


def fitted(left: bool, like: Tensor, draws: Tensor) -> Tensor:
    """`draws`, cut or filled up to an example's own padded shape."""
    return Placement(0, left=left).filled(draws, like.shape)


def backward_arguments(
    function: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Sequence[Tensor], Sequence[Tensor | None], dict[str, Any]]:
    """The tensors, their gradients and the options of either spelling of `backward`."""
    tensors = leaves_of(args[0])
    gradients = kwargs.get("gradient" if function is Tensor.backward else "grad_tensors")
    options = {name: kwargs.get(name) for name in ("retain_graph", "create_graph", "inputs")}
    return tensors, [None] * len(tensors) if gradients is None else leaves_of(gradients), options


def divisor_of_mean(input: Tensor, target: Tensor, **options: Any) -> Tensor | None:
    """What `cross_entropy` or `nll_loss` divides by, if that follows from the labels."""
    if options.get("reduction", "mean") != "mean" or target.is_floating_point():
        return None
    counts, weight = target != options.get("ignore_index", -100), options.get("weight")
    divisor: Tensor = (counts if weight is None else weight.detach()[target * counts] * counts).sum()
    return divisor
