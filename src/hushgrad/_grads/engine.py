"""For the Opacus front: a whole batch where its examples are proved apart, else one at a time."""

import warnings
from collections.abc import Callable

from hushgrad._errors import FallbackWarning
from hushgrad._grads.causes import Cause
from hushgrad._grads.checks.probe import EXAMPLES, require_meaning_alone
from hushgrad._grads.checks.roads import Roads
from hushgrad._grads.fast_path import AnyPass, FastPath, Miss, Probed
from hushgrad._grads.recording.passes import PassRunner
from hushgrad._grads.recording.tape import Tape

# Batches in a row that the probe cannot vouch for before the user is told.
_PATIENCE = 3


class ProvingEngine:
    """Chooses the path for each call of the model, and tells the user when examples run one at a time."""

    def __init__(self, runner: PassRunner) -> None:
        self._runner, self.roads = runner, Roads(runner, True)
        self._warned: set[Cause] = set()
        self.looped = 0  # micro-batches that ran one example at a time
        self.reset()

    def reset(self) -> None:
        """Forget what the probe found. Freezing or unfreezing a parameter may change its verdict."""
        self.given_up = False
        # The user is told of `latest_cause` only once it has lasted, and it is then the `fallback_reason`.
        self.latest_cause: Cause | None = None
        self.fallback_reason: str | None = None
        self.fast_path, self._misses = FastPath(self._runner, "auto", False), 0
        self.tested: dict[
            str, None
        ] = {}  # what the proof had to test in place of following it, on any process

    @property
    def independence(self) -> str:
        """How it is known that the examples do not act on each other."""
        return "one at a time" if self.fallback_reason else "tested" if self.tested else "proved"

    def begin_step(self) -> None:
        self.roads.begin_step()

    def apply_writes(self) -> None:
        self.roads.apply_writes()

    def count_batch(self) -> None:
        if self.fast_path.count_batch():
            self._forget_proofs()

    def _forget_proofs(self) -> None:
        self.fast_path.forget_proofs()
        self.roads.forget_routes()

    def check_roads(self, examples: Probed) -> None:
        """All processes call it, before the first pass and after those of each micro-batch."""
        ranks, doubts = self._runner.layout.ranks, self.fast_path.doubts
        if ranks.any(self.roads.has_news or not doubts.keys() <= self.tested.keys()):
            if ranks.any(self.roads.has_news):
                self.roads.check(examples.varied_items(EXAMPLES), doubts)
            while doubt := ranks.first(next((own for own in doubts if own not in self.tested), None)):
                self.tested[doubt] = None

    def on_fast_path(
        self, examples: Probed, largest_size: int, run: Callable[[Tape, bool], AnyPass]
    ) -> AnyPass | None:
        """The pass that `run` makes over all the examples, or None if the caller must take them one at a time.

        `run` is told whether to follow the data. No process has more than `largest_size` examples.
        """
        result = None if self.given_up else self.fast_path.verified_pass(examples, largest_size, run)
        if result is None or isinstance(result, Miss):
            self._miss(examples, result)
            return None
        self._misses, self.fallback_reason, self.latest_cause = 0, None, None
        return result

    def _miss(self, examples: Probed, miss: Miss | None) -> None:
        """Prepare for these examples to run one at a time."""
        if not self.looped and not self.fast_path.probes:
            require_meaning_alone(self._runner, examples.varied_items(EXAMPLES))
        if miss:
            self._misses, (self.latest_cause, self.given_up) = self._misses + 1, miss
            if self.given_up or self._misses >= _PATIENCE:
                self._warn(miss.cause)
        self.looped += 1

    def _warn(self, cause: Cause) -> None:
        self.fallback_reason = cause.text
        if cause not in self._warned:
            self._warned.add(cause)
            cost = "slower, and trains on the loss of a batch of one instead of the loss as written"
            cost = cost if cause.is_mixing else "exact but slower"
            warnings.warn(
                f"Examples run one at a time, which is {cost}, because {cause.text}. "
                "hushgrad.verify gives the remedy.",
                FallbackWarning,
                stacklevel=2,
            )
