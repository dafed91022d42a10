"""The reference for every gradient test: a float64 loop over single examples, under plain autograd."""

import copy
import re
import warnings

import torch
from support.paths import paths
from torch.utils.data import default_collate

import hushgrad


def in_float64(value):
    if isinstance(value, torch.Tensor):
        return value.double() if value.is_floating_point() else value
    if isinstance(value, dict):
        return {key: in_float64(item) for key, item in value.items()}
    return type(value)(map(in_float64, value)) if isinstance(value, list | tuple) else value


def example_gradients(model, loss_fn, items, collate_fn=None):
    """For each item, a dict from the name of each trainable parameter to its gradient."""
    model = copy.deepcopy(model).to("cpu", torch.float64)
    if getattr(getattr(model, "config", None), "num_experts_per_tok", None):
        model.set_experts_implementation("eager")  # the grouped product has no float64
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    gradients = []
    for item in items:
        model.zero_grad()
        loss_fn(model, in_float64((collate_fn or default_collate)([item]))).sum().backward()
        gradients.append(
            {
                n: torch.zeros_like(p) if p.grad is None else p.grad.to_dense().clone()
                for n, p in trainable.items()
            }
        )
    return gradients


def norm(gradient):
    return float(torch.cat([part.flatten() for part in gradient.values()]).norm())


def splitting_bound(gradients):
    """A bound that clips some of the examples and leaves some whole."""
    norms = sorted(filter(None, map(norm, gradients)))
    if len(norms) == 1:
        return norms[0] / 2
    bound = (norms[(len(norms) - 1) // 2] + norms[(len(norms) + 1) // 2]) / 2
    assert norms[0] < bound < norms[-1], norms
    return bound


def clipped_sum(gradients, bound):
    weights = [bound / max(bound, norm(gradient)) for gradient in gradients]
    return {name: sum(w * g[name] for w, g in zip(weights, gradients, strict=True)) for name in gradients[0]}


def full_batch_trainer(model, loss_fn, items, bound=1.0, **options):
    """A trainer that takes every item at every step, without noise, and leaves the weights as they are."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    settings = {"batch_size": len(items), "steps": 100, "noise_multiplier": 0.0} | options
    settings.setdefault("clipping", hushgrad.FixedClipping(bound))
    return hushgrad.PrivateTrainer(model, optimizer, items, loss_fn, **settings)


def released_sum(model, batch_size):
    return {
        name: p.grad.to("cpu", torch.float64) * batch_size
        for name, p in model.named_parameters()
        if p.requires_grad
    }


def private_sum(model, loss_fn, items, bound, **options):
    full_batch_trainer(model, loss_fn, items, bound, **options).step()
    return released_sum(model, len(items))


def assert_close(found, expected, tolerance=1e-9):
    """Each tensor is held to `tolerance` of its own size, or of a hundredth of the whole if that is more."""
    assert found.keys() == expected.keys()
    floor = norm(expected) / 100
    for name, wanted in expected.items():
        error = float((found[name].double() - wanted).norm())
        assert error <= tolerance * max(float(wanted.norm()), floor), f"{name}: off by {error:.3g}"


def assert_step_is_exact(
    model,
    loss_fn,
    items,
    *,
    tolerance=1e-9,
    falls_back=None,
    mixes=False,
    any_path=False,
    reference=None,
    reference_loss=None,
    independence="proved",
    runs_eagerly=None,
    **options,
):
    """One noiseless step equals the loop. `falls_back` matches the warning; without it, the fast path ran.

    `mixes` is whether the user is told that the loss on a batch differs; None for either.
    With `compile=True`, `runs_eagerly` matches the notice; without it, a graph ran.
    """
    gradients = example_gradients(
        reference or model, reference_loss or loss_fn, items, options.get("collate_fn")
    )
    bound = splitting_bound(gradients)
    trainer = full_batch_trainer(model, loss_fn, items, bound, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", hushgrad.FallbackWarning)
        warnings.filterwarnings("always", "The step is not compiled")
        result = trainer.step()
    notices = [str(warning.message) for warning in caught if warning.category is hushgrad.FallbackWarning]
    told = [notice for notice in notices if "not the loss as written" in notice]
    notices = [notice for notice in notices if notice not in told]
    assert any_path or mixes is None or len(told) == mixes, told
    eager = [str(warning.message) for warning in caught if "is not compiled" in str(warning.message)]
    assert len(eager) == bool(runs_eagerly) and (runs_eagerly or "") in "".join(eager), eager
    if options.get("compile") and not falls_back:
        assert (paths(trainer).compiled == 0) == bool(runs_eagerly)
    if falls_back:
        assert len(notices) == 1 and re.search(falls_back, notices[0]), notices
    elif options.get("method") != "loop" and not any_path:
        assert trainer.fallback_reason is None, trainer.fallback_reason
        assert paths(trainer).looped == 0
        assert paths(trainer).independence == independence
    assert_close(released_sum(model, len(items)), clipped_sum(gradients, bound), tolerance)
    expected_norms = torch.tensor([norm(gradient) for gradient in gradients], dtype=torch.float64)
    torch.testing.assert_close(
        result.diagnostics.norms, expected_norms, rtol=tolerance, atol=tolerance * bound
    )
    return trainer
