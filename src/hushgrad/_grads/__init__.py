"""Per-example gradients: their norms and their weighted sum. It knows nothing of privacy.

`lockstep` runs the user's loss on each example's own batch of one. In its passes, `recording` takes each use of a
parameter to one of the `rules`, which leave `records`. The Opacus front has `caller` in its place, whose model sees a
whole batch: there `proof` and `checks` decide whether the records may be used.
"""

from hushgrad._grads.causes import Cause
from hushgrad._grads.checks.fixed_randomness import probing
from hushgrad._grads.checks.sketches import tolerances
from hushgrad._grads.lockstep.checks import DIFFERS
from hushgrad._grads.lockstep.engine import Engine, Method
from hushgrad._grads.lockstep.passes import Runner
from hushgrad._grads.recording.out_of_memory import advising_on_sums
from hushgrad._grads.recording.passes import one_loss_each
from hushgrad._grads.records.gradients import ExampleGradients, Part, Weighing, WeightedGradients
