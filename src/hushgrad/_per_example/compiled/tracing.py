"""From Dynamo's graph of the losses to one graph of the whole pass, cut off where the terms begin."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import SymInt, Tensor, fx
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from hushgrad._kernels import products_for
from hushgrad._per_example.compiled.symbolic import Symbolic
from hushgrad._per_example.factors.combining import bundle_small
from hushgrad._per_example.lockstep import shims, tracking
from hushgrad._per_example.lockstep.intercept import intercept
from hushgrad._per_example.lockstep.level import running
from hushgrad._per_example.lockstep.passes import Runner
from hushgrad._per_example.losses import one_loss_each
from hushgrad._per_example.tape import TRACKED_AS, Tape, TrackedParameter, is_tracked
from hushgrad._torch.compiler import CHECKPOINT, traced
from hushgrad._torch.private import (
    TorchDispatchMode,
    is_intercepting,
    operator_arguments,
    operator_name,
    tree_map_only,
)
from hushgrad._torch.trees import tensors_in

# It makes a value from the outputs of a graph.
Builder: TypeAlias = Callable[[Sequence[Any]], Any]


class Untraceable(Exception):
    """Its text completes "The step is not compiled, because ..."."""


class Trace(NamedTuple):
    """`graph` takes the inputs of Dynamo's graph with the batch's stacked, and the builders take its outputs."""

    graph: fx.GraphModule
    stand_ins: Sequence[Any]
    losses: Builder
    terms: Builder  # each with its parameter's name
    bundles: Builder


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def as_losses(losses: Tensor, examples: Tensor) -> Tensor:
    """Marks the losses among all that a graph computes. `examples` has a row for each, and no values."""
    return losses.clone()


def trace_pass(
    forward: fx.GraphModule, names: Mapping[int, str], of_batch: Sequence[int], tape: Tape, runner: Runner
) -> Trace:
    """`names` are the trainable parameters, and `of_batch` the batch's tensors, by their places among the inputs."""
    for module in (module for module in forward.modules() if isinstance(module, fx.GraphModule)):
        if node := next((node for node in module.graph.nodes if node.meta.get("unbacked_bindings")), None):
            raise Untraceable(f"{node.name} gives a size or a number that depends on the data")
    [marker] = forward.graph.find_nodes(op="call_function", target=as_losses)
    if list(forward.graph.output_node().all_input_nodes) != [marker]:
        raise Untraceable("the pass keeps a tensor for later")
    placeholders = list(forward.graph.find_nodes(op="placeholder"))
    stand_ins, counter = (
        [node.meta["example_value"] for node in placeholders],
        placeholders.index(marker.args[1]),
    )
    for place in of_batch:
        stand_ins[place] = stand_ins[place].new_empty(stand_ins[counter].shape[0], *stand_ins[place].shape)
    builders: dict[str, Any] = {}

    def whole(*inputs: Any) -> list[Any]:
        tape.batch = inputs[counter].shape[0]
        losses = _forward_and_backward(forward, inputs, names, of_batch, tape, runner)
        outputs: dict[int, tuple[int, Any]] = {}
        builders["losses"] = _builder(losses, outputs)
        terms = {name: kept for name, tracked in tape.tracked.items() if (kept := tracked.take())}
        if tape.failure:
            raise Untraceable(tape.failure.text)
        # Each output costs the host some time, so small terms are joined within the graph.
        single = {name: kept for name, kept in terms.items() if len(kept) == 1}
        products = {tensor.device: products_for(tensor.device) for tensor in tensors_in(inputs)}
        with torch.autocast(losses.device.type, enabled=False):
            bundles = tuple(bundle_small(single, dict.fromkeys(single, 0), tape.form, products))
        joined = {name for bundle in bundles for name in bundle.sizes}
        loose = tuple((name, term) for name, kept in terms.items() for term in kept if name not in joined)
        builders["terms"], builders["bundles"] = _builder(loose, outputs), _builder(bundles, outputs)
        return [value for _, value in outputs.values()]

    graph = traced(whole, stand_ins)
    _require_unwritten_inputs(graph)
    return Trace(graph, stand_ins, **builders)


