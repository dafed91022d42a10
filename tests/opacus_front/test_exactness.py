"""A step of the program's own loop against the float64 loop, where Opacus is wrong or cannot go."""

import copy

import pytest
import torch
import torch.nn.functional as F
from opacus_front.programs import Custom, assert_exact, class_loss, double_task, epoch, private, task, weights
from support import oracle
from torch import nn
from torch.utils.checkpoint import checkpoint

import hushgrad
from hushgrad.opacus.layers import DPLSTM, DPMultiheadAttention


def token_loss(model, batch):
    return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())


def test_a_column_of_losses_from_the_ghost_criterion():
    items = [(torch.randn(4).double(), torch.randn(1).double()) for _ in range(6)]

    def loss(model, batch, criterion=F.mse_loss):
        return criterion(model(batch[0]), batch[1])

    assert_exact(nn.Linear(4, 1).double(), items, loss, grad_sample_mode="ghost", criterion=nn.MSELoss())


def test_a_mean_over_padded_tokens_is_taken_for_each_example():
    assert_exact(*double_task("tagger"), token_loss)


def test_padded_tokens_may_be_flattened_with_the_batch_second():
    def loss(model, batch):
        return F.cross_entropy(model(batch[0]).transpose(0, 1).flatten(0, 1), batch[1].T.flatten())

    assert_exact(*double_task("tagger"), loss)


def test_the_ghost_criterion_finds_the_examples_without_a_shape():
    def loss(model, batch, criterion=F.cross_entropy):
        return criterion(model(batch[0]).flatten(0, 1), batch[1].flatten())

    assert_exact(*double_task("tagger"), loss, grad_sample_mode="ghost")


def test_class_weights_are_not_divided_by_the_batch_s_total():
    weight = torch.tensor([0.2, 1.0, 3.0]).double()
    assert_exact(
        *double_task("mlp"),
        lambda model, batch: F.cross_entropy(model(batch[0]), batch[1], weight),
        alone=lambda model, batch: F.cross_entropy(model(batch[0]), batch[1], weight, reduction="sum"),
    )


def test_a_loop_over_the_examples_within_the_loss():
    def loss(model, batch):
        logits = model(batch[0])
        return sum(map(F.cross_entropy, logits, batch[1])) / len(logits)

    assert_exact(*double_task("tagger"), loss)


def test_two_calls_and_two_backward_passes_are_clipped_once():
    def first(model, batch):
        return F.mse_loss(model(batch[0]), model(batch[0].flip(1)))

    def loss(model, batch):
        first(model, batch).backward()
        return class_loss(model, batch)

    assert_exact(*double_task("mlp"), loss)


def test_outputs_may_be_nested_unused_or_changed_in_place():
    def forward(layers, x, *, scale):
        hidden = layers["a"](x).tanh()
        return {
            "logits": layers["b"](hidden) * scale,
            "more": [layers["c"](hidden), hidden.argmax(1)],
            "n": 3,
        }

    def loss(model, batch):
        out = model(batch[0], scale=2.0)
        out["logits"] /= 3
        assert out["n"] == 3 and len(out["more"][1]) == len(batch[0])
        return F.cross_entropy(out["logits"], batch[1])

    model = Custom(forward, a=nn.Linear(4, 5), b=nn.Linear(5, 3), c=nn.Linear(5, 2))
    assert_exact(model, double_task("mlp")[1], loss)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_block(reentrant):
    def forward(layers, x):
        return checkpoint(lambda h: layers["b"](h.tanh()), layers["a"](x), use_reentrant=reentrant)

    assert_exact(Custom(forward, a=nn.Linear(4, 5), b=nn.Linear(5, 3)), double_task("mlp")[1], class_loss)


def test_sequence_first_with_as_many_tokens_as_examples():
    def collate(items):
        return [torch.stack(column, 1) for column in zip(*items, strict=True)]

    def forward(layers, x):
        return layers["head"](layers["lstm"](x)[0])

    items = [(torch.randn(5, 3).double(), torch.randint(2, (5,))) for _ in range(5)]
    model = Custom(forward, lstm=DPLSTM(3, 4), head=nn.Linear(4, 2))
    assert_exact(model, items, token_loss, collate_fn=collate, batch_first=False)


def test_outputs_with_the_batch_second_can_be_viewed():
    def loss(model, batch):
        return model(batch).view(-1, 2).square().mean()

    items, collate = list(torch.randn(6, 4, 3).double()), lambda rows: torch.stack(rows, 1)
    assert_exact(nn.Linear(3, 2).double(), items, loss, collate_fn=collate, batch_first=False)


def test_a_shared_mask_with_as_many_tokens_as_examples():
    def forward(layers, x, mask):
        return layers["attend"](x, x, x, attn_mask=mask)[0]

    def loss(model, batch):
        return model(batch, torch.ones(5, 5).triu(1).bool()).square().mean()

    model = Custom(forward, attend=DPMultiheadAttention(4, 2, batch_first=True))
    assert_exact(model, list(torch.randn(5, 5, 4).double()), loss)


