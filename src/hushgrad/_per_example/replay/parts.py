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
        [(own.rows.tolist(), own.members, own.is_padding_example) for own in call.passes] for call in calls
    ]
    return all(group == groups[0] for group in groups)


def by_pass(calls: Sequence[ModelCall], losses: Tensor) -> Iterator[MicroBatchGradients]:
    for number, finished in enumerate(calls[0].passes):
        records: dict[str, list[Factors]] = defaultdict(list)
        for call in calls:
            while call.records[number]:
                name, kept = call.records[number].popitem()
                records[name] += kept
        own = losses[finished.rows.tolist()]
        if finished.members is not None:
            own[[row for row in range(len(own)) if row not in finished.members]] = torch.nan
        gradients = ExampleGradients(own, records, "auto")
        records.clear()  # each is freed as its sum is taken
        yield MicroBatchGradients(gradients, not finished.is_padding_example, finished.last, finished.members)


def by_example(calls: Sequence[ModelCall], losses: Tensor, count: int) -> Iterator[MicroBatchGradients]:
    """Fillers make them up to `count`."""
    for number in range(count):
        row, records = number % len(losses), defaultdict[str, list[Factors]](list)
        for call in calls:
            for finished, kept in zip(call.passes, call.records, strict=True):
                if row in finished.indices and not finished.is_padding_example:
                    place = (finished.members or range(len(finished.rows)))[finished.indices.index(row)]
                    for name, own in kept.items():
                        records[name] += [record.example(place) for record in own]
        yield MicroBatchGradients(
            ExampleGradients(losses[row, None], records, "auto"), number == row, number == count - 1
        )
