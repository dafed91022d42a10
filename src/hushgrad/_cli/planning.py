"""`hushgrad epsilon` and `hushgrad calibrate`."""

import argparse
import json
import math
import sys
from pathlib import Path
from typing import Any

from hushgrad._cli.arguments import LARGEST_COUNT, add_command, count
from hushgrad._core import plots
from hushgrad._core.errors import SettingError, check_number
from hushgrad._core.rounding import for_json, round_up
from hushgrad._privacy.accounting import bound, steps_for
from hushgrad._privacy.mechanisms import Choice, CorrelatedNoise, Plan, variance_factor
from hushgrad._storage.report import CAUTIONS

_JSON_FORMAT = 1


def add_commands(commands: Any) -> None:
    for name, summary, given, meaning in (
        (
            "epsilon",
            "the epsilon that a run spends",
            "--noise-multiplier",
            "the noise's standard deviation over the clipping norm",
        ),
        ("calibrate", "the noise multiplier that meets a target", "--epsilon", "the most the run may spend"),
    ):
        command = add_command(commands, name, summary, f"Print {summary}.")
        command.set_defaults(run=_plan, noise_multiplier=None, epsilon=None)
        command.add_argument(given, type=float, required=True, metavar="X", help=meaning)
        _add_plan_arguments(command)


def _add_plan_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--dataset-size", type=count, required=True, metavar="N", help="the number of examples")
    add("--batch-size", type=count, required=True, metavar="B", help="expected, over all processes")
    length = command.add_mutually_exclusive_group(required=True)
    length.add_argument("--epochs", type=float, metavar="E", help="gives E * N / B steps, rounded up")
    length.add_argument("--steps", type=count, metavar="T", help="the number of optimizer steps")
    add("--delta", type=float, required=True, metavar="D", help="well below 1 / N")
    add(
        "--mechanism", choices=("independent", "correlated"), help="the kind of noise; independent by default"
    )
    add("--groups", type=count, metavar="G", help="for correlated noise; by default chosen from the plan")
    add("--decay", type=float, metavar="L", help="for correlated noise; by default chosen from the plan")
    add("--json", action="store_true", help="print one JSON object, unrounded")
    add("--plot", type=Path, metavar="FILE", help="draw epsilon over the steps in a .png, .svg or .pdf")


def _plan(args: argparse.Namespace) -> None:
    """Answer `epsilon` or `calibrate`: they differ only in whether the noise is given."""
    size, batch = args.dataset_size, args.batch_size
    if batch > size:
        raise SettingError(f"--batch-size {batch} is above --dataset-size {size}. Give at most {size}.")
    delta = check_number("--delta", args.delta, high=1.0)
    steps = args.steps or steps_for(check_number("--epochs", args.epochs), size, batch)
    if steps > LARGEST_COUNT:
        raise SettingError(f"--epochs {args.epochs:g} comes to more than 1e15 steps. Give fewer.")
    if args.mechanism != "correlated" and (args.groups, args.decay) != (None, None):
        raise SettingError("--groups and --decay are for correlated noise. Add --mechanism correlated.")
    if args.plot:
        plots.check_destination(args.plot)

    target = None if args.epsilon is None else check_number("--epsilon", args.epsilon)
    sigma = 0.0 if target else check_number("--noise-multiplier", args.noise_multiplier, closed=True)
    choice, groups, decay = Choice(size, batch, steps, delta), 1, 0.0
    if args.mechanism == "correlated":
        groups, decay = choice.settle(CorrelatedNoise(args.groups, args.decay), target, sigma)
    sigma = choice.sigma(groups, target) if target else sigma
    shown = round_up(sigma) if target else f"{sigma:.12g}"
    plan = Plan(size, batch, steps, sigma, delta, target, groups=groups, decay=decay)
    mechanism = plan.mechanism
    _, rate, rounds = cost = mechanism.cost(steps)
    epsilon, accountant = bound([cost], delta)

    if args.plot:
        points = plots.spread_steps(steps)
        curve = points, [bound([mechanism.cost(point)], delta).epsilon for point in points]
        title = f"Noise multiplier {shown}, batches of {batch:,} from {size:,} examples"
        plots.plot_over_steps(args.plot, {f"ε at δ = {delta:g}": curve}, title=title)
    if delta >= 1 / size:
        print(
            f"hushgrad: warning: --delta {delta:g} is not below 1 / --dataset-size, so it would allow "
            f"publishing whole examples. Choose one well below {1 / size:.2g}.",
            file=sys.stderr,
        )
    answer = {
        "epsilon": for_json(epsilon),
        "delta": delta,
        "noise_multiplier": sigma,
        "sample_rate": rate,
        "steps": steps,
        "accountant": accountant,
    }
    shown_as = {"epsilon": round_up(epsilon), "noise_multiplier": shown, "sample_rate": f"{rate:.6g}"}
    if args.mechanism == "correlated":
        scale, error = (
            sigma * math.sqrt(variance_factor(groups, decay)),
            choice.relative_error(groups, decay, sigma),
        )
        answer |= {
            "groups": groups,
            "decay": decay,
            "rounds": rounds,
            "noise_scale": scale,
            "relative_error": error,
        }
        shown_as |= {"noise_scale": f"{scale:.5g}", "relative_error": _gain(error)}
        if plan.is_correlated:
            print(f"hushgrad: note: {CAUTIONS['correlated_noise'].replace('ε', 'epsilon')}", file=sys.stderr)
    if args.json:
        print(json.dumps({"format": _JSON_FORMAT, **answer}))
        return
    for name, value in (answer | shown_as).items():
        print(f"{name.replace('_', ' '):<18}{value}")


def _gain(error: float | None) -> str:
    if error is None:
        return "not known at this epsilon"
    verdict = "no gain" if round(error, 2) == 1 else "a gain" if error < 1 else "worse"
    return f"{error:.2f} of independent noise's at the same epsilon: {verdict}"
