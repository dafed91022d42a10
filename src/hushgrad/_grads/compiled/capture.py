"""The user's loss under Dynamo, and the decision to leave it for the eager path."""

import functools
import itertools
import types
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from hushgrad._grads.compiled.graph import Graph, Request, Unchecked
from hushgrad._grads.compiled.tracing import Untraceable, as_losses, trace_pass
from hushgrad._grads.fast_path import Examples, FastPath
from hushgrad._grads.proof.batches import tensors_of
from hushgrad._grads.recording.passes import Pass, PassRunner
from hushgrad._grads.records.gradients import ExampleGradients
from hushgrad._torch_compiler import allow_to_vary, cause_of, inductor, strict_guards
from hushgrad._torch_private import has_gradient_hook

_numbers = itertools.count()


def _losses(losses_of: Any, batch: Any) -> Tensor:
    return as_losses(losses_of(batch))  # type: ignore[no-any-return]


class CompiledPath:
    """Compiles a graph for each form of batch and each set of Python values that it meets.

    With `sizes_vary`, the first graph already takes a batch of any size. With `is_seeded`, graphs draw the same random
    numbers as an eager pass, which is a little slower. With `cuda_graphs`, Inductor replays them on a GPU.
    """

    def __init__(self, runner: PassRunner, sizes_vary: bool, is_seeded: bool, cuda_graphs: bool) -> None:
        self._runner, self._sizes_vary, self._is_seeded = runner, sizes_vary, is_seeded
        self._cuda_graphs = cuda_graphs
        self.is_on, self.graphs, self.passes = True, 0, 0
        self.has_missed = (
            False  # whether no graph fitted the latest batch, as when a Python value has changed
        )
        self._failure = runner.layout.obstacle_to_compiling()
        self.reset()

    def reset(self) -> None:
        """Dynamo keeps its graphs with a function's code, and what it has seen vary under that code's name."""
        code = _losses.__code__.replace(co_name=f"losses_{next(_numbers)}")
        function = types.FunctionType(code, _losses.__globals__)
        self._function = torch.compile(function, backend=self._compile, fullgraph=True)

    def takes(self, examples: Examples) -> bool:
        """The same on all processes. A batch of one would need a graph of its own, so none may have one."""
        return self.is_on and examples.largest_size > min(2, self._runner.layout.ranks.size)

    def run(
        self, examples: Examples, fast_path: FastPath, checked: Pass | None = None
    ) -> ExampleGradients | None:
        """None if, on any process, an eager pass must be `checked` first, or if this path has now been given up."""
        ranks, gradients = self._runner.layout.ranks, None
        if checked and checked.writes:
            self._failure = self._failure or f"the pass writes to {next(iter(checked.writes))!r}"
        if is_tried := not self._failure and bool(checked or fast_path.covers(examples)):
            gradients = self._attempt(examples, fast_path, checked is not None)
        self.has_missed = is_tried and gradients is None
        if not ranks.any(gradients is None):
            self.passes += 1
            return gradients
        if checked and (cause := ranks.first(self._failure)):
            self.is_on = False
            warnings.warn(f"The step is not compiled, and runs eagerly, because {cause}.", stacklevel=2)
        return None

    def _attempt(self, examples: Examples, fast_path: FastPath, is_checked: bool) -> ExampleGradients | None:
        runner, layout, batch = self._runner, self._runner.layout, examples.batch
        tape = fast_path.new_tape(examples)
        tape.parameters = layout.parameters(look_again=False)
        if any(has_gradient_hook(own) for own in tape.parameters.values() if own.requires_grad):
            return None
        for tensor in tensors_of(batch):
            allow_to_vary(tensor, range(tensor.dim() if examples.padded_to else self._sizes_vary))
        flow = functools.partial(runner.flow_over, batch, tape.batch, examples.all_items)
        request = self._request = Request(tape, layout.module, flow, is_checked)
        examples.rewind()
        try:
            with layout.unwrapped(), strict_guards(), torch.enable_grad():
                self._function(runner.losses_of, batch)
        except Unchecked:
            return None
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # one in the user's own code is raised by the eager pass
            self._failure = cause_of(error, Untraceable)
            return None
        finally:
            del self._request
        if request.gradients is None:
            self._failure = "torch.compile is turned off"
            return None
        fast_path.doubts |= request.doubts
        return request.gradients

    def _compile(self, forward: fx.GraphModule, inputs: Sequence[Any]) -> Graph:
        """Dynamo's backend."""
        tape = self._request.tape
        trainable = {id(own): name for name, own in tape.parameters.items() if own.requires_grad}
        names = {place: trainable[id(own)] for place, own in enumerate(inputs) if id(own) in trainable}
        trace = trace_pass(forward, names, tape.blank())
        self.graphs += 1
        kernels = inductor(trace.graph, inputs, self._is_seeded, self._cuda_graphs)
        return Graph(trace, kernels, names, lambda: self._request)
