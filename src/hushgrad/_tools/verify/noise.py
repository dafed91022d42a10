"""The size of the noise that a step really adds."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from hushgrad._kernels import Noise
from hushgrad._optim import FusedAdam
from hushgrad._training import PlainUpdate

# With this many draws, right noise misses the tolerance less than once in 10¹² times.
_DRAWS, NOISE_TOLERANCE = 1 << 18, 0.01


def measured_noise(noises: Mapping[tuple[torch.device, torch.dtype], Noise], expected_std: float) -> float:
    """The measured deviation over `expected_std`: of all kinds of sum and both kinds of update, the worst."""
    ratios = torch.stack(
        [
            _released(torch.zeros(_DRAWS, device=device, dtype=dtype), noise, fused).double().cpu().std()
            for (device, dtype), noise in noises.items()
            for fused in (False, True)
        ]
    ).div(expected_std)
    return float(ratios[(ratios - 1).abs().argmax()])


def _released(zeros: Tensor, noise: Noise, fused: bool) -> Tensor:
    """The gradient that an optimizer gets for a sum of zeros. Without decay, Adam's first moment is just that."""
    parameter = nn.Parameter(zeros.clone())
    optimizer = FusedAdam([parameter], betas=(0.0, 0.0)) if fused else torch.optim.SGD([parameter], lr=1.0)
    PlainUpdate(optimizer, {"zeros": parameter}).apply({parameter: (zeros, noise)})
    return optimizer.state[parameter]["exp_avg"] if fused else parameter.detach()
