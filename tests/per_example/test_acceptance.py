"""One added item moves the sum by at most C, or the run is refused before that step is released.

That holds whatever the model, the loss, the collator or the dataset does across examples, from whichever step on,
under the trainer and in an Opacus loop.
"""

import contextlib
import enum
import random
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import collators, loops
from support.mixers import MIXERS
from support.modules import Net, floats, wavy_loss
from support.oracle import full_batch_trainer, norm, released_sum
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate

import hushgrad
from hushgrad.opacus import PrivacyEngine
from hushgrad.opacus.utils.batch_memory_manager import wrap_data_loader

BOUND, STEPS = 0.01, 3
every_start = pytest.mark.parametrize("start", [0, 2], ids=["from the start", "late"])


class Loop:
    """An Opacus program, with as much of a trainer's interface as these tests use."""

    def __init__(
        self, model, loss_fn, dataset, bound, seed, collate_fn=default_collate, micro_batch_size=None
    ):
        self.engine, self.loss_fn = PrivacyEngine(), loss_fn
        self.model, self.optimizer, self.loader = self.engine.make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), lr=0.0),
            data_loader=DataLoader(dataset, len(dataset), collate_fn=collate_fn),
            noise_multiplier=0.0,
            noise_generator=torch.Generator().manual_seed(seed),
            max_grad_norm=bound,
        )
        if micro_batch_size:
            self.loader = wrap_data_loader(
                data_loader=self.loader, max_batch_size=micro_batch_size, optimizer=self.optimizer
            )

    def step(self):
        for batch in self.loader:
            self.loss_fn(self.model, batch).mean().backward()
            self.optimizer.step()

    @property
    def steps_taken(self):
        return sum(steps for *_, steps in self.engine.accountant.history)


both_fronts = pytest.mark.parametrize("front", [full_batch_trainer, Loop], ids=["trainer", "loop"])


def sums(front, program, items, start, **options):
    """Each released sum, until the run ends or is refused. `program` is told whether its mixing is on."""
    torch.manual_seed(0)
    clock, step, trainer = {"on": False}, 0, None
    model, loss_fn, more = program(lambda: clock["on"])
    dataset = more.pop("dataset", lambda items: items)(items)
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(hushgrad.HushgradError):
        trainer = front(model, loss_fn, dataset, BOUND, seed=0, **more, **options)
        for step in range(STEPS):
            clock["on"] = step >= start
            trainer.step()
            yield released_sum(model, len(items))
    assert trainer is None or trainer.steps_taken in (step, STEPS)


def steps_within_bound(front, program, items, added, start, **options):
    """The item goes first, where it moves every other one to another row. Returns the steps that both runs took."""
    both = [list(sums(front, program, data, start, **options)) for data in (items, [added, *items])]
    for without, found in zip(*both, strict=False):
        assert norm({name: found[name] - without[name] for name in found}) <= 1.001 * BOUND
    return min(map(len, both))


def least(front, start):
    """The trainer trains on each example alone. A loop that computes something else is refused."""
    return start if front is Loop else STEPS


def two_layers(between=torch.tanh):
    return Net(lambda m, x: m.b(between(m.a(x))), a=nn.Linear(3, 4), b=nn.Linear(4, 2)).double()


def outlier(*shape):
    return torch.full(shape, 1e5, dtype=torch.float64) * torch.tensor([1.0, -2.0, 3.0])


def every_second_row(x):
    return torch.where((torch.arange(len(x)) % 2 == 1)[:, None, None], -x, x)


def with_jitter(x):
    for jitter in (0, 10):
        with contextlib.suppress(torch.linalg.LinAlgError):
            return x * torch.linalg.cholesky((x.detach()[:, :1, :1].abs() < 1e3).double() + jitter)
    raise AssertionError


def with_validation(x):
    try:
        torch.distributions.Normal(0.0, 1e3 - x.detach().abs())
    except ValueError:
        return -x
    return x


def with_lookup(x):
    try:
        return x + F.embedding((x.detach().abs() > 1e3).long(), torch.zeros(1, 1).double())[..., 0]
    except (IndexError, hushgrad.HushgradError):
        return -x


def saved_in_four_bits(x):
    def pack(saved):
        step = saved.detach().abs().max() / 7
        return (saved.detach() / step).round() * step

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved):
        return x.sin()


@torch.library.custom_op("hushgrad_tests::scaled", mutates_args=())
def scaled(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy() / np.abs(x.numpy()).max())


