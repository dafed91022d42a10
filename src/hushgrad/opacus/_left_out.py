"""What hushgrad leaves out of Opacus's interface, each with the reason and what to use instead."""

from collections.abc import Iterable

from hushgrad._core.errors import SettingError

BY_HAND = (
    "Parts that are put together by hand cannot know that each step has one fresh Poisson sample and is charged, so "
    "no ε would hold. Call PrivacyEngine.make_private, whose arguments choose the clipping and the mode."
)
TENSOR_PARALLEL = (
    "With tensor parallelism no process holds an example's whole gradient, and hushgrad cannot bound its norm. Shard "
    "the model with FSDP2Wrapper, and call PrivacyEngine.make_private."
)
NO_GRAD_SAMPLE = (
    "hushgrad neither hands out nor takes in single examples' gradients: it could not prove that each holds one "
    "example alone. Call PrivacyEngine.make_private and loss.backward(). hushgrad.verify checks the gradients, and "
    "hushgrad.register_rule adds an operation to the fast path."
)
_LOADING = (
    "The loader that make_private returns draws its samples with a secret key, and pads and splits them itself. Use "
    "DPDataLoader or BatchMemoryManager, and noise_generator= for a run that repeats."
)
_STEP_BY_HAND = (
    "hushgrad leaves out the classes for building a step by hand, since no ε would hold for one. Call "
    "PrivacyEngine.make_private, whose arguments choose the clipping and the mode."
)
# By module, what the error for a missing name says. A submodule without an entry has its parent's.
MODULES = {
    "": _STEP_BY_HAND,
    "accountants": (
        "hushgrad leaves out the Gaussian accountant, whose ε can be too low, and the accountants' internals. Use "
        "PRVAccountant or RDPAccountant, and assign to its history."
    ),
    "data_loader": f"hushgrad leaves out the loader's helpers. {_LOADING}",
    "distributed": (
        "hushgrad leaves out averaging gradients by hand, since the private step reduces them after it has clipped. "
        "Call PrivacyEngine.make_private."
    ),
    "grad_sample": (
        "hushgrad leaves out the samplers, the wrapper for each mode, and tensor parallelism. Call "
        "PrivacyEngine.make_private, and shard a large model with FSDP2Wrapper."
    ),
    "layers": "hushgrad leaves out the cells and helpers. Use torch's, such as nn.LSTMCell, which train as they are.",
    "schedulers": "hushgrad leaves out the schedulers' base classes. Use LambdaNoise or LambdaGradClip.",
    "utils": (
        "hushgrad leaves out the helpers for per-example gradients and for building a step by hand. Call "
        "PrivacyEngine.make_private, and check its gradients with hushgrad.verify."
    ),
    "utils.batch_memory_manager": f"hushgrad leaves out the splitting sampler. {_LOADING}",
    "validators": "hushgrad leaves out the check and the fix for each layer. Use ModuleValidator.validate and fix.",
}
# The attributes that are left out of the module and the optimizer that `make_private` returns.
ATTRIBUTES = {
    **dict.fromkeys(("grad_samples", "del_grad_sample", "set_grad_sample_to_none"), NO_GRAD_SAMPLE),
    **dict.fromkeys(("pre_step", "clip_and_accumulate", "add_noise", "scale_grad", "add_hooks"), BY_HAND),
    **dict.fromkeys(("forbid_grad_accumulation", "allow_grad_accumulation", "generator"), _LOADING),
}
_PRECISION = "hushgrad chooses the precision itself: ε is an upper bound, and a target is met within 1%."
_ARGUMENTS = {
    **dict.fromkeys(("epsilon_tolerance", "eps_error", "delta_error"), _PRECISION),
    "alphas": "The noise is calibrated over a fixed set of orders; get_privacy_spent takes your own.",
    "force_functorch": "Every layer's gradient is derived in one way.",
}


def refuse_arguments(names: Iterable[str]) -> None:
    """Raise a SettingError for the first of these unsupported arguments, if there is any."""
    for name in names:
        reason = _ARGUMENTS.get(name, "Nothing here would read it.")
        raise SettingError(f"The argument {name} is not supported. {reason} Leave it out.")
