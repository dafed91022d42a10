"""Keeping to the budget after a load, which may have undone steps or cut a round of correlated noise short."""

import bisect
import warnings
from dataclasses import replace

from hushgrad._core.errors import SettingError
from hushgrad._privacy.accounting import total_bound
from hushgrad._privacy.mechanisms import Plan
from hushgrad._training.step import Step

# From the plan's noise up to twice that. More would harm the weights more than the steps that are left could help.
_FACTORS = [2 ** (power / 128) for power in range(129)]


def fit_budget(plan: Plan, step: Step) -> Plan:
    """Give the remaining steps the least noise that meets the target, or else end the run where it is."""
    step.mechanism, step.limit = plan.mechanism, plan.steps
    left = step.cost_until(plan.steps)
    target = plan.target_epsilon
    if target is not None and not plan.is_correlated and (undone := step.ledger.abandoned_steps):
        step.limit = max(step.number, plan.steps - undone)
        warnings.warn(
            f"This run has released {undone} steps that this checkpoint lacks. They stay charged, so the budget now "
            f"ends after step {step.limit} of {plan.steps}. To take the whole plan, resume from the newest checkpoint.",
            stacklevel=3,
        )
        return plan
    # A run with earlier ones may have been planned by a release that accounted for them less strictly.
    if target is None or not (plan.is_correlated or plan.earlier) or not left.steps:
        return plan

    def is_enough(factor: float) -> bool:
        rest = left._replace(noise_multiplier=factor * plan.noise_multiplier)
        return (
            total_bound(plan.spendings(step.ledger, [*step.ledger.phases, rest]), plan.delta).epsilon
            <= target
        )

    if is_enough(1.0):
        return plan
    cause = "What is left of the budget does not pay for that"
    if (least := bisect.bisect_left(_FACTORS, True, key=is_enough)) < len(_FACTORS):
        raised = replace(plan, noise_multiplier=_FACTORS[least] * plan.noise_multiplier)
        try:
            step.share_noise(raised.noise_multiplier)
        except SettingError:
            cause = "The noise that would pay for that is too much for count_noise_std"
        else:
            step.mechanism = raised.mechanism
            return raised
    step.limit = step.number
    need = "With its earlier runs, the rest of this one needs more noise than it had"
    advice = ""
    if plan.is_correlated:
        need = "A resumed run has a new key, so its correlated noise must begin a new round"
        advice = f" Checkpoints that are a multiple of {plan.groups} steps apart cut no round short."
    warnings.warn(
        f"{need}. {cause}, so the run ends here, after {step.number} of {plan.steps} steps. To go on, give this "
        f"checkpoint as earlier= to a trainer with a larger epsilon.{advice}",
        stacklevel=3,
    )
    return plan