def _forward_and_backward(
    forward: fx.GraphModule,
    inputs: Sequence[Any],
    names: Mapping[int, str],
    of_batch: Sequence[int],
    tape: Tape,
    runner: Runner,
) -> Tensor:
    values = list(tree_map_only(Tensor, Tensor.detach, inputs))
    for place, name in names.items():
        setattr(
            values[place].requires_grad_(),
            TRACKED_AS,
            tape.tracked.setdefault(name, TrackedParameter(tape, (name,))),
        )
    lockstep = runner.new_pass(tape.batch, mode=Symbolic)
    tape.in_lockstep = partial(tracking.run_tracked, lockstep)
    shims.operators.add_kernels(runner.strategy.device.type)
    with (
        shims.installed(),
        torch.enable_grad(),
        torch.autograd.set_multithreading_enabled(False),
        running(lockstep, True),
    ):
        for place in of_batch:
            values[place] = lockstep.apart(values[place])
        with lockstep.mode():
            (interpreter := _Running(forward)).intercepted(*values)
            losses = one_loss_each(interpreter.losses, 1)
        with lockstep, torch.autocast(losses.device.type, enabled=False):
            losses, tape.in_backward = tracking.stacked(lockstep, losses)[:, 0], True
            losses.backward(torch.ones_like(losses))
    if lockstep.failure:
        raise lockstep.failure
    for place, name in names.items():
        if values[place].grad is not None:
            raise Untraceable(f"parameter {name!r} gets a gradient from an operation that was not recorded")
    return losses.detach()


class _Running(fx.Interpreter):
    """Runs one of Dynamo's graphs as an eager pass runs the user's code."""

    losses: object = None

    def intercepted(self, *inputs: Any) -> Any:
        self.extra_traceback = False
        with _Intercepting():
            return self.run(*inputs)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is as_losses:
            self.losses = args[0]
        elif target is CHECKPOINT:
            return _checkpointed(*args)
        patched = next((new for new, old in tracking.REPLACED.items() if old is target), target)
        return patched(*args, **kwargs)


class _Intercepting(TorchFunctionMode):
    """The stand-ins of a trace have a class of their own, so they cannot be given the one that intercepts."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_intercepting() and any(map(is_tracked, tensors_in([*args, *(kwargs or {}).values()]))):
            with self:
                return intercept(None, func, types, args, kwargs)
        return func(*args, **(kwargs or {}))


def _checkpointed(block: fx.GraphModule, *inputs: Any) -> Any:
    """A graph cannot put a generator back, so the block's random draws are kept for its second run."""
    draws: list[Any] = []

    def run(*arguments: Any) -> Any:
        with _SameDraws(draws):
            return _Running(block).intercepted(*arguments)

    return checkpoint(run, *inputs, use_reentrant=False, preserve_rng_state=False)


class _SameDraws(TorchDispatchMode):
    """Gives each random operator its result from `draws`, and adds those that are not there yet."""

    def __init__(self, draws: list[Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._draws, self._count = draws, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **(kwargs or {}))
        self._count += 1
        if self._count > len(self._draws):
            result = func(*args, **(kwargs or {}))
            self._draws.append(tree_map_only(Tensor, Tensor.clone, result))
            return result
        result = tree_map_only(Tensor, Tensor.clone, self._draws[self._count - 1])
        return args[0].copy_(result) if _writes(func) else result


def _builder(value: Any, outputs: dict[int, tuple[int, Any]]) -> Builder:
    """The tensors and sizes within `value` are added to `outputs`, each with its place there, by their ids."""
    if isinstance(value, Tensor | SymInt):
        return itemgetter(outputs.setdefault(id(value), (len(outputs), value))[0])
    if dataclasses.is_dataclass(value):
        parts = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif isinstance(value, tuple):
        parts = list(value)
    else:
        return lambda _: value
    kind, builders = type(value), [_builder(part, outputs) for part in parts]
    if kind is tuple:
        return lambda found: tuple([build(found) for build in builders])
    return lambda found: kind(*[build(found) for build in builders])


def _require_unwritten_inputs(graph: fx.GraphModule) -> None:
    def memory(node: Any) -> set[object]:
        return {tensor.untyped_storage() for tensor in tensors_in([node.meta.get("val")])}

    inputs = set().union(*map(memory, graph.graph.find_nodes(op="placeholder")))
    for node in graph.graph.nodes:
        if hasattr(node.target, "tags") and _writes(node.target) and memory(node) & inputs:
            raise Untraceable(f"{operator_name(node.target)} changes the batch or the model in place")


def _writes(operator: Any) -> bool:
    return any(is_written for _, is_written in operator_arguments(operator))
