"""What `loss_fn` must return."""

from torch import Tensor

from hushgrad._core.errors import HushgradError


def one_loss_each(result: object, batch: int) -> Tensor:
    if not isinstance(result, Tensor) or not result.is_floating_point():
        kind = f"a {result.dtype} tensor" if isinstance(result, Tensor) else f"a {type(result).__name__}"
        raise HushgradError(
            f"loss_fn returned {kind}. Return a floating-point tensor with one loss per example."
        )
    if result.numel() != batch or (batch > 1 and result.shape[0] != batch):
        remedy = (
            'Use reduction="none", and compute the loss from the logits instead of passing labels= to the model'
            if result.numel() == 1
            else "Reduce each example's own tokens or outputs to one number"
        )
        raise HushgradError(
            f"loss_fn returned shape {list(result.shape)} for a batch of {batch}, but clipping needs one loss "
            f"per example, shape [{batch}]. {remedy}; hushgrad.losses does so for token labels."
        )
    if batch > 1 and not result.requires_grad:
        raise HushgradError(
            "The loss does not depend on any trainable parameter. Compute it from the model's output, "
            "without detach() or torch.no_grad()."
        )
    return result.reshape(batch)
