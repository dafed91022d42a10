"""Charts of a figure over the steps of a run."""

import math
import statistics
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path

from hushgrad._core.errors import SettingError
from hushgrad._core.extras import require

Curve = tuple[Sequence[int], Sequence[float]]


def check_destination(path: Path) -> None:
    """Refuse early, before the curves are computed, what `plot_over_steps` could not write."""
    require("matplotlib", extra="plot", purpose="Plotting")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise SettingError(f"Cannot tell a plot's format from {path}. End the name in .png, .svg or .pdf.")
    if not path.parent.is_dir():
        raise SettingError(f"Cannot write {path}: there is no folder {path.parent}. Create it first.")


def spread_steps(total: int, count: int = 24) -> list[int]:
    """Return steps from 0 to `total`, closer together near 0, where ε bends most."""
    return sorted({-(-total * point**2 // count**2) for point in range(count + 1)})


def averaged(values: Sequence[float], count: int = 100) -> Curve:
    """Return the means of at most `count` runs of steps, each at its last step. `values` has one for each step."""
    ends = sorted({-(-len(values) * point // count) for point in range(count + 1)})
    return ends[1:], [statistics.fmean(values[start:end]) for start, end in pairwise(ends)]


def plot_over_steps(path: Path, curves: Mapping[str, Curve], *, title: str) -> None:
    """Write one panel for each of `curves`, which maps an axis label to (steps, values)."""
    check_destination(path)
    for label, (_, values) in curves.items():
        if not all(map(math.isfinite, values)):
            raise SettingError(f"Cannot plot {label}: it is infinite. Add noise, or leave out the plot.")
    # A bare Figure needs no display, and leaves the user's pyplot state alone.
    figures = require("matplotlib.figure", extra="plot", purpose="Plotting")
    figure = figures.Figure(figsize=(7, 1.2 + 2.8 * len(curves)), dpi=150, layout="constrained")
    panels = figure.subplots(len(curves), sharex=True, squeeze=False)[:, 0]
    for panel, (label, (steps, values)) in zip(panels, curves.items(), strict=True):
        panel.plot(steps, values)
        least, most = min([0, *values]), max([0, *values])  # a noised loss can be negative
        panel.set(ylabel=label, xlim=(0, None), ylim=(1.08 * least, 1.08 * most or 1))
        panel.xaxis.get_major_locator().set_params(integer=True)
        panel.grid(alpha=0.3)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_title(title, fontsize="medium")
    figure.align_ylabels()
    panels[-1].set_xlabel("steps")
    try:
        figure.savefig(path)
    except OSError as error:
        raise SettingError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None
