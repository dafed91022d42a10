"""Imports of packages that only an optional extra installs."""

import importlib
from types import ModuleType

from packaging.requirements import Requirement
from packaging.version import Version

from hushgrad._core.errors import HushgradError

# As in pyproject.toml. The advice names these, which works wherever hushgrad itself was installed from.
_BESIDES = ("peft>=0.22", "accelerate>=1.3")
_HF = ("transformers>=5.27,<6", *_BESIDES)
PACKAGES = {
    "cuda": ("triton>=3.6",),
    "finetune": (
        *_HF,
        "pyarrow>=15",
        "jinja2>=3.1",
        "filelock>=3.12",
        "matplotlib>=3.8",
        "pillow>=10",
        "scikit-learn>=1.4",
    ),
    "hf": ("transformers>=5.4,<6", *_BESIDES),
    "plot": ("matplotlib>=3.8",),
    "qlora": ("bitsandbytes>=0.49",),
    "tensorboard": ("tensorboard>=2.16",),
    "trl": (*_HF, "trl>=1.20,<1.21"),
}


class MissingExtraError(HushgradError, ImportError):
    """A feature needs a package that is not installed, or not in a version that fits."""


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or say how to install the `extra` that `purpose` needs."""
    package = module.partition(".")[0]
    try:
        importlib.import_module(package)
    except ModuleNotFoundError as error:
        # A package that is there but broken needs its own traceback, and not this advice.
        if error.name != package:
            raise
        wanted = " ".join(f'"{requirement}"' for requirement in PACKAGES[extra])
        raise MissingExtraError(
            f"{purpose} needs {package}, which is not installed. Run: pip install {wanted}",
            name=package,
        ) from None
    return importlib.import_module(module)


def require_version(package: str, *, extra: str, purpose: str) -> None:
    """As `require`, for a package whose private parts are used: it must be of a version that the `extra` declares."""
    found = require(package, extra=extra, purpose=purpose).__version__
    [wanted] = [requirement for requirement in PACKAGES[extra] if Requirement(requirement).name == package]
    if not Requirement(wanted).specifier.contains(Version(found).base_version):
        raise MissingExtraError(
            f'{purpose} needs {wanted}, but {found} is installed. Run: pip install "{wanted}"', name=package
        )
