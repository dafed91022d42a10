"""One process, DDP and FSDP2: the only code that reduces gradients. It knows nothing of clipping."""

from hushgrad._distributed.fsdp import sharded_modules
from hushgrad._distributed.ranks import Ranks
from hushgrad._distributed.strategy import ParallelStrategy
