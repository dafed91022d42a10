"""Opacus's Poisson samplers, for a DataLoader's `batch_sampler`."""

from hushgrad.opacus._uniform_sampler import (
    DistributedUniformWithReplacementSampler,
    UniformWithReplacementSampler,
)

__all__ = ["DistributedUniformWithReplacementSampler", "UniformWithReplacementSampler"]
