"""Per-example gradients for a loop that the user owns: it is recorded on a batch, and replayed on each example alone.

`recording` logs the torch `calls` that the loop makes on its batch. `replay` runs them again in lockstep, with the
`operands` that an example has alone. `model` runs the model between the two replays, and `outputs` joins its results
for the loop, by their `rows`. `batch` leads one batch through all that, and compares each replay with the loop.
"""

from hushgrad._per_example.replay.batch import LoopBatch
from hushgrad._per_example.replay.collated import Collated
from hushgrad._per_example.replay.model import Model
from hushgrad._per_example.replay.recording import as_unknown, holds_data, paused
