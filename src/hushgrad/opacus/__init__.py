"""Opacus's interface on hushgrad's step: in a program's imports, write `hushgrad.opacus` for `opacus`."""

from hushgrad.opacus._engine import PrivacyEngine
from hushgrad.opacus._module import GradSampleModule
from hushgrad.opacus._paths import add_paths as _add_paths

__all__ = ["GradSampleModule", "PrivacyEngine", "__version__"]
__version__ = "1.6.0"  # of the interface, which is what a program asks about

_add_paths()
