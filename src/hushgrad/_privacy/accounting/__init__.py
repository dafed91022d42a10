"""From a history of steps to ε, and from a target ε to the noise. Nothing here imports torch."""

from hushgrad._privacy.accounting.bounds import (
    MOST_NOISE,
    Bound,
    best_hit_rate,
    best_renyi_order,
    bound,
    renyi_bound,
)
from hushgrad._privacy.accounting.calibration import least_noise, steps_for
from hushgrad._privacy.accounting.history import History, Phase, tally
from hushgrad._privacy.accounting.runs import Spending, total_bound, total_hit_rate
