"""`hushgrad.private_mean`."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hushgrad._core.errors import HushgradError, SettingError, check_number
from hushgrad._core.rounding import round_up
from hushgrad._data import Collate, Reader, dataset_size, reader_for, require_same_order
from hushgrad._distributed import ParallelStrategy
from hushgrad._per_example import Runner
from hushgrad._privacy.accounting import bound, least_noise
from hushgrad._privacy.mechanisms import Keys, new_secret, noised
from hushgrad._torch.devices import to_device
from hushgrad._torch.randomness import seeded

_NORMAL_95 = 1.959964


@dataclass(frozen=True)
class PrivateMean:
    """The outcome of `private_mean`. All of it may be published.

    Attributes:
        value: the noised mean. It may lie outside the bounds.
        error: the mean over this dataset is within this of `value`, with a probability of about 95%. It covers the
            noise, and not the luck of which items were held out.
        epsilon: what the release spent, on this dataset.
        delta: the δ that goes with it.
        noise_multiplier: σ. For `accounting.epsilon`, the release is the phase (σ, 1, 1).
    """

    value: float
    error: float
    epsilon: float
    delta: float
    noise_multiplier: float

    def __str__(self) -> str:
        return (
            f"{self.value:.4g} ± {self.error:.2g} (95%), at ε = {round_up(self.epsilon)}, δ = {self.delta:g}"
        )


def private_mean(
    model: nn.Module,
    dataset: Any,
    score_fn: Callable[[Any, Any], Tensor],
    *,
    epsilon: float,
    delta: float = 1e-5,
    low: float = 0.0,
    high: float = 1.0,
    collate_fn: Collate | None = None,
    seed: int | None = None,
) -> PrivateMean:
    """The mean of a bounded score over a held-out dataset, (ε, δ)-private for adding or removing one of its items.

    Items run one at a time, in eval mode, and what each leaves in the model or in `score_fn`'s variables is undone,
    so that none can change another's score. The scores' sum and their number are released together, with noise.
    Each call spends its own ε, which no trainer counts. If the model is spread, all processes call it.

    Args:
        model: it must not have been trained on `dataset`.
        dataset: a map-style dataset or a `PerPerson`, whole and the same on every process.
        score_fn: `score_fn(model, batch)` gives one number or truth value for each example, shape [batch].
        epsilon: the ε that this one release may spend.
        delta: the δ that goes with it.
        low: a lower score counts as this. NaN counts as halfway between the two bounds.
        high: a higher score counts as this. Choose both bounds without the data.
        collate_fn: from a list of items to a batch, as for a DataLoader.
        seed: makes the noise repeatable. Whoever knows it can remove the noise, and two calls with it share theirs.
    """
    strategy = ParallelStrategy(model)
    ranks = strategy.ranks
    with ranks.together():
        if not callable(score_fn):
            raise SettingError(f"score_fn is {score_fn!r}. Give a function of the model and a batch.")
        low = check_number("low", low, low=-math.inf)
        high = check_number("high", high, low=low)
        size, reader = dataset_size(dataset), reader_for(dataset, collate_fn)
        sigma, secret = least_noise(epsilon, delta, 1.0, 1), new_secret(seed, " for a mean")
        ranks.require_same(
            {"the dataset's size": size, "the bounds": [low, high], "the budget": [epsilon, delta]}
        )
        require_same_order(reader, ranks)
    if delta >= 1 / size:
        warnings.warn(
            f"delta={delta:g} is at least 1/{size}, so a mechanism that publishes a whole item would meet it. "
            f"Choose a delta well below {1 / size:.2g}.",
            stacklevel=2,
        )
    keys = Keys(ranks.share(secret))
    middle = low / 2 + high / 2
    reach = max(high - middle, middle - low)
    device = strategy.device if strategy.parameters() else torch.device("cpu")
    total = 0.0
    draw = int.from_bytes(keys.seed("rows"))
    with ranks.together(), _evaluating(model), seeded(keys.seed("scores", ranks.rank), device):
        runner = Runner(strategy, lambda batch: score_fn(model, reader.content(batch)), score_fn)
        # Every rank runs as many passes, since a sharded model's are collective.
        for index in range(ranks.rank, -(-size // ranks.size) * ranks.size, ranks.size):
            batch = to_device(reader.batch_aside([index % size], draw), device)
            score = _one_score(reader, batch, runner.forward_aside(batch, with_graph=False))
            if index < size and not math.isnan(score):
                total += min(max(score, low), high) - middle
    # One item moves (the centred sum / reach, the count) by at most √2.
    std = math.sqrt(2) * sigma
    centred = noised(ranks.total([total])[0], std * reach, keys, 0, 0)
    count = max(noised(size, std, keys, 0, 1), 1.0)
    error = _NORMAL_95 * std * math.hypot(reach, min(abs(centred / count), reach)) / count
    return PrivateMean(
        middle + centred / count, error, bound([(sigma, 1.0, 1)], delta).epsilon, float(delta), sigma
    )


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes:
            module.training = mode


def _one_score(reader: Reader, batch: Any, given: object) -> float:
    """Reduce what `score_fn` gave to one number. A person's rows are combined as losses, so must pass for those."""
    if isinstance(given, Tensor) and not given.is_complex():
        try:
            scores: Any = reader.losses(batch, given.detach().double().requires_grad_())
        except HushgradError:
            scores = ()
        if isinstance(scores, Tensor) and scores.numel() == 1:
            return float(scores.detach())
    kind = f"a {given.dtype} tensor of shape {list(given.shape)}" if isinstance(given, Tensor) else None
    raise SettingError(
        f"score_fn returned {kind or f'a {type(given).__name__}'}. Return a real tensor with one score for each "
        "example, shape [batch]."
    )
