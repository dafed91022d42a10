"""An autoregressive model of a table: each column's code is predicted from the codes of the columns before it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from hushgrad._cli.synthesize.columns import UNKNOWN, Column

_HIDDEN_SCALE, _TO_COUNTS = 0.6, 0.6
# The share of a bin's variance that is its alone, and how far along the column the rest is shared.
_APART, _REACH = 0.3, 0.3


class TableModel(nn.Module):
    """One linear softmax for each column, which may also see `hidden` units that sum up the earlier columns.

    It starts with independent columns that have their noised counts. Those with the most codes come first, so a
    label with few is predicted from all the others.
    """

    def __init__(self, columns: Sequence[Column], hidden: int) -> None:
        super().__init__()
        self.order = sorted(range(len(columns)), key=lambda at: -len(columns[at].counts))
        generator, self.hidden = torch.Generator().manual_seed(0), hidden
        ordered = [columns[at] for at in self.order]
        self.predictors = [
            _Predictor(column, [len(other.counts) for other in ordered[:at]], hidden, generator)
            for at, column in enumerate(ordered)
        ]
        self.layers = nn.ModuleList(self.predictors)

    def forward(self, codes: Tensor) -> Tensor:
        """Each row's negative log-likelihood, [batch], from its `codes`, [batch, columns]."""
        losses = []

        def observe(at: int, logits: Tensor) -> Tensor:
            losses.append(
                functional.cross_entropy(logits, codes[:, at], ignore_index=UNKNOWN, reduction="none")
            )
            return codes[:, at]

        self._walk(torch.ones_like(codes[:, :1], dtype=torch.float32), observe)
        return torch.stack(losses, 1).sum(1)

    @torch.no_grad()
    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        """The codes of `count` new rows, [count, columns]. They should be thousands.

        Clipping makes rare codes rarer still, so each column is moved part of the way back to its noised counts.
        """
        priors = {at: predictor.prior for at, predictor in zip(self.order, self.predictors, strict=True)}
        codes = torch.empty(count, len(self.order), dtype=torch.long)

        def draw(at: int, logits: Tensor) -> Tensor:
            shift = torch.zeros_like(priors[at])
            for _ in range(10):
                shift += priors[at] - (logits + shift).softmax(1).mean(0).clamp(min=1e-12).log()
            chances = (logits + _TO_COUNTS * shift).softmax(1)
            codes[:, at] = torch.multinomial(chances, 1, generator=generator)[:, 0]
            return codes[:, at]

        self._walk(torch.ones(count, 1), draw)
        return codes

    def _walk(self, ones: Tensor, choose: Callable[[int, Tensor], Tensor]) -> None:
        """Go through the columns in order. `choose` gives a column's codes, from its place and its logits."""
        seen, summed = ones, ones.expand(-1, self.hidden) * 0
        for at, predictor in zip(self.order, self.predictors, strict=True):
            inputs = seen
            if self.hidden:
                # The absolute value has no linear part, and so adds only what the direct weights cannot learn.
                units = summed.abs() * (_HIDDEN_SCALE / self.hidden**0.5)
                inputs = torch.cat([seen, units - units.mean(1, keepdim=True)], 1)
            logits = functional.linear(inputs, predictor.weight) @ predictor.basis + predictor.prior
            features = functional.embedding(choose(at, logits) - UNKNOWN, predictor.features)
            seen = torch.cat([seen, features], 1)
            if self.hidden:
                summed = summed + functional.linear(features, predictor.to_hidden)

    @torch.no_grad()
    def shrink(self, amount: float) -> None:
        """A step of the group lasso. The weights between two unrelated columns are only noise, and so go to zero."""
        for predictor in self.predictors[1:]:
            sizes, end = predictor.earlier, predictor.weight.shape[1] - self.hidden
            blocks = predictor.weight[:, 1:end]
            squares = torch.segment_reduce(blocks.square().mean(0), "mean", lengths=sizes, unsafe=True)
            blocks *= (1 - amount / squares.sqrt()).clamp(min=0).repeat_interleave(sizes, output_size=end - 1)


class _Predictor(nn.Module):
    """One column's weights. Its inputs are a constant, the features of the `earlier` columns, and the hidden units."""

    basis: Tensor  # [codes, codes]: neighbouring bins share directions, so that trends are learnt first
    earlier: Tensor  # the number of codes of each earlier column
    prior: Tensor  # [codes]
    features: Tensor  # [1 + codes, codes]: centred, and zero for UNKNOWN

    def __init__(self, column: Column, earlier: list[int], hidden: int, generator: torch.Generator) -> None:
        super().__init__()
        shares = functional.normalize(torch.tensor(column.counts, dtype=torch.float32), p=1, dim=0)
        size = len(shares)
        self.weight = nn.Parameter(torch.zeros(size, 1 + sum(earlier) + hidden))
        if hidden:
            self.to_hidden = nn.Parameter(0.5 * torch.randn(hidden, size, generator=generator))
        places = torch.linspace(0, 1, len(column.bins))
        near = torch.exp(-(((places[:, None] - places) / _REACH) ** 2))
        kernel = torch.block_diag(torch.eye(len(column.categories)), near)
        values, vectors = torch.linalg.eigh(_APART * torch.eye(size) + (1 - _APART) * kernel)
        basis = vectors * values.sqrt() @ vectors.T
        # A rare code is seen seldom, and so gets a longer feature.
        features = (torch.eye(size) - shares) * (5 * shares.clamp(min=0.02)) ** -0.25 @ basis
        buffers = {"basis": basis, "prior": shares.log(), "features": functional.pad(features, (0, 0, 1, 0))}
        for name, buffer in (buffers | {"earlier": torch.tensor(earlier, dtype=torch.long)}).items():
            self.register_buffer(name, buffer, persistent=False)
