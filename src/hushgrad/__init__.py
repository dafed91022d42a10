"""Differentially private training for PyTorch: exact or refused, at the cost of ordinary training."""

import importlib
from typing import TYPE_CHECKING

from hushgrad._core.errors import BudgetExhaustedError, FallbackWarning, HushgradError
from hushgrad._core.version import __version__

if TYPE_CHECKING:
    from hushgrad import accounting, losses
    from hushgrad import hf as hf
    from hushgrad import opacus as opacus
    from hushgrad import trl as trl
    from hushgrad._cli.synthesizing import synthesize
    from hushgrad._data import PerPerson
    from hushgrad._embeddings.pipeline import SemiSync, SemiSyncPipeline
    from hushgrad._embeddings.tables.sharded import ShardedEmbeddingBag
    from hushgrad._optim import FusedAdam
    from hushgrad._per_example.rules.custom import register_rule
    from hushgrad._privacy.clipping import (
        AdaptiveClipping,
        AutomaticClipping,
        FixedClipping,
        PerLayerClipping,
    )
    from hushgrad._privacy.mechanisms import CorrelatedNoise, PrivateLoss
    from hushgrad._tools.audit import audit
    from hushgrad._tools.batch_norm import replace_batch_norm
    from hushgrad._tools.private_mean import private_mean
    from hushgrad._tools.verify import verify
    from hushgrad._training import PrivateTrainer

# Names load on first use, so that the command line answers without importing torch.
_HOMES = {
    "AdaptiveClipping": "_privacy.clipping",
    "AutomaticClipping": "_privacy.clipping",
    "CorrelatedNoise": "_privacy.mechanisms",
    "FixedClipping": "_privacy.clipping",
    "FusedAdam": "_optim",
    "PerLayerClipping": "_privacy.clipping",
    "PerPerson": "_data",
    "PrivateLoss": "_privacy.mechanisms",
    "PrivateTrainer": "_training",
    "SemiSync": "_embeddings.pipeline",
    "SemiSyncPipeline": "_embeddings.pipeline",
    "ShardedEmbeddingBag": "_embeddings.tables.sharded",
    "audit": "_tools.audit",
    "private_mean": "_tools.private_mean",
    "register_rule": "_per_example.rules.custom",
    "replace_batch_norm": "_tools.batch_norm",
    "synthesize": "_cli.synthesizing",
    "verify": "_tools.verify",
}
_MODULES = ("accounting", "hf", "losses", "opacus", "trl")

__all__ = [
    "AdaptiveClipping",
    "AutomaticClipping",
    "BudgetExhaustedError",
    "CorrelatedNoise",
    "FallbackWarning",
    "FixedClipping",
    "FusedAdam",
    "HushgradError",
    "PerLayerClipping",
    "PerPerson",
    "PrivateLoss",
    "PrivateTrainer",
    "SemiSync",
    "SemiSyncPipeline",
    "ShardedEmbeddingBag",
    "__version__",
    "accounting",
    "audit",
    "losses",
    "private_mean",
    "register_rule",
    "replace_batch_norm",
    "synthesize",
    "verify",
]


def __dir__() -> list[str]:
    return list(__all__)


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            return importlib.import_module(f"hushgrad.{name}")
        if name in _HOMES:
            return getattr(importlib.import_module(f"hushgrad.{_HOMES[name]}"), name)
        raise AttributeError(f"module 'hushgrad' has no attribute {name!r}")
