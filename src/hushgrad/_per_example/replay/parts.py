"""Each example's gradient over all the calls of the model on one batch, so that it is clipped once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from hushgrad._per_example.factors.gradients import ExampleGradients, MicroBatchGradients
from hushgrad._per_example.factors.kinds import Factors
from hushgrad._per_example.replay.model_call import ModelCall


def are_grouped_alike(calls: Sequence[ModelCall]) -> bool:
    groups = [
        [(finished.rows.tolist(), finished.members, finished.is_padding_example) for finished in call.passes]
        for call in calls
    ]
    return all(group == groups[0] for group in groups)


def by_pass(calls: Sequence[ModelCall], losses: Tensor) -> Iterator[MicroBatchGradients]:
    for number, finished in enumerate(calls[0].passes):
        terms: dict[str, list[Factors]] = defaultdict(list)
        for call in calls:
            while call.terms[number]:
                name, kept = call.terms[number].popitem()
                terms[name] += kept
        pass_losses = losses[finished.rows.tolist()]
        if finished.members is not None:
            pass_losses[[row for row in range(len(pass_losses)) if row not in finished.members]] = torch.nan
        gradients = ExampleGradients(pass_losses, terms, "auto")
        terms.clear()  # each is freed as its sum is taken
        yield MicroBatchGradients(gradients, not finished.is_padding_example, finished.last, finished.members)


def by_example(calls: Sequence[ModelCall], losses: Tensor, count: int) -> Iterator[MicroBatchGradients]:
    """Padding examples make them up to `count`."""
    for number in range(count):
        row, terms = number % len(losses), defaultdict[str, list[Factors]](list)
        for call in calls:
            for finished, kept in zip(call.passes, call.terms, strict=True):
                if row in finished.indices and not finished.is_padding_example:
                    place = (finished.members or range(len(finished.rows)))[finished.indices.index(row)]
                    for name, of_parameter in kept.items():
                        terms[name] += [term.example(place) for term in of_parameter]
        yield MicroBatchGradients(
            ExampleGradients(losses[row, None], terms, "auto"), number == row, number == count - 1
        )
