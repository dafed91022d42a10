"""A progress bar that shows the ε spent, and the noised loss if there is one."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable

from tqdm.auto import tqdm

from hushgrad._training.results import StepResult

# The accountant may take this share of the time.
_SHARE = 0.01
# The loss that is shown is the mean over this many steps.
_SMOOTHING = 20


def run_with_bar(
    steps: Iterable[StepResult], taken: int, total: int, epsilon_after: Callable[[int], float]
) -> None:
    """Exhaust `steps`. To ask seldom and never show too little, ε is computed for a step that lies ahead."""
    started, first, covered, cost = time.perf_counter(), taken, taken, 0.1
    spent = ""
    losses = deque[float](maxlen=_SMOOTHING)
    with tqdm(total=total, initial=taken, unit="step") as bar:
        for step in steps:
            taken += 1
            if taken > covered:
                now = time.perf_counter()
                covered = min(total, taken + int(cost / _SHARE * (taken - first) / (now - started)))
                spent = f"ε ≤ {epsilon_after(covered):.3f}"
                cost = time.perf_counter() - now
            if step.loss is not None:
                losses.append(step.loss)
            loss = f", loss ≈ {statistics.fmean(losses):.3g}" if losses else ""
            bar.set_postfix_str(spent + loss, refresh=False)
            bar.update()
