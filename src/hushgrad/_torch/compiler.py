"""The private names of torch's compiler that hushgrad uses. Importing them takes seconds, so they stand apart."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.proxy_tensor import make_fx

from hushgrad._torch.names import COMPILER_NAMES, require_names

require_names(COMPILER_NAMES)

import torch._dynamo  # noqa: E402
from torch._dispatch.python import enable_python_dispatcher  # noqa: E402
from torch._guards import detect_fake_mode  # noqa: E402
from torch._higher_order_ops.wrap import tag_activation_checkpoint  # noqa: E402
from torch._inductor import compile_fx  # noqa: E402

# In Dynamo's graph, it takes a checkpointed block and the block's inputs.
CHECKPOINT = tag_activation_checkpoint

_STRICT = {
    "skip_nnmodule_hook_guards": False,  # else a hook that is added later would be ignored
    "specialize_float": True,
    "specialize_int": True,
    "suppress_errors": False,
    "allow_rnn": True,
    # Else torch 2.11 would miss a change to a closure's variable, or to a function's default.
    "use_recursive_dict_tags_for_guards": False,
    "skip_guards_on_constant_func_defaults": False,
}


def strict_guards() -> AbstractContextManager[None]:
    """Make the compiler compile a graph again whenever a Python number or a hook has changed."""
    return torch._dynamo.config.patch(_STRICT)  # type: ignore[no-any-return]


def allow_to_vary(tensor: Tensor, dims: Iterable[int]) -> None:
    """Mark `dims` as dynamic, so that one graph serves any size of them, unless the code insists on one."""
    for dim in dims:
        if dim < tensor.dim():
            torch._dynamo.maybe_mark_dynamic(tensor, dim)


def traced(function: Callable[..., Any], stand_ins: Sequence[Any]) -> fx.GraphModule:
    """The operators that `function` runs, on the tensors without values that Dynamo has made for its graph's inputs."""
    mode = next(tensor.fake_mode for tensor in stand_ins if hasattr(tensor, "fake_mode"))
    with mode, enable_python_dispatcher():
        graph: fx.GraphModule = make_fx(function)(*stand_ins)
    graph.graph.eliminate_dead_code()
    graph.recompile()
    return graph


def stacked_stand_ins(inputs: Sequence[Any], stand_ins: Mapping[int, Tensor]) -> list[Any]:
    """A backend's `inputs`, with tensors like these at some places. Their sizes stay symbols."""
    with detect_fake_mode() or nullcontext():
        made = {
            place: torch.empty(like.shape, dtype=like.dtype, device=like.device)
            for place, like in stand_ins.items()
        }
    return [made.get(place, value) for place, value in enumerate(inputs)]


def inductor(
    graph: fx.GraphModule, inputs: Sequence[Any], repeats_eager_draws: bool, cuda_graphs: bool
) -> Callable[..., Any]:
    """`graph` as kernels, from the cache on disk if they are there. Call it within Dynamo's backend.

    With `cuda_graphs`, each call overwrites the results of the one before.
    """
    options = {
        "fallback_random": repeats_eager_draws,
        "size_asserts": False,  # Dynamo's guards have checked the sizes
        "cpp_wrapper": all(value.is_cpu for value in inputs if isinstance(value, Tensor)),
        "triton.cudagraphs": cuda_graphs,
    }
    graph = copy.deepcopy(graph)  # Inductor changes it
    for node in graph.graph.find_nodes(op="placeholder"):
        node.meta.clear()  # else it would pass for an exported graph, whose inputs are never sizes

    def with_weights_in_place(flat: fx.GraphModule, stand_ins: Sequence[Any], **settings: Any) -> Any:
        """Mark weights as static, or a CUDA graph would copy each. The graph's constants come before its inputs."""
        constants = len(stand_ins) - len(inputs)
        weights = [constants + place for place, value in enumerate(inputs) if isinstance(value, nn.Parameter)]
        settings["static_input_idxs"] = [*range(constants), *weights]
        return compile_fx.compile_fx_inner(flat, stand_ins, **settings)

    inner: Any = with_weights_in_place if cuda_graphs else compile_fx.compile_fx_inner
    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        kernels: Any = compile_fx.compile_fx(graph, list(inputs), inner, options)

    def replayed(*values: Any) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        return kernels(*values)

    return replayed if cuda_graphs else kernels


def cause_of(error: BaseException, explained: type[Exception]) -> str:
    """Why a call of a compiled function has failed, in one line. An `explained` error has that as its text."""
    error = getattr(error, "inner_exception", error)
    if isinstance(error, explained):
        return str(error)
    if isinstance(error, torch._dynamo.exc.FailOnRecompileLimitHit):
        return (
            "it would be compiled too often: a Python value that the pass reads keeps changing (hold it in a tensor), "
            "or the code depends on each batch's shape"
        )
    frames = getattr(error, "real_stack", None)
    where = f", at {frames[-1].filename.rpartition('/')[2]}, line {frames[-1].lineno}" if frames else ""
    what = "cannot trace it" if frames else f"fails with {type(error).__name__}"
    return f"torch.compile {what} ({next(iter(str(error).strip().splitlines()), '')[:200]}{where})"
