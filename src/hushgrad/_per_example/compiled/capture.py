"""The user's loss under Dynamo, and the decision to leave it for the eager path."""

import itertools
import types
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from hushgrad._per_example.compiled.tracing import Trace, Untraceable, as_losses, trace_pass
from hushgrad._per_example.factors.combining import wants_dense
from hushgrad._per_example.factors.gradients import ExampleGradients
from hushgrad._per_example.factors.kinds import Factors, GhostFactors
from hushgrad._per_example.lockstep.passes import Runner
from hushgrad._per_example.lockstep.stack import Shared, Stack
from hushgrad._per_example.tape import Tape
from hushgrad._torch.compiler import allow_to_vary, cause_of, inductor, stacked_stand_ins, strict_guards
from hushgrad._torch.devices import upload
from hushgrad._torch.private import has_gradient_hook
from hushgrad._torch.trees import put_together

_numbers = itertools.count()


def _losses(losses_of: Any, batch: Any, examples: Tensor) -> Tensor:
    return as_losses(losses_of(batch), examples)  # type: ignore[no-any-return]


@dataclass
class _Request:
    """One call of the compiled function. Dynamo is shown a batch of zeros, and its graph is given the examples."""

    tape: Tape
    stacked: Mapping[int, Tensor]  # by the id of the zeros that stand for it
    gradients: ExampleGradients | None = None


class CompiledPath:
    """Compiles a graph for each form of batch and each set of Python values that it meets.

    With `sizes_vary`, the first graph already takes any number of examples. With `is_seeded`, graphs draw the same
    random numbers as an eager pass, which is a little slower. With `cuda_graphs`, Inductor replays them on a GPU.
    """

    def __init__(self, runner: Runner, sizes_vary: bool, is_seeded: bool, cuda_graphs: bool) -> None:
        self._runner, self._sizes_vary, self._is_seeded = runner, sizes_vary, is_seeded
        self._cuda_graphs = cuda_graphs
        self.is_on, self.graphs, self.passes = True, 0, 0
        self.reset()

    def reset(self) -> None:
        """Dynamo keeps its graphs with a function's code, and what it has seen vary under that code's name."""
        code = _losses.__code__.replace(co_name=f"losses_{next(_numbers)}")
        function = types.FunctionType(code, _losses.__globals__)
        self._function = torch.compile(function, backend=self._compile, fullgraph=True)

    def run(self, stack: Stack, tape: Tape) -> ExampleGradients | None:
        """None if the pass must run eagerly."""
        strategy = self._runner.strategy
        tape.parameters = strategy.parameters(look_again=False)
        # A single example would need a graph of its own.
        if not self.is_on or len(stack) < 2 or any(map(has_gradient_hook, tape.parameters.values())):
            return None
        try:
            if obstacle := strategy.obstacle_to_compiling():
                raise Untraceable(obstacle)
            gradients = self._call(stack, tape)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # one in the user's own code is raised by the eager pass
            cause, self.is_on = cause_of(error, Untraceable), False
            warnings.warn(f"The step is not compiled, and runs eagerly, because {cause}.", stacklevel=2)
            return None
        self.passes += 1
        return gradients

    def _call(self, stack: Stack, tape: Tape) -> ExampleGradients:
        strategy, leaves, stacked = self._runner.strategy, [], {}
        for place, column in enumerate(stack.columns):
            if isinstance(column, Tensor):
                leaves.append(
                    zeros := torch.zeros(column.shape[1:], dtype=column.dtype, device=strategy.device)
                )
                stacked[id(zeros)] = upload(column.contiguous(), strategy.device)
                allow_to_vary(zeros, stack.varying.get(place, ()))
            elif isinstance(column, Shared):
                leaves.append(column.value)
            else:
                raise Untraceable(
                    "the batch holds flat ids, or a Python value that differs among the examples"
                )
        examples = torch.empty(len(stack), 0, device=strategy.device)
        allow_to_vary(examples, [0] * (self._sizes_vary or bool(stack.varying)))
        request = self._request = _Request(tape, stacked)
        try:
            with strategy.unwrapped(), strict_guards(), torch.enable_grad():
                self._function(self._runner.losses_of, put_together(stack.structure, leaves), examples)
        finally:
            del self._request
        if request.gradients is None:
            raise Untraceable("torch.compile is turned off")
        return request.gradients

    def _compile(self, forward: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        """Dynamo's backend."""
        request = self._request
        trainable = {
            id(parameter): name
            for name, parameter in request.tape.parameters.items()
            if parameter.requires_grad
        }
        names = {place: trainable[id(value)] for place, value in enumerate(inputs) if id(value) in trainable}
        of_batch = [place for place, value in enumerate(inputs) if id(value) in request.stacked]
        if any(
            getattr(value, "requires_grad", False) for place, value in enumerate(inputs) if place not in names
        ):
            raise Untraceable("a tensor outside the model requires a gradient")
        trace = trace_pass(forward, names, of_batch, request.tape.blank(), self._runner)
        self.graphs += 1
        examples = stacked_stand_ins(inputs, {place: trace.stand_ins[place] for place in of_batch})
        kernels = inductor(trace.graph, examples, self._is_seeded, self._cuda_graphs)
        return lambda *values: self._run_graph(trace, kernels, names, of_batch, list(values))

    def _run_graph(
        self,
        trace: Trace,
        kernels: Callable[..., Any],
        names: Mapping[int, str],
        of_batch: Sequence[int],
        inputs: list[Any],
    ) -> tuple[Tensor]:
        """What Dynamo calls in place of the user's code."""
        request, tape = self._request, self._request.tape
        for place, name in names.items():
            if inputs[place] is not tape.parameters[name]:
                raise Untraceable(f"the pass reads parameter {name!r} from another place than before")
        for place in of_batch:
            inputs[place] = request.stacked[id(inputs[place])]
        with torch.no_grad(), torch.autocast(self._runner.strategy.device.type, enabled=False):
            outputs = kernels(*inputs)
            terms: dict[str, list[Factors]] = defaultdict(list)
            for name, term in trace.terms(outputs):
                # The graph's forms were chosen for the length that it was traced at.
                if isinstance(term, GhostFactors) and wants_dense(term.tokens, *term.split, tape.form):
                    term = term.multiplied_out(tape.narrow)
                terms[name].append(term)
            request.gradients = ExampleGradients(
                trace.losses(outputs), terms, tape.form, trace.bundles(outputs)
            )
        return (request.gradients.losses,)
