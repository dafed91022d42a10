"""What `verify` returns."""

from collections.abc import Mapping
from dataclasses import dataclass

from hushgrad._per_example import DIFFERS
from hushgrad._tools.verify.noise import NOISE_TOLERANCE


@dataclass(frozen=True)
class ParameterCheck:
    """How one trainable parameter fared in `verify`.

    Attributes:
        method: "ghost", "rows", "ghost + rows" or "dense" on the fast path; else "loop"; or "unused".
        error: of its clipped sum against the loop's, relative to that sum.
        kept_bytes: what a pass over these examples keeps for it until the norms are known. Much of that
            is activations, which several parameters may share.
    """

    method: str
    error: float
    kept_bytes: int


@dataclass(frozen=True, repr=False)
class Verification:
    """The outcome of `verify`. It prints as a table, and is true if `exact`: `assert result and result.fast`.

    Attributes:
        parameters: a `ParameterCheck` for the name of each trainable parameter.
        shift: how far removing the largest example moved the sum, in clipping norms. It must not exceed 1.
        tolerance: the rounding that is allowed for in the errors and the shift, by the model's arithmetic.
        fallback_reason: why examples run one at a time; None on the fast path.
        remedy: how to get onto the fast path.
        tested: the operations of your own that ran on all examples at once, by a rule from `register_rule`.
        examples: how many were given.
        noise: the measured standard deviation of the noise, over the one that is accounted for. It must be 1.
        as_written: whether each example's loss alone, which is what trains, is also its loss in a batch.
    """

    parameters: Mapping[str, ParameterCheck]
    shift: float
    tolerance: float
    fallback_reason: str | None
    remedy: str | None = None
    tested: tuple[str, ...] = ()
    examples: int = 1
    noise: float = 1.0
    as_written: bool = True

    @property
    def kept_bytes(self) -> int:
        """The most that a pass over these examples keeps without `recompute=True`, however the model is sharded."""
        return sum(check.kept_bytes for check in self.parameters.values())

    @property
    def fast(self) -> bool:
        """Whether the examples ran in lockstep."""
        return self.fallback_reason is None

    @property
    def independence(self) -> str:
        """How the examples are kept apart: "proved" by lockstep, "tested" in part, or "one at a time"."""
        return "one at a time" if not self.fast else "tested" if self.tested else "proved"

    @property
    def exact(self) -> bool:
        """Whether every error, and the shift's excess over 1, is within the tolerance, and the noise has its size."""
        errors = [self.shift - 1, *(check.error for check in self.parameters.values())]
        return all(error <= self.tolerance for error in errors) and abs(self.noise - 1) <= NOISE_TOLERANCE

    def __bool__(self) -> bool:
        return self.exact

    def _memory(self) -> str:
        largest = max(check.kept_bytes for check in self.parameters.values())
        return (
            f"A pass keeps up to {_size(self.kept_bytes / self.examples)} for each example, whatever is checkpointed "
            "or sharded. If a micro-batch of that does not fit,\nset recompute=True: it holds a layer at a time (the "
            f"largest has {_size(largest / self.examples)} an example), for about twice the time."
        )

    def __repr__(self) -> str:
        width = max(map(len, [*self.parameters, "parameter"]))
        lines = [f"{'parameter':<{width}}  {'method':<12}  {'error':>7}  {'kept':>12}"]
        lines += [
            f"{name:<{width}}  {check.method:<12}  {check.error:7.0e}  {check.kept_bytes / 1024:8,.1f} KiB"
            for name, check in self.parameters.items()
        ]
        lines.append(f"\nRemoving one example moves the sum by {self.shift:.6f} clipping norms.")
        lines.append(f"The noise has {self.noise:.3f} times the size that is accounted for.")
        lines.append(f"{'Exact' if self.exact else 'NOT EXACT'}, to a tolerance of {self.tolerance:g}.")
        if not self.as_written:
            lines.append(f"NOT AS WRITTEN: {DIFFERS}.")
        if self.fast:
            return "\n".join([*lines, self._memory(), "On the fast path."])
        return "\n".join(
            [*lines, f"One example at a time, because {self.fallback_reason}.", f"Remedy: {self.remedy}"]
        )


def _size(count: float) -> str:
    power = max(1, min(3, (int(count).bit_length() - 1) // 10))
    return f"{count / 1024**power:,.1f} {'KMG'[power - 1]}iB"
