"""Clipping rules: from norms to clip factors, and the sensitivity that results. They know nothing of layers."""

from hushgrad._privacy.clipping.adaptive import AdaptiveClipping
from hushgrad._privacy.clipping.automatic import AutomaticClipping
from hushgrad._privacy.clipping.fixed import FixedClipping
from hushgrad._privacy.clipping.per_layer import PerLayerClipping
from hushgrad._privacy.clipping.rule import Clipping
