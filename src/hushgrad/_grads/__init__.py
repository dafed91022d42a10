"""Per-example gradients: their norms and their weighted sum. It knows nothing of privacy.

`lockstep` runs the user's loss on each example's own batch of one. In its passes, `recording` takes each use of a
parameter to one of the `rules`, which leave `records`. For a loop that the user owns, `replay` records it,
and runs it again in lockstep.
"""

from hushgrad._grads.causes import Cause
from hushgrad._grads.checks.fixed_randomness import probing, tolerances
from hushgrad._grads.lockstep.checks import DIFFERS
from hushgrad._grads.lockstep.engine import Engine, Method
from hushgrad._grads.lockstep.level import current as current_pass
from hushgrad._grads.lockstep.passes import Runner
from hushgrad._grads.lockstep.stack import put_together
from hushgrad._grads.recording.out_of_memory import advising_on_sums
from hushgrad._grads.recording.passes import one_loss_each
from hushgrad._grads.records.gradients import ExampleGradients, Part, Weighing, WeightedGradients
