"""Which path ran. Tests ask here, so that only this file knows where each front keeps its engine."""

from collections import defaultdict
from typing import NamedTuple

from hushgrad._kernels.head import HeadLoss
from hushgrad._per_example import ClippedGradients
from hushgrad._per_example.lockstep import tracking
from hushgrad._per_example.tape import tracked_as
from hushgrad._training import ClippedSum


class Paths(NamedTuple):
    looped: int  # passes of a single example
    cause: str | None  # of the latest of those
    independence: str
    compiled: int  # passes that ran as a graph
    graphs: int


def engine_of(front):
    """`front` is a `PrivateTrainer`, a Hugging Face trainer, or the optimizer that `make_private` returned."""
    if hasattr(front, "original_optimizer"):
        return front._step.engine.engine
    return getattr(front, "_private", front)._step.engine


def paths(front):
    engine = engine_of(front)
    compiled, cause = engine.compiled, engine.cause
    graphs = (compiled.passes, compiled.graphs) if compiled else (0, 0)
    return Paths(engine.looped, cause and cause.text, engine.independence, *graphs)


def kinds_of_terms(monkeypatch):
    """A dict that gets, for each parameter, the classes of the terms that were clipped."""
    kinds, start = defaultdict(set), ClippedGradients.__init__

    def noting(clipped, gradients, *others):
        for name, terms in gradients.terms.items():
            kinds[name] |= {type(term).__name__ for term in terms}
        start(clipped, gradients, *others)

    monkeypatch.setattr(ClippedGradients, "__init__", noting)
    return kinds


def without_rule(monkeypatch):
    """A set that gets the names of the parameters that meet an operation for which no rule runs."""
    names, view = set(), tracking.view_for_each

    def noting(lockstep, value):
        names.update(tracked.parameters if (tracked := tracked_as(value)) else ())
        return view(lockstep, value)

    monkeypatch.setattr(tracking, "view_for_each", noting)
    return names


def fused_heads(monkeypatch):
    """A list that gets the weight's shape, each time that a head gives its loss without logits."""
    shapes, loss_of = [], HeadLoss.of
    monkeypatch.setattr(HeadLoss, "of", lambda *given: shapes.append(given[1].shape) or loss_of(*given))
    return shapes


def pass_sizes(monkeypatch):
    """A list that gets the number of rows of each pass that is added to a sum."""
    sizes, add = [], ClippedSum.add

    def counting(total, clipped, batch):
        sizes.append(len(batch.gradients.losses))
        add(total, clipped, batch)

    monkeypatch.setattr(ClippedSum, "add", counting)
    return sizes