def test_calls_that_group_the_examples_differently_are_clipped_once():
    def forward(layers, x, mix):
        hidden = layers["a"](x)
        return -hidden if mix and x.sum() > 0 else hidden

    def loss(model, batch):
        return F.cross_entropy(model(batch[0], False) * model(batch[0], True), batch[1])

    with pytest.warns(hushgrad.FallbackWarning, match="mixes examples"):
        assert_exact(Custom(forward, a=nn.Linear(4, 3)), double_task("mlp")[1], loss)


def test_a_model_that_mixes_examples_is_trained_on_each_alone():
    def forward(layers, x):
        hidden = layers["a"](x)
        return layers["b"](hidden + hidden.mean(0)).squeeze()

    def loss(model, batch):
        return (model(batch[0]) - batch[1]).square().mean()

    with pytest.warns(hushgrad.FallbackWarning, match="mixes examples"):
        model = Custom(forward, a=nn.Linear(4, 5), b=nn.Linear(5, 1))
        assert_exact(model, double_task("mlp")[1], loss)


@pytest.mark.parametrize("calls", [1, 2])
def test_a_backward_half_that_fails_in_lockstep_runs_again_one_at_a_time(calls):
    class ThroughNumPy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, gradient):
            return torch.from_numpy(2 * gradient.numpy())

    def loss(model, batch):
        return F.cross_entropy(sum(model(batch[0] + shift) for shift in range(calls)), batch[1])

    model = Custom(lambda layers, x: ThroughNumPy.apply(layers["a"](x)), a=nn.Linear(4, 3))
    with pytest.warns(hushgrad.FallbackWarning, match="one at a time.*NumPy"):
        assert_exact(model, double_task("mlp")[1], loss, fast=False)


def test_examples_that_a_random_branch_regroups_keep_their_own_gradients():
    def forward(layers, x):
        return layers["a"](x) * (1 if torch.rand_like(x).sum() < 2 else 1.0)

    assert_exact(Custom(forward, a=nn.Linear(4, 3)), double_task("mlp")[1], class_loss)


def test_class_weights_within_the_model_do_not_cancel():
    weight = torch.tensor([0.2, 1.0, 3.0]).double()
    model = Custom(
        lambda layers, x, y, how: F.cross_entropy(layers["a"](x), y, weight, reduction=how), a=nn.Linear(4, 3)
    )
    assert_exact(
        model,
        double_task("mlp")[1],
        lambda m, batch: m(*batch, "mean"),
        alone=lambda m, batch: m(*batch, "sum"),
    )


def test_each_example_may_be_divided_by_its_own_count():
    def loss(model, batch):
        terms = F.cross_entropy(model(batch[0]).mT, batch[1], reduction="none")
        return sum(
            row.sum() / (labels >= 0).sum() for row, labels in zip(terms, batch[1], strict=True)
        ) / len(terms)

    assert_exact(*double_task("tagger"), loss)


def test_an_example_that_is_not_finite_adds_nothing():
    model, items = double_task("mlp")
    gradients = oracle.example_gradients(model, class_loss, items[1:])
    bound = oracle.splitting_bound(gradients)
    items[0][0][0] = torch.nan
    epoch(*private(model, items, max_grad_norm=bound))
    oracle.assert_close(oracle.released_sum(model, len(items)), oracle.clipped_sum(gradients, bound))


def test_dropout_and_autocast_stay_on_the_fast_path():
    model, dataset = task("mlp")
    gradients = oracle.example_gradients(model, class_loss, list(dataset))
    bound = oracle.splitting_bound(gradients)
    model.insert(2, nn.Dropout(1e-9))
    epoch(*private(model, dataset, max_grad_norm=bound), torch.autocast("cpu")(class_loss))
    found = dict(zip(gradients[0], oracle.released_sum(model, len(dataset)).values(), strict=True))
    oracle.assert_close(found, oracle.clipped_sum(gradients, bound), 0.05)


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, hushgrad.FusedAdam])
@pytest.mark.parametrize("adaptive", [False, True])
def test_a_noisy_run_equals_the_trainer_s(optimizer, adaptive):
    model, dataset = task("mlp", 40)
    twin = copy.deepcopy(model)
    seed = int(torch.randint(2**62, (), generator=torch.Generator().manual_seed(5)))
    trainer = hushgrad.PrivateTrainer(
        twin,
        optimizer(twin.parameters()),
        dataset,
        lambda model, batch: F.cross_entropy(model(batch[0]), batch[1], reduction="none"),
        batch_size=2,  # some batches are empty, and some hold one example
        epochs=1,
        noise_multiplier=0.8,
        clipping=hushgrad.AdaptiveClipping(floor=0.1) if adaptive else hushgrad.FixedClipping(1.0),
        seed=seed,
    )
    assert {0, 1, 3} <= {step.diagnostics.batch_size for step in trainer}
    engine = hushgrad.opacus.PrivacyEngine()
    settings = {"noise_multiplier": 0.8, "noise_generator": torch.Generator().manual_seed(5), "batch_size": 2}
    settings |= {"clipping": "adaptive", "min_clipbound": 0.1} if adaptive else {}
    front = private(model, dataset, engine=engine, optimizer=optimizer(model.parameters()), **settings)
    epoch(*front)
    torch.testing.assert_close(weights(model), weights(twin), rtol=0, atol=1e-6)
    assert front[1].max_grad_norm == trainer.max_norm
    assert engine.get_epsilon(1e-5) == trainer.epsilon()
