"""Within the model: mixing, losses that the model reduces by itself, and what a pass writes."""

import pytest
import torch
import torch.nn.functional as F
from opacus_front.programs import Custom, assert_exact, class_loss, double_task, epoch, private, task, weights
from torch import nn

from hushgrad import FallbackWarning, HushgradError
from hushgrad.opacus import PrivacyEngine
from hushgrad.opacus.utils.batch_memory_manager import BatchMemoryManager


def own_loss(model, batch):
    return model(*batch)


def with_own(loss):
    return Custom(
        lambda layers, x, y: loss(layers["b"](layers["a"](x).tanh()), y), a=nn.Linear(4, 5), b=nn.Linear(5, 3)
    )


def each(out, y):
    return F.cross_entropy(out, y, reduction="none")


OWN = {
    "a mean": lambda out, y: each(out, y).mean(),
    "a sum": lambda out, y: each(out, y).sum(),
    "a sum over the size": lambda out, y: -(out.log_softmax(1)[torch.arange(len(y)), y].sum() / len(y)),
    "two terms": lambda out, y: 0.5 * F.cross_entropy(out, y) + out.square().mean(0).sum(),
    "a loop": lambda out, y: sum(map(F.cross_entropy, out, y)) / len(y),
    "a linear one": lambda out, y: out.mean(),
}


@pytest.mark.parametrize("name", OWN)
def test_a_loss_that_the_model_reduces_stays_on_the_fast_path(name):
    reduction = "sum" if name == "a sum" else "mean"
    assert_exact(with_own(OWN[name]), double_task("mlp")[1], own_loss, loss_reduction=reduction)


@pytest.mark.parametrize("labelled", [1, 2])
def test_examples_without_any_label_do_not_turn_a_mean_into_a_sum(labelled):
    items = [
        (x, y if row < labelled else torch.tensor(-100)) for row, (x, y) in enumerate(double_task("mlp")[1])
    ]
    alone = lambda model, batch: model(*batch).nan_to_num()  # noqa: E731
    assert_exact(with_own(F.cross_entropy), items, own_loss, alone=alone, some_clipped=False)


def test_ctc_within_the_model():
    def forward(layers, x, targets, lengths):
        scores = layers["a"](x).log_softmax(2).transpose(0, 1)
        return {"loss": F.ctc_loss(scores, targets, torch.full_like(lengths, 7), lengths), "scores": scores}

    items = [(torch.randn(7, 4).double(), torch.randint(1, 5, (3,)), 1 + n % 3) for n in range(6)]
    assert_exact(Custom(forward, a=nn.Linear(4, 5)), items, lambda model, batch: model(*batch)["loss"])


def test_a_conditional_random_field_within_the_model():
    def forward(layers, ids, tags):
        scores, moves, mask = layers["emit"](ids), layers["moves"].weight, tags >= 0
        tags = tags.clamp(min=0)
        path = (scores.gather(2, tags[..., None])[..., 0] * mask).sum(1)
        steps = layers["moves"](tags[:, :-1]).gather(2, tags[:, 1:, None])[..., 0]
        total = scores[:, 0]
        for t in range(1, ids.shape[1]):
            following = (total[:, :, None] + moves + scores[:, t, None]).logsumexp(1)
            total = torch.where(mask[:, t, None], following, total)
        return (total.logsumexp(1) - path - (steps * mask[:, 1:]).sum(1)).mean()

    model = Custom(forward, emit=nn.Embedding(11, 3), moves=nn.Embedding(3, 3))
    assert_exact(model, double_task("tagger")[1], own_loss)


@pytest.mark.parametrize(
    "loss",
    [
        lambda out, y: each(out, y).mean().sqrt(),
        lambda out, y: each(out, y).max(),
        lambda out, y: each(out, y).sum() / (y + 1).sum(),
    ],
)
def test_a_loss_of_the_model_that_is_no_plain_mean_is_each_examples_own(loss):
    with pytest.warns(FallbackWarning, match="mixes examples"):
        assert_exact(with_own(loss), double_task("mlp")[1], own_loss)


def test_a_contrastive_loss_within_the_model_is_refused():
    model = with_own(lambda out, y: (out[:, None] - out).square().mean())
    with pytest.raises(HushgradError, match="Make the group the item"):
        epoch(*private(model, double_task("mlp")[1]), own_loss)


def test_a_statistic_that_the_model_returns_may_be_logged_but_not_trained_on():
    def build():
        return Custom(lambda layers, x: ((out := layers["a"](x)), out.detach().std(0)), a=nn.Linear(4, 3))

    assert_exact(
        build(), double_task("mlp")[1], lambda model, batch: F.cross_entropy(model(batch[0])[0], batch[1])
    )
    with pytest.raises(HushgradError, match="no row for each example"):
        epoch(
            *private(build(), double_task("mlp")[1]), lambda model, batch: torch.div(*model(batch[0])).mean()
        )


def test_a_model_that_changes_its_input_in_place_gets_it_once():
    def forward(layers, x):
        return layers["a"](x.mul_(2))

    assert_exact(Custom(forward, a=nn.Linear(4, 3)), double_task("mlp")[1], class_loss)


class Counting(nn.Linear):
    def __init__(self, write):
        super().__init__(4, 3)
        self.write, self.last = write, torch.zeros(4)
        self.register_buffer("count", torch.zeros(4))

    def forward(self, x):
        return super().forward(self.write(self, x))


def counted(model, x):
    model.count += 1
    return x


def mixed_and_counted(model, x):
    return counted(model, x) + x.mean(0)


@pytest.mark.filterwarnings("ignore", category=FallbackWarning)
@pytest.mark.parametrize("write", [counted, mixed_and_counted])
@pytest.mark.parametrize(("batch_size", "physical"), [(1, 9), (8, 3), (8, 1), (8, 99)])
def test_a_write_without_data_is_made_once_a_step(write, batch_size, physical):
    model, generator = Counting(write), torch.Generator().manual_seed(0)
    front = private(model, task("mlp", 16)[1], batch_size=batch_size, noise_generator=generator)
    with BatchMemoryManager(
        data_loader=front[2], max_physical_batch_size=physical, optimizer=front[1]
    ) as parts:
        epoch(*front[:2], parts, lambda model, batch: class_loss(model, batch) + class_loss(model, batch))
    assert model.count.tolist() == [16 / batch_size] * 4


def into_a_buffer(model, x):
    model.count += x.sum(0)
    return x


def into_an_attribute(model, x):
    before, model.last = model.last, x[0].clone()
    return x + before


@pytest.mark.filterwarnings("ignore", category=FallbackWarning)
@pytest.mark.parametrize("physical", [1, 6])
@pytest.mark.parametrize(
    ("write", "message"), [(into_a_buffer, "buffer 'count'"), (into_an_attribute, "keeps a value")]
)
def test_data_that_would_outlast_its_pass_is_refused(write, message, physical):
    model, engine = Counting(write), PrivacyEngine()
    before, front = weights(model), private(model, task("mlp")[1], engine=engine)
    parts = BatchMemoryManager(data_loader=front[2], max_physical_batch_size=physical, optimizer=front[1])
    with pytest.raises(HushgradError, match=message), parts as batches:
        epoch(*front[:2], batches)
    assert torch.equal(weights(model), before) and not engine.accountant.history
    assert not model.count.any() and not model.last.any()
