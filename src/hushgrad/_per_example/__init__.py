"""Per-example gradients: their norms and their weighted sum. It knows nothing of privacy.

`lockstep` runs the user's loss on each example's own batch of one, and `engine` decides which passes to run. A pass
takes each use of a parameter to one of the `rules`, which keeps the `factors` of its gradient on the `tape`.
`guards` undo what a pass writes to the model. For a loop that the user owns, `replay` records it, and runs it again
in lockstep.
"""

from hushgrad._per_example.causes import Cause
from hushgrad._per_example.engine import Engine, Method
from hushgrad._per_example.factors.gradients import (
    ClippedGradients,
    Clipper,
    ExampleGradients,
    MicroBatchGradients,
)
from hushgrad._per_example.factors.held import HeldSums
from hushgrad._per_example.guards.fixed_randomness import probing, tolerances
from hushgrad._per_example.lockstep.checks import DIFFERS
from hushgrad._per_example.lockstep.level import current as current_pass
from hushgrad._per_example.lockstep.passes import Runner
from hushgrad._per_example.losses import one_loss_each
from hushgrad._per_example.out_of_memory import advising_on_sums
