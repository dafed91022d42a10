"""`PrivacyEngineAdaptiveClipping`."""

from hushgrad._core.errors import SettingError
from hushgrad.opacus._engine import PrivacyEngine

__all__ = ["PrivacyEngineAdaptiveClipping"]


class PrivacyEngineAdaptiveClipping(PrivacyEngine):
    """A `PrivacyEngine` with `clipping="adaptive"`, in any `grad_sample_mode`."""

    def _clipping(self, asked: str) -> str:
        if asked not in ("flat", "adaptive"):
            raise SettingError(f"clipping={asked!r} cannot be adaptive. Drop it, or use PrivacyEngine.")
        return "adaptive"