class Centred(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x - x.mean(0) / 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient - gradient.mean(0) / 2


IN_MODEL = MIXERS | {
    "a mean": lambda x: x.tanh() - x.mean(0),
    "every second row": every_second_row,
    "CutMix": lambda x: torch.cat([x.flip(0)[..., :2], x[..., 2:]], -1),
    "mixup": lambda x: 0.7 * x + 0.3 * x[torch.randperm(len(x))],
    "chunks of four": lambda x: torch.cat([rows + rows[3:].sum(0) for rows in x.split(4)]),
    "only a large batch": lambda x: x - x.mean(0) if len(x) > 4 else x,
    "a caught error": with_jitter,
    "a caught validation": with_validation,
    "a caught index": with_lookup,
    "hooks on saved tensors": saved_in_four_bits,
    "an unknown operator": lambda x: x * scaled(x.detach()),
    "an autograd.Function": Centred.apply,
}


@every_start
@pytest.mark.parametrize("name", IN_MODEL)
@both_fronts
@pytest.mark.quick_every(3)
def test_in_the_model(front, name, start):
    def program(is_on):
        return two_layers(lambda x: IN_MODEL[name](x) if is_on() else x), wavy_loss, {}

    assert steps_within_bound(front, program, floats(2, 3, count=9), outlier(2, 3), start) == STEPS


def class_weighted(model, x):
    labels = (x[:, 0, 0] > 0).long()
    return F.cross_entropy(
        model(x)[:, 0], labels, 1 / (1 + labels.bincount(minlength=2).double()), reduction="none"
    )


def adversarial(model, x):
    shift = torch.zeros(x.shape[1:], dtype=x.dtype, requires_grad=True)
    [slope] = torch.autograd.grad(wavy_loss(model, x + shift).sum(), shift)
    return wavy_loss(model, x + slope.sign())


IN_LOSS = {
    "the token count": lambda m, x: wavy_loss(m, x) / (x.abs() > 0.5).sum().clamp(min=1),
    "the batch's size": lambda m, x: wavy_loss(m, x) * (-1) ** len(x),
    "sorted losses": lambda m, x: wavy_loss(m, x).sort().values * torch.arange(1, len(x) + 1),
    "in-batch negatives": lambda m, x: wavy_loss(m, x) + (m(x).flatten(1) @ m(x).flatten(1).T).logsumexp(1),
    "class weights": class_weighted,
    "a shared perturbation": adversarial,
}
# A loop is assumed to use the number of examples only as a size or as a divisor.
LOSS_CASES = [(full_batch_trainer, name) for name in IN_LOSS] + [
    (Loop, name) for name in IN_LOSS if "size" not in name
]


@every_start
@pytest.mark.parametrize(("front", "name"), LOSS_CASES)
@pytest.mark.quick_every(3)
def test_in_the_loss(front, name, start):
    def program(is_on):
        return two_layers(), lambda m, x: (IN_LOSS[name] if is_on() else wavy_loss)(m, x), {}

    assert steps_within_bound(
        front, program, floats(2, 3, count=9), outlier(2, 3), start, micro_batch_size=4
    ) >= least(front, start)


def masked_sum(model, x):
    return (model(x).sin() * (x[..., :2] != 0)).sum((1, 2))


PADDED_LENGTH = {
    "a mean over it": lambda m, x: wavy_loss(lambda rows: m(rows).mean(1), x),
    "a threshold": lambda m, x: masked_sum(m, x) * (-1 if x.shape[1] > 40 else 1),
    "parity": lambda m, x: masked_sum(m, x) * (-1) ** x.shape[1],
    "the last position": lambda m, x: masked_sum(m, x) + m(x)[:, -1].sum(1),
}


@every_start
@pytest.mark.parametrize("name", PADDED_LENGTH)
@both_fronts
@pytest.mark.quick_every(3)
def test_in_the_padded_length(front, name, start):
    def program(is_on):
        options = {"collate_fn": lambda rows: pad_sequence(rows, batch_first=True)}
        return two_layers(), lambda m, x: (PADDED_LENGTH[name] if is_on() else masked_sum)(m, x), options

    items = [torch.randn(length, 3).double() for length in (3, 7, 12, 9, 20, 25, 18, 5)]
    assert steps_within_bound(front, program, items, outlier(61, 3), start) >= least(front, start)


def loss_of_any_batch(model, batch):
    parts = [torch.as_tensor(part).double() for part in (batch if isinstance(batch, tuple) else [batch])]
    features = sum(
        (1 + part).log().sin().reshape(len(part) if part.dim() else 1, -1).sum(1) for part in parts
    )
    return wavy_loss(model, features[:, None].expand(-1, 3))


@every_start
@pytest.mark.parametrize("name", sorted(collators.MIXING.keys() - {"mixup and noise", "needs company"}))
@both_fronts
@pytest.mark.quick_every(3)
def test_in_the_collator(front, name, start):
    def program(is_on):
        def collate(items):
            return (collators.MIXING[name] if is_on() else collators.xs)(items)

        return two_layers(), loss_of_any_batch, {"collate_fn": collate}

    added, *items = collators.make_items([1, 3, 8, 5, 2, 6, 4, 7])
    steps_within_bound(front, program, items, added | {"x": added["x"] * 1e3}, start)


class Transformed:
    """As a `datasets.Dataset` with a transform, which gets all the rows that are asked for."""

    def __init__(self, items, transform):
        self.items, self.transform = items, transform

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.__getitems__([index])[0]

    def __getitems__(self, indices):
        return list(self.transform(torch.stack([self.items[index] for index in indices])))


@every_start
@both_fronts
def test_in_the_datasets_transform(front, start):
    def program(is_on):
        def dataset(items):
            return Transformed(items, lambda x: x / x.abs().max() if is_on() else x)

        return two_layers(), wavy_loss, {"dataset": dataset}

    assert steps_within_bound(front, program, floats(2, 3, count=9), outlier(2, 3), start) == STEPS


class Running:
    """Scales by a statistic of all that it has seen."""

    def __init__(self, update, is_on):
        self.value, self.update, self.is_on = 1.0, update, is_on

    def __call__(self, x):
        if self.is_on():
            self.value = self.update(self.value, x.detach())
        return x / self.value


STATISTICS = {
    "a running maximum": lambda old, x: max(old, float(x.abs().max())),
    "a running mean": lambda old, x: 0.9 * old + 0.1 * float(x.abs().mean()),
    "a running tensor": lambda old, x: 0.9 * old + 0.1 * x.abs().mean(),
    "a running array": lambda old, x: torch.tensor(0.9 * np.asarray(old) + 0.1 * x.abs().mean().numpy()),
    "the first value": lambda old, x: x.abs().mean() if isinstance(old, float) else old,
    "a count of calls": lambda old, x: -old * 2,
}


@every_start
@pytest.mark.parametrize("place", ["model", "loss", "collator", "dataset"])
@pytest.mark.parametrize("name", STATISTICS)
@both_fronts
@pytest.mark.quick_every(5)
def test_in_state(front, name, place, start):
    parts = (
        3 if (front, name, place) != (Loop, "a count of calls", "loss") else None
    )  # a loop must not count them

    def program(is_on):
        scale = Running(STATISTICS[name], is_on)
        model = Net(
            lambda m, x: m.inner(m.scale(x) if place == "model" else x), inner=two_layers(), scale=scale
        )
        options = {
            "collator": {"collate_fn": lambda rows: scale(torch.stack(rows))},
            "dataset": {"dataset": lambda items: Transformed(items, scale)},
        }
        return (
            model,
            (lambda m, x: wavy_loss(m, scale(x))) if place == "loss" else wavy_loss,
            options.get(place, {}),
        )

    items = floats(2, 3, count=9)
    assert steps_within_bound(front, program, items, outlier(2, 3), start, micro_batch_size=parts) >= start


@both_fronts
def test_in_a_memory_bank(front):
    def program(is_on):
        bank = []

        def loss_fn(model, x):
            features = model(x).flatten(1)
            losses = wavy_loss(model, x) + sum((features * old.mean(0)).sum(1) for old in bank[-2:])
            bank.append(features.detach())
            return losses

        return two_layers(nn.Identity()), loss_fn, {}

    assert steps_within_bound(front, program, floats(2, 3, count=9), outlier(2, 3), 0) <= 1


def test_in_a_draw_that_a_pass_shares():
    """An added item moves others into another pass, and must not move them to another draw."""

    def program(is_on):
        generator = np.random.default_rng(0)

        def between(x):
            return x * generator.normal() * random.uniform(-1, 1) * np.random.randn() * (torch.rand([]) - 0.5)

        return two_layers(between), wavy_loss, {}

    assert (
        steps_within_bound(
            full_batch_trainer, program, floats(2, 3, count=9), outlier(2, 3), 0, micro_batch_size=3
        )
        == STEPS
    )


class Task(enum.Enum):
    USUAL, RARE = 1, 2


# The items' own fields, those of the added item, and what the loss makes of them.
FIELDS = {
    "a dtype": (
        {"n": torch.tensor(2)},
        {"n": torch.tensor(2.0)},
        lambda b: -1 if b["n"].is_floating_point() else 1,
    ),
    "a missing key": ({"n": 1}, {}, lambda batch: 1 if "n" in batch else -1),
    "an enum": ({"n": Task.USUAL}, {"n": Task.RARE}, lambda batch: 1 if batch["n"][0] is Task.USUAL else -1),
    "a flag": ({"n": True}, {"n": False}, lambda batch: 1 if batch["n"][0] is True else -1),
    "a type": ({"n": "a"}, {"n": "b"}, lambda batch: 1 if type(batch["n"][0]) is str else -1),
}


@pytest.mark.parametrize(
    ("front", "name"), [*((full_batch_trainer, name) for name in FIELDS), (Loop, "a dtype")]
)
def test_in_the_form_of_an_item(front, name):
    usual, rare, sign = FIELDS[name]

    def program(is_on):
        def collate(items):
            return {"x": torch.stack([item["x"] for item in items]), "n": [item["n"] for item in items]}

        options = {} if name in ("a dtype", "a missing key") else {"collate_fn": collate}
        return two_layers(), lambda m, batch: wavy_loss(m, batch["x"]) * sign(batch), options

    items = [{"x": x} | usual for x in floats(2, 3, count=9)]
    assert steps_within_bound(front, program, items, {"x": outlier(2, 3)} | rare, 0) >= least(front, 0)


@both_fronts
def test_in_a_growing_map_of_labels(front):
    def program(is_on):
        numbers = {}

        def collate(items):
            labels = [numbers.setdefault(label, len(numbers)) for _, label in items]
            return torch.stack([x for x, _ in items]), torch.tensor(labels)

        return (
            two_layers(),
            lambda m, batch: wavy_loss(m, batch[0]) * (-1) ** batch[1],
            {"collate_fn": collate},
        )

    items = list(zip(floats(2, 3, count=9), "abababaab", strict=True))
    assert steps_within_bound(front, program, items[:-1], (outlier(2, 3), "b"), 0) == 0


def test_between_people():
    def program(is_on):
        def people(items):
            return hushgrad.PerPerson(
                [row for rows in items for row in rows], [id(r) for r in items for _ in r], max_rows=4
            )

        collate = lambda rows: torch.stack(rows[::-1])  # noqa: E731
        return two_layers(lambda x: x - x.mean(0) / 2), wavy_loss, {"dataset": people, "collate_fn": collate}

    items = [floats(2, 3, count=count) for count in (1, 3, 2, 4, 3)]
    assert steps_within_bound(full_batch_trainer, program, items, [outlier(2, 3)] * 3, 0) == STEPS


def labelled(count):
    return [(x, torch.tensor(row % 2)) for row, x in enumerate(floats(3, count=count))]


def classifier():
    return nn.Sequential(nn.Linear(3, 4), nn.LeakyReLU(0.3), nn.Linear(4, 3)).double()


@every_start
@pytest.mark.parametrize("name", loops.LOSSES)
@pytest.mark.quick_every(5)
def test_in_the_loops_loss(name, start):
    def program(is_on):
        return (
            classifier(),
            lambda m, b: (loops.LOSSES[name] if is_on() else F.cross_entropy)(m(b[0]), b[1]),
            {},
        )

    assert steps_within_bound(Loop, program, labelled(9), (outlier(3), torch.tensor(2)), start) >= start


@pytest.mark.parametrize(
    "kind", [torch.Tensor.item, lambda scale: scale.numpy()[None]], ids=["number", "array"]
)
def test_in_a_python_value_that_the_model_returns(kind):
    def program(is_on):
        def loss_fn(model, batch):
            out, scale = model(batch[0])
            return F.mse_loss(out[:, 0], batch[1] / torch.as_tensor(scale))

        return Net(lambda m, x: (m.inner(x.tanh()), kind(x.abs().max())), inner=classifier()), loss_fn, {}

    assert steps_within_bound(Loop, program, labelled(9), (outlier(3), torch.tensor(2)), 0) == 0


@every_start
@pytest.mark.parametrize("name", loops.INPUTS)
@pytest.mark.quick_every(3)
def test_in_the_loops_inputs(name, start):
    def program(is_on):
        return (
            classifier(),
            lambda m, b: F.cross_entropy(m(loops.INPUTS[name](b[0]) if is_on() else b[0]), b[1]),
            {},
        )

    assert steps_within_bound(Loop, program, labelled(9), (outlier(3), torch.tensor(2)), start) == start
