"""Why examples run one at a time, and what the user can do about it."""

import contextlib
import os
import traceback
from enum import StrEnum
from typing import NamedTuple

import torch

_LIBRARIES = (
    os.path.dirname(torch.__file__) + os.sep,
    contextlib.__file__,
    __file__.partition("_per_example")[0],
)


class Remedy(StrEnum):
    """How to get onto the fast path."""

    ADD_RULE = (
        "Write the operation with standard torch functions, freeze the parameter, or add a rule with "
        "hushgrad.register_rule."
    )
    REMOVE_HOOK = "Remove the hook. To mask or scale a gradient, multiply the parameter in the forward pass."
    NO_FREQUENCY = "Set scale_grad_by_freq=False."
    NEW_TENSORS = (
        "In your own backward functions and hooks, return new tensors. Under FSDP2, clone a frozen parameter that "
        "is a layer's input."
    )
    NO_INNER_GRADIENT = "Take no gradient inside loss_fn, or accept the slower path."
    NO_RECOMPUTE = "Let backward functions leave what they saved as it is, or turn recompute off."
    STAY_IN_TORCH = (
        "Keep the batch's values in tensors: use torch.where or a mask in place of a branch, an index or a size that "
        "depends on them. To log the loss, take it from step.diagnostics."
    )
    ONLY_TENSORS = "Let collate_fn return tensors for all that the loss reads, and pad them with a constant."
    REWRITE = (
        "Write that line with masks and standard torch functions, on shapes that do not depend on the values. For a "
        "kernel of your own, add a rule with hushgrad.register_rule."
    )
    KEEP_NOTHING = (
        "Keep no tensor from one pass for the next. To log the loss, take it from step.diagnostics."
    )
    AUTO_METHOD = 'Leave method at "auto".'
    ONE_AXIS = "Apply the parameter once to the whole batch, with the examples along one axis, or freeze it."


class Cause(NamedTuple):
    """`text` completes "Examples run one at a time, because ..."."""

    text: str
    remedy: Remedy


def place_in(frames: traceback.StackSummary) -> str:
    """For a message: the innermost line that is neither torch's nor ours."""
    frame = next((frame for frame in reversed(frames) if not frame.filename.startswith(_LIBRARIES)), None)
    return f" at {os.path.basename(frame.filename)}, line {frame.lineno}" if frame else ""


class Unsupported(Exception):
    """This use of a parameter cannot be recorded. `text` completes "the parameter ..."."""

    def __init__(self, text: str, remedy: Remedy = Remedy.ONE_AXIS) -> None:
        self.text, self.remedy = text, remedy


DIFFERENTIATED = "is differentiated inside the loss", Remedy.NO_INNER_GRADIENT
