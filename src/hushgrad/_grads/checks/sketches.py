"""Comparing passes by their losses and a small projection of their gradients."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hushgrad._grads.checks.fixed_randomness import FixedRandomness
from hushgrad._grads.recording.passes import Pass, PassRunner
from hushgrad._grads.records.gradients import WeightedGradients
from hushgrad._precision import full_precision, wide_dtype

# By the coarsest rounding in the pass: the relative tolerances for losses and for gradients. Gradients get
# more, since a batch and a single example round differently and may fall on either side of a ReLU's kink.
_TOLERANCES = ((1e-15, 1e-9, 1e-7), (1e-6, 2e-4, 5e-3), (1e-3, 1e-2, 5e-2), (1.0, 5e-2, 0.15))
# For gradients that were computed in a wider dtype, and rounded for each use of a parameter: by the bytes kept.
_ROUNDED_ONCE = {2: 0.1, 4: 5e-3}
# A gradient that is zero but for rounding is held to this share of the whole gradient's tolerance.
_FLOOR = 0.02
# A taller parameter's rows are folded onto this many.
_SKETCH_ROWS = 65521


@dataclass(frozen=True)
class Sketch:
    """A pass's losses, and each parameter's gradient times a fixed vector: small on any rank."""

    losses: Tensor
    parts: dict[str, Tensor]

    @property
    def size(self) -> float:
        """The length of all parts together; not finite if the example is not."""
        squares = [part.square().sum().cpu() for part in self.parts.values()]
        return float(sum(squares, self.losses.sum().cpu().double() * 0).sqrt())


def sketch(runner: PassRunner, result: Pass, weights: Sequence[float]) -> Sketch:
    """Of the weighted sum of the examples' gradients."""
    parameters, gradients = runner.layout.parameters(), result.gradients()
    device = gradients.losses.device
    used = [(name, own) for name, own in parameters.items() if name in gradients.records]
    # A huge weight belongs to a tiny gradient, which then needs all its digits.
    resolution = 1 / max(1e9, *map(abs, weights))
    weighted = WeightedGradients(gradients, lambda norms: norms.new_tensor([weights]), None, [resolution])
    norms, losses = weighted.settle()
    with full_precision(device):
        parts = {name: _project(weighted, name, parameter, device) for name, parameter in used}
    return Sketch(losses.masked_fill(norms[0].isnan(), torch.nan), parts)


def plain_sketch(runner: PassRunner, result: Pass) -> Sketch:
    """Of a pass under plain autograd, whose one record is the whole batch's gradient."""
    parts = sketch(runner, replace(result, losses=result.losses.new_zeros(1)), [1.0]).parts
    return Sketch(result.losses.cpu().double(), parts)


def _project(gradients: WeightedGradients, name: str, parameter: Tensor, device: torch.device) -> Tensor:
    """The weighted sum as a matrix, times a fixed vector. A table is never built whole."""
    height = len(parameter) if parameter.dim() else 1
    if gradients.has_rows(name, parameter.shape):
        ids, matrix = gradients.take_rows(name)
    else:
        total = torch.empty(parameter.numel(), dtype=wide_dtype(parameter.dtype), device=device)
        gradients.add_to({name: total}, True)
        ids, matrix = torch.arange(height, device=device), total.view(height, parameter.shape[1:].numel())
    direction = torch.arange(1, matrix.shape[1] + 1, dtype=torch.float64).square().sin()
    projected = (matrix @ direction.to(matrix)).double()
    return projected.new_zeros(min(height, _SKETCH_ROWS)).index_add_(0, ids % _SKETCH_ROWS, projected)


def tolerances(randomness: FixedRandomness) -> tuple[float, float]:
    """For losses and for gradients."""
    losses, gradients = next(row[1:] for row in _TOLERANCES if randomness.rounding <= row[0])
    return losses, max([gradients, *(_ROUNDED_ONCE[own.itemsize] for own in randomness.widened)])


def other_gradient(found: Sketch, parts: Sequence[tuple[float, Sketch]], tolerance: float) -> str | None:
    """The first parameter for which `found` is not the weighted sum of the `parts`, which is of length about 1."""
    for name in dict.fromkeys(name for own in (found, *(part for _, part in parts)) for name in own.parts):
        terms = [weight * part.parts[name] for weight, part in parts if weight and name in part.parts]
        error = torch.as_tensor(found.parts.get(name, 0.0) - sum(terms)).norm()
        if not error <= tolerance * (sum(term.norm() for term in terms) + _FLOOR):
            return name
    return None


def same_losses(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    return bool(((found.to(expected) - expected).abs() <= tolerance * (1 + expected.abs())).all())
