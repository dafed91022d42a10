"""The engine whose clipping norm follows a quantile of the gradients' norms."""

from hushgrad.opacus.utils.adaptive_clipping.adaptive_clipping_utils import PrivacyEngineAdaptiveClipping

__all__ = ["PrivacyEngineAdaptiveClipping"]
