"""Opacus's longer module paths, such as `validators.errors`, as aliases of the modules here."""

import importlib
import pkgutil
import sys
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType

from hushgrad.opacus._left_out import MODULES

_ROOT = __name__.rpartition(".")[0]
_CLASS_PREFIXES = ("AdaClip", "Distributed", "DP", "FSDP", "Gaussian", "GradSample", "SimpleDistributed")
# By module, the paths below it that have the same names.
_BELOW = {
    "": "privacy_engine version",
    "accountants": """accountant gdp prv rdp registry analysis analysis.gdp analysis.rdp analysis.prv
        analysis.prv.compose analysis.prv.domain analysis.prv.prvs""",
    "grad_sample": """conv dp_multihead_attention dp_rnn embedding embedding_norm_sample functorch grad_sample_module
        grad_sample_module_fast_gradient_clipping grad_sample_module_fast_gradient_clipping_fsdp
        grad_sample_module_fast_gradient_clipping_tp group_norm gsm_base gsm_exp_weights gsm_no_op instance_norm
        layer_norm linear rms_norm utils""",
    "layers": "dp_multihead_attention dp_rnn param_rename",
    "optimizers": """adaclipoptimizer ddp_perlayeroptimizer ddpoptimizer ddpoptimizer_fast_gradient_clipping
        fsdpoptimizer_fast_gradient_clipping optimizer optimizer_fast_gradient_clipping perlayeroptimizer utils""",
    "schedulers": "grad_clip_scheduler noise_scheduler",
    "utils": "fast_gradient_clipping_utils packed_sequences per_sample_gradients_utils tensor_utils",
    "validators": "batch_norm errors gru instance_norm lstm module_validator multihead_attention utils",
}


def add_paths() -> None:
    """Import every public module, add the longer paths, and make each explain the names that it lacks."""
    found = pkgutil.walk_packages(sys.modules[_ROOT].__path__, f"{_ROOT}.")
    for name in [_ROOT, *(entry.name for entry in found if "._" not in entry.name)]:
        module = importlib.import_module(name)
        vars(module)["__getattr__"] = partial(_look_up, module)
    for path, below in _BELOW.items():
        module = sys.modules[f"{_ROOT}.{path}".rstrip(".")]
        for name in (f"{module.__name__}.{rest}" for rest in below.split()):
            alias = sys.modules[name] = module_from_spec(ModuleSpec(name, None))
            vars(alias)["__getattr__"] = partial(_look_up, module)
            parent, _, child = name.rpartition(".")
            setattr(sys.modules[parent], child, alias)


def _look_up(module: ModuleType, name: str) -> object:
    """Return `module`'s `name`, or raise an error that says what is left out of it."""
    if name.startswith("__") and name not in ("__all__", "__version__"):
        raise AttributeError(name)
    if name in vars(module):
        return vars(module)[name]
    path = module.__name__.removeprefix(_ROOT).lstrip(".")
    while path not in MODULES:
        path = path.rpartition(".")[0]
    # `from x import y` drops an AttributeError's message, while hasattr and pickle fail on any other error.
    error = ImportError if name.startswith(_CLASS_PREFIXES) else AttributeError
    raise error(f"{module.__name__} has no {name}. {MODULES[path]}")
