"""When lookups run and updates apply: the semi-synchronous schedule. It knows nothing of clipping or noise."""

from hushgrad._embeddings.pipeline.ordinary import SemiSyncPipeline
from hushgrad._embeddings.pipeline.private import PrivatePipeline
from hushgrad._embeddings.pipeline.settings import SemiSync
