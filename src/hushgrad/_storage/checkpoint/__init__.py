"""The stored form of a run: a JSON manifest, and tensors in the format of torch.distributed.checkpoint."""

from hushgrad._storage.checkpoint import manifest
from hushgrad._storage.checkpoint.manifest import CheckpointError, damaged
from hushgrad._storage.checkpoint.runs import (
    checked_stamp,
    matching,
    restored_ledger,
    restored_plan,
    restored_run,
    restored_runs,
    restored_selection,
    restored_stretches,
    stored_plan,
    stored_run,
    stored_runs,
    stored_selection,
)
