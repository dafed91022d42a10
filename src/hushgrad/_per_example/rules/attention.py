"""`nn.MultiheadAttention`, whose functional form is made of operations that have rules."""

import torch.nn.functional as F

from hushgrad._per_example.rules.registry import COMPOSITES
from hushgrad._torch.private import opened

COMPOSITES[F.multi_head_attention_forward] = opened(F.multi_head_attention_forward)
