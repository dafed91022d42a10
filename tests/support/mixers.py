"""Operations on activations [batch, tokens, width] that keep the shape. Many mix only for some values."""

import torch
import torch.nn.functional as F


def hooked(change):
    def run(x):
        x = x.clone()
        if x.requires_grad:
            x.register_hook(lambda gradient: None if gradient is None else change(gradient))
        return x

    return run


def through_a_view(x):
    x = x.clone()
    x.mT[:, 0].clamp_(max=x.detach().max() + 1)
    return x


def through_a_buffer(x):
    kept = torch.zeros_like(x[0])
    kept += x.detach().amax(0)
    return x.minimum(kept + 1)


def picked(x, change):
    """The rows that a mask picks go back to their places."""
    result, mask = x.clone(), x[..., 0] > 0
    result[mask] = change(x[mask])
    return result


def counted(x):
    classes = (x[:, 0, 0] > 1e3).long()
    return x * (torch.bincount(classes, minlength=2)[classes] > 0)[:, None, None]


def with_rare_branch(x):
    return x / 2 if x.detach().abs().max().item() > 1e3 else x


def classes(x):
    """All the same, in the tests' examples."""
    return (x.detach()[:, 0, 0] > 1e3).long()


def mean_over_tasks(x):
    masks = [classes(x)[:, None, None] == task for task in range(3)]
    return torch.stack([x * mask for mask in masks if mask.any()]).mean(0)


def balanced(x):
    labels = classes(x).tolist()
    return x * x.new_tensor([len(labels) / labels.count(one) for one in labels])[:, None, None]


def in_inference_mode(x):
    with torch.inference_mode():
        top = x.detach().mT.reshape(len(x), -1).double().max().clamp(min=1e3)
    return x * (top.clone() > 0)


def rare_task(x):
    result = x.clone()
    if (mask := classes(x) == 1).any():
        result[mask] = x[classes(x) == 1].sin()
    return result


def one_row(x):
    result, mask = x.clone(), torch.arange(len(x)) + classes(x) == 0
    result[mask] = x[mask] * 1
    return result


MIXERS = {
    "a maximum that no value reaches": lambda x: x / x.detach().abs().max().clamp(min=1e3) * 1e3,
    "a share below any rounding": lambda x: x + 1e-30 * x.mean(0),
    "a quantile": lambda x: x.minimum(x.detach().float().quantile(0.99).to(x.dtype) + 1e3),
    "a rank": lambda x: x * (x[:, 0, 0].argsort().argsort() < 64)[:, None, None],
    "a count": counted,
    "the largest few": lambda x: x.clamp(min=x.detach().flatten().topk(1, largest=False).values - 1),
    "a running sum": lambda x: x + x.detach().cumsum(0).sub(1e3).relu(),
    "a softmax": lambda x: x + 0 * x.softmax(0),
    "a product": lambda x: x + (x.flatten(1) @ x.flatten(1).T).sub(1e4).relu().sum(1)[:, None, None],
    "the first example": lambda x: x + (x[:1] > 1e3),
    "a neighbour": lambda x: x + (x.roll(1, 0) > 1e3),
    "attention over the batch": lambda x: (
        x + 0 * F.scaled_dot_product_attention(*[x.transpose(0, 1)[None]] * 3)[0].transpose(0, 1)
    ),
    "a norm over the batch": lambda x: x + 0 * F.layer_norm(x, x.shape),
    "an index made from data": lambda x: x + 0 * x[(x[:, 0, 0] > 1e3).long()],
    "a write through a view": through_a_view,
    "a write into a shared tensor": through_a_buffer,
    "picked rows together": lambda x: picked(x, lambda rows: rows + rows.sum(0).sub(1e3).relu()),
    "a Python number": lambda x: x.clamp(max=float(x.detach().max()) + 1),
    "a Python list": lambda x: x.clamp(max=max(x.detach().flatten().tolist()) + 1),
    "NumPy": lambda x: x.minimum(torch.tensor(x.detach().double().numpy().max() + 1).to(x.dtype)),
    "a rare branch": with_rare_branch,
    "a mean over the tasks that are present": mean_over_tasks,
    "a branch as a number": lambda x: x * float(x.isfinite().all()),
    "the number of classes": lambda x: x / len(classes(x).unique()),
    "the number of picked rows, as a list": lambda x: x / (1 + len(x[classes(x) > 0].tolist())),
    "class weights from Python": balanced,
    "an old constructor": lambda x: x / torch.FloatTensor([1 + classes(x).sum()]).to(x.dtype),
    "a split at a computed place": lambda x: x.tensor_split(9 + classes(x).max()[None], 1)[0],
    "inference mode": in_inference_mode,
    "a branch in the backward pass": hooked(lambda g: g if g.isfinite().all() else torch.zeros_like(g)),
    "a list in the backward pass": hooked(lambda g: g / max(1, *(g / 1e4).flatten().tolist())),
    "the gradient's norm": hooked(lambda g: g / (g.norm() / 1e4).clamp(min=1)),
    "the gradient's maximum": hooked(lambda g: g.minimum(g.max())),
}

# Their twins, which stay within each example.
HONEST = {
    "a maximum": lambda x: x / x.detach().abs().amax((1, 2), keepdim=True).clamp(min=1),
    "a rank": lambda x: x * (x.argsort(1).argsort(1) + 1),
    "the largest few": lambda x: x.scatter(1, x.topk(1, 1).indices, 0.5) + x,
    "a running sum": lambda x: x.cumsum(1),
    "a product": lambda x: x @ (x.mT @ x).softmax(-1),
    "a neighbour": lambda x: x + x.roll(1, 1),
    "rolled and rolled back": lambda x: x.roll(1, 0).sin().roll(-1, 0),
    "an index made from data": lambda x: x + x[torch.arange(len(x)), x[..., 0].argmax(1)][:, None],
    "split and joined": lambda x: torch.cat([pair.sin() for pair in x.split(2)]),
    "one by one": lambda x: torch.stack([row / (1 + row.square().sum()) for row in x]),
    "picked rows": lambda x: picked(x, torch.sin),
    "one picked row": one_row,
    "a task that is skipped where no example has it": rare_task,
    "a norm": lambda x: F.normalize(x, dim=-1) + x.std(1, keepdim=True).add(1).log_(),
    "a check in the backward pass": hooked(lambda g: g if g.isfinite().all() else 1 / 0),
    "a check that raises": lambda x: x if x.isfinite().all() else 1 / 0,
    "a gradient's own norm": hooked(lambda g: g / g.square().sum((1, 2), keepdim=True).sqrt().clamp(min=1)),
}
