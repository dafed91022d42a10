"""Loops in which the examples act on each other. Each function gives the loss of a model's outputs and the labels."""

import copy
import math
from collections import Counter

import numpy as np
import scipy.stats
import torch
import torch.nn.functional as F
from torch.autograd import Variable

SCRIPTS = torch.jit.CompilationUnit("""
def focal(out, y):
    terms = -out.log_softmax(1).gather(1, y.unsqueeze(1))
    return ((1 - torch.exp(-terms)) ** 2 * terms).mean()

def plain(out, y):
    return torch.ops.aten.cross_entropy_loss(out, y)

def by_the_greatest(out, y):
    return out.square().mean() / y.max()

def by_a_number(out, y):
    return out.square().mean() / float(y.max())

def by_a_branch(out, y):
    return out.square().mean() * (0.1 if bool((y == 2).any()) else 1.0)
""")


def each(out, y):
    return F.cross_entropy(out, y, reduction="none")


class Normalised(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / gradient.norm()


def self_normalised_in_python(out, y):
    loss = F.cross_entropy(out, y)
    return loss * (1 / (loss.item() + 0.1))


def branching(out, y):
    loss = F.cross_entropy(out, y)
    if loss > 5:
        loss = loss / 2
    return loss


def branching_in_python(out, y):
    loss = F.cross_entropy(out, y)
    return loss / 2 if loss.item() > 5 else loss


def twice_if_large(out, y):
    loss = F.cross_entropy(out, y)
    loss.backward(retain_graph=True)
    return loss if loss > 5 else 0 * loss


def class_counts_in_place(out, y):
    counts = torch.zeros(3)
    counts.index_add_(0, y, torch.ones(len(y)))
    return (each(out, y) / counts[y]).mean()


def balanced_in_numpy(out, y):
    weight = torch.tensor(len(y) / np.bincount(y.numpy(), minlength=3), dtype=out.dtype)
    return F.cross_entropy(out, y, weight)


def balanced_in_python(out, y):
    return F.cross_entropy(
        out, y, torch.tensor([2.5 / (1 + (y == kind).sum().item()) for kind in range(3)]).double()
    )


def rescaled_in_math(out, y):
    loss = F.cross_entropy(out, y)
    level = float(loss.detach())
    scale = math.exp(-level) + 0.25
    return scale * loss


def picked_and_counted(out, y):
    terms = each(out, y)[y > 0]
    return terms.sum() / len(terms)


def batch_hard_triplet(out, y):
    distances, same = torch.cdist(out, out), y[:, None] == y
    return F.relu((distances * same).amax(1) - (distances + 1e6 * same).amin(1) + 1).mean()


def in_inference_mode(y):
    with torch.inference_mode():
        cast = y.float()
    return cast.clone()


def unmasked_term(out, y):
    loss = F.cross_entropy(out, y)
    if (y == 2).any():
        loss += out.square().mean()
    return loss


def term_for_an_absent_class(out, y):
    loss = F.cross_entropy(out, y)
    if not (y == 2).any():
        loss += out.square().mean()
    return loss


def mean_of_the_tasks_present(out, y):
    loss, count = 0, 0
    for kind in range(3):
        if (y == kind).any():
            loss = loss + (each(out, y) * (y == kind)).mean()
            count += 1
    share = 1 / count
    return loss * share


def unmasked_or_zero(out, y):
    extra = 0
    if (y == 2).any():
        extra = out.square().mean()
    return F.cross_entropy(out, y) + extra


def one_of_two(out, y):
    first, second = F.cross_entropy(out, y), out.square().mean()
    return first if (y == 2).any() else second


def appended_to_logits(out, y):
    logits = [out]
    if (y == 2).any():
        logits.append(-3 * out)
    return F.cross_entropy(sum(logits), y)


def by_a_length(out, y):
    loss = F.cross_entropy(out, y)
    if len(y[y == 2]) > 0:
        loss = loss * 0.1
    return loss


def by_a_list(out, y):
    weight = 1.0
    if 2 in y.tolist():
        weight = 0.1
    return F.cross_entropy(out, y) * weight


def whole_class_counts(out, y):
    counts = Counter(y.tolist())
    weights = torch.tensor([counts[kind] for kind in range(3)])
    return (each(out, y) / weights[y]).mean()


def counts_for_each(out, y):
    counts = Counter(y.tolist())
    weights = torch.tensor([1 / counts[kind] for kind in y.tolist()])
    return (each(out, y) * weights).mean()


def standardised_in_numpy(out, y):
    targets = y.numpy().astype("float32")
    return F.mse_loss(out[:, 0], torch.from_numpy(targets / targets.std()))


def level_of(y):
    return float(y.max()) + 0.25


def through_a_helper(out, y):
    level = level_of(y)
    return F.cross_entropy(out, y) / level


def replaced_data(out, y):
    y.data = y.roll(1)
    return F.cross_entropy(out, y)


def hooked(hook):
    def loss(out, y):
        out.register_hook(hook)
        return F.cross_entropy(out, y)

    return loss


def share_of_the_rare(y):
    return len(y[y == 2]) / len(y)


def balanced_by_a_helper(out, y):
    share = share_of_the_rare(y)
    return (torch.where(y == 2, 1 - share, share + 0.01) * each(out, y)).mean()


COPIES = {
    "as_tensor": lambda y: torch.as_tensor(y, dtype=torch.float32),
    "tensor": torch.tensor,
    "Variable": Variable,
    "deepcopy": copy.deepcopy,
    "copy": copy.copy,
    "LongTensor": torch.LongTensor,
    "a list of tensors": lambda y: torch.FloatTensor([y.max()]),
    "a list of numbers": lambda y: torch.tensor([label.item() for label in y]),
    "vmap": torch.vmap(torch.abs),
    "inference mode": in_inference_mode,
}

LOSSES = {
    "a pairwise hinge": lambda out, y: (F.relu(1 - out[:, :1] + out[:, 0]) * (y[:, None] > y)).mean(),
    "flooding": lambda out, y: (F.cross_entropy(out, y) - 5).abs(),
    "a clamp": lambda out, y: F.cross_entropy(out, y).clamp(max=5),
    "the worst": lambda out, y: each(out, y).max(),
    "the hardest": lambda out, y: each(out, y).topk(4)[0].sum() / 4,
    "above the median": lambda out, y: (each(out, y) * (each(out, y) > each(out, y).median())).mean(),
    "detached statistics": lambda out, y: F.cross_entropy(out - out.detach().mean(0), y),
    "standardised targets": lambda out, y: F.l1_loss(out[:, 0], y / y.double().std()),
    "a neighbour's label": lambda out, y: F.cross_entropy(out, y.roll(1)),
    "class weights": lambda out, y: F.cross_entropy(out, y, 1 / (1 + y.bincount(minlength=3)).double()),
    "dice": lambda out, y: (out[:, 0].sigmoid() * y).sum() / (out[:, 0].sigmoid().sum() + 1),
    "a mean of picked rows": lambda out, y: each(out, y)[y > 0].mean(),
    "a float": lambda out, y: each(out, y).mean() / float(out.detach().std()),
    "a count as a factor": lambda out, y: each(out, y).mean() * (2.5 / int((y > 0).sum())),
    "a count as a divisor": lambda out, y: each(out, y).sum() / max(1, (y > 0).sum().item()),
    "a count as a length": lambda out, y: each(out, y)[: (y > 0).sum()].sum() / len(y),
    "a root in Python": lambda out, y: each(out, y).mean() / math.sqrt(out.var().item()),
    "a number from NumPy": lambda out, y: each(out, y).mean() / (y.numpy().std() + 1),
    "an option from Python": lambda out, y: F.huber_loss(out[:, 0], y.double(), delta=out.std().item()),
    "a width from Python": lambda out, y: (
        out[:, :1].expand(-1, k := int(y.max()) + 1) * F.one_hot(y, k)
    ).mean(),
    "a label from Python": lambda out, y: F.cross_entropy(out, y, ignore_index=int(y.max())),
    "the greater of two": lambda out, y: max(out[:, 0].mean(), out[:, 1].mean()),
    "the number of classes": lambda out, y: F.cross_entropy(out, y) * 0.3 ** len(y.unique()),
    "a function's backward": lambda out, y: F.cross_entropy(Normalised.apply(out), y),
    "vmap over the classes": lambda out, y: torch.vmap(torch.std, 1)(out).mean(),
    "a statistic in a script": lambda out, y: SCRIPTS.by_the_greatest(out, y),
    "a number in a script": lambda out, y: SCRIPTS.by_a_number(out, y),
    "a branch in a script": lambda out, y: SCRIPTS.by_a_branch(out, y),
    "a statistic in a hook": hooked(lambda g: g / g.abs().max()),
    "a branch in a hook": hooked(lambda g: -g if g[:, 2].min() < 0 else g),
    "a number in a hook": hooked(lambda g: g / g.abs().max().item()),
    "NumPy in a hook": hooked(lambda g: torch.from_numpy(g.numpy() / g.numpy().max())),
    **{
        f"a statistic of a copy by {name}": lambda out, y, copied=copied: (
            F.cross_entropy(out, y) * (1.5 - copied(y).max())
        )
        for name, copied in COPIES.items()
    },
    **{
        loss.__name__: loss
        for loss in (
            *(
                self_normalised_in_python,
                branching,
                branching_in_python,
                twice_if_large,
                class_counts_in_place,
            ),
            *(
                balanced_in_numpy,
                balanced_in_python,
                rescaled_in_math,
                picked_and_counted,
                batch_hard_triplet,
            ),
            *(
                unmasked_term,
                term_for_an_absent_class,
                mean_of_the_tasks_present,
                one_of_two,
                unmasked_or_zero,
            ),
            *(appended_to_logits, by_a_length, by_a_list, whole_class_counts, counts_for_each),
            *(standardised_in_numpy, through_a_helper, replaced_data, balanced_by_a_helper),
        )
    },
}


def scaled_in_place_by_numpy(x):
    values = x.numpy()
    values /= np.abs(values).max()
    return x


# What a loop may do to the inputs.
INPUTS = {
    "a percentile": lambda x: torch.from_numpy(x.numpy() / np.percentile(x.numpy(), 99)),
    "scipy's zscore": lambda x: torch.as_tensor(scipy.stats.zscore(x.numpy())),
    "an array of it": lambda x: torch.tensor(np.asarray(x) / np.ptp(np.asarray(x), axis=0)),
    "DLPack": lambda x: x / np.from_dlpack(x).max(),
    "a maximum": lambda x: x / x.max().item(),
    "a deviation": lambda x: x / x.std(),
    "mixup": lambda x: 0.7 * x + 0.3 * x[torch.randperm(len(x))],
    "every second row": lambda x: torch.cat([-x[::2], x[1::2]])[
        torch.arange(len(x)).remainder(2).argsort().argsort()
    ],
    "a neighbour": lambda x: 0.7 * x + 0.3 * x.roll(1, 0),
    "in place": scaled_in_place_by_numpy,
}
