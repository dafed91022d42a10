"""The token losses of a Hugging Face model, computed in its head's place, so that its logits are never held."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hushgrad._distributed import ParallelStrategy
from hushgrad._per_example import Runner
from hushgrad._torch.precision import widen
from hushgrad._torch.private import version
from hushgrad._torch.randomness import seeded
from hushgrad.losses import linear_cross_entropy

IGNORE = -100


@dataclass(frozen=True)
class TokenLosses:
    """Gives each token's cross-entropy, [batch, tokens], and which tokens have a label. The others' loss is zero."""

    fuses_head: bool

    @staticmethod
    def of(model: Any) -> "TokenLosses":
        """The head is fused with the loss if it is a plain linear layer whose output the model leaves as it is."""
        head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
        return TokenLosses(_is_plain(head) and _leaves_logits_alone(model, head))

    def __call__(
        self,
        model: Any,
        inputs: Mapping[str, Any],
        labels: Tensor,
        *,
        shift: bool = True,
        smoothing: float = 0.0,
    ) -> tuple[Tensor, Tensor]:
        """With `shift`, the loss at each token is that of the next one's label."""

        def targets(scores: Tensor) -> Tensor:
            """Prompt tuning puts tokens of its own first."""
            added = scores.shape[1] - labels.shape[1]
            return F.pad(labels.to(scores.device).long(), (added, int(shift)), value=IGNORE)[:, int(shift) :]

        def fused(hidden: Tensor) -> Tensor:
            options: dict[str, Any] = {
                "linear_bias": head.bias,
                "label_smoothing": smoothing,
                "reduction": "none",
            }
            return linear_cross_entropy(hidden, head.weight, targets(hidden), **options)[..., None]

        if (
            self.fuses_head
            and not torch.compiler.is_compiling()
            and _is_plain(head := model.get_output_embeddings())
        ):
            # The losses leave the model as its logits would, so that FSDP2 sees their gradient come back.
            with _in_place_of(head, fused):
                losses = model(**inputs)["logits"][..., 0]
        else:
            logits = widen(model(**inputs)["logits"])
            losses = F.cross_entropy(
                logits.flatten(0, 1), targets(logits).flatten(), reduction="none", label_smoothing=smoothing
            ).view(logits.shape[:2])
        return losses, targets(losses) != IGNORE

    def mean(self, model: Any, inputs: Mapping[str, Any], labels: Tensor, **options: Any) -> Tensor:
        """Each example's mean over its labels, [batch]."""
        losses, labelled = self(model, inputs, labels, **options)
        return losses.sum(1) / labelled.sum(1).clamp(min=1)


def _is_plain(head: object) -> bool:
    return isinstance(head, nn.Linear) and getattr(head.forward, "__func__", None) is nn.Linear.forward


@contextmanager
def _in_place_of(head: Any, forward: Callable[[Tensor], Tensor]) -> Iterator[None]:
    head.forward = forward
    try:
        yield
    finally:
        del head.forward


def _leaves_logits_alone(model: Any, head: Any) -> bool:
    """Some models scale, cap or shift their logits. So on a made-up input, the head's own tensor must come out."""
    strategy = ParallelStrategy(model)
    names = ["input_ids", *["decoder_input_ids"] * getattr(model.config, "is_encoder_decoder", False)]

    def comes_out(ids: Tensor) -> bool:
        given: list[Tensor] = []

        def zeros(hidden: Tensor) -> Tensor:
            given.append(torch.zeros(*hidden.shape[:-1], head.out_features, device=hidden.device))
            return given[-1]

        with _in_place_of(head, zeros):
            found = [model.train(mode)(**dict.fromkeys(names, ids))["logits"] for mode in (True, False)]
        return [*map(id, found)] == [*map(id, given)] and all(x.dim() == 3 and not version(x) for x in found)

    ids = torch.ones(1, 4, dtype=torch.long, device=strategy.device)
    with seeded(0, strategy.device):
        try:
            return bool(Runner(strategy, comes_out, None).forward_aside(ids, with_graph=False))
        except (TypeError, ValueError, RuntimeError, LookupError, AttributeError):  # it needs other inputs
            return False
