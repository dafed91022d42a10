"""The cross-entropy of a head whose logits are never held whole."""

import copy
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from opacus_front.programs import assert_exact
from support.architectures import DECODER, FAST, Architecture, labels_of, pad
from support.oracle import assert_step_is_exact, full_batch_trainer, private_sum
from support.paths import kinds_of_terms
from support.seeds import for_seeds
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import hushgrad
from hushgrad._training.language_models import TokenLosses
from hushgrad.losses import linear_cross_entropy

WORDS, WIDTH = 70, 3
needs_torch_2_13 = pytest.mark.skipif(
    not hasattr(F, "linear_cross_entropy"), reason="torch lacks the function"
)


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr("hushgrad._kernels.head._LEAST_CHUNK", 1)
    monkeypatch.setattr("hushgrad._kernels.head._WIDTHS_IN_A_CHUNK", 2)


@pytest.fixture(params=["kept", "recomputed"])
def storage(request, monkeypatch):
    if request.param == "recomputed":
        monkeypatch.setattr("hushgrad._per_example.rules.head._KEPT_ELEMENTS", 0)


class Model(nn.Module):
    def __init__(self, tied=False, bias=False):
        super().__init__()
        self.table, self.mix = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, WORDS, bias)
        if tied:
            self.head.weight = self.table.weight

    def forward(self, ids):
        return self.mix(self.table(ids)).tanh()


def from_logits(hidden, matrix, target, linear_bias=None, **options):
    return F.cross_entropy(F.linear(hidden, matrix, linear_bias), target, **options)


def loss_by(function, model, ids, ignore_index=0, **options):
    def of(row):
        head = model.head
        return function(
            model(row), head.weight, row.roll(1), linear_bias=head.bias, ignore_index=ignore_index, **options
        )

    return torch.stack([of(row).sum() for row in ids])


def sentences(tokens, count=5):
    return [F.pad(torch.randint(1, WORDS, (tokens - 1,)), (1, 0)) for _ in range(count)]


def check(model, tokens, function=linear_cross_entropy, settings=None, **options):
    return assert_step_is_exact(
        model.double(),
        partial(loss_by, function, **options),
        sentences(tokens),
        reference_loss=partial(loss_by, from_logits, **options),
        **settings or {},
    )


@pytest.mark.parametrize("tokens", [4, 9], ids=["ghost", "dense"])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.quick_every(5)
def test_equals_the_loop(reduction, tied, tokens, storage, monkeypatch):
    kinds = kinds_of_terms(monkeypatch)
    check(Model(tied, bias=not tied), tokens, reduction=reduction)
    assert kinds["table.weight" if tied else "head.weight"] == {"Chunked"}


@needs_torch_2_13
@pytest.mark.parametrize("chunked_by_torch", [False, True])
@pytest.mark.parametrize("trains", [False, True])
def test_torchs_function_has_the_rule(trains, chunked_by_torch, monkeypatch):
    kinds, model = kinds_of_terms(monkeypatch), Model(bias=True)
    model.head.requires_grad_(trains)
    options = nn.LinearCrossEntropyOptions() if chunked_by_torch else None
    check(model, 4, partial(F.linear_cross_entropy, options=options))
    assert kinds["head.weight"] == ({"Chunked"} if trains else set())


@for_seeds(range(12), range(12, 200))
def test_random_settings_equal_the_loop(seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    model = Model(chance.random() < 0.5, chance.random() < 0.5)
    model.head.weight.requires_grad_(chance.random() < 0.8)
    settings = chance.choice(
        [{"method": "ghost"}, {"method": "fast"}, {"method": "loop"}, {"recompute": True}, {}]
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hushgrad._per_example.rules.head._KEPT_ELEMENTS", chance.choice([0, 10**6]))
        check(
            model,
            chance.choice([2, 5, 12]),
            settings=settings,
            weight=chance.choice([None, torch.rand(WORDS).double()]),
            label_smoothing=chance.choice([0.0, 0.2]),
            reduction=chance.choice(["mean", "sum"]),
        )


def test_it_compiles(without_inductor):
    check(Model(tied=True), 4, settings={"compile": True})


@pytest.mark.parametrize("form", ["one token", "tokens", "sequences", "probabilities", "no tokens"])
def test_outside_a_step_it_equals_cross_entropy(form):
    shape = {"one token": (), "sequences": (2, 5), "no tokens": (0,)}.get(form, (5,))
    tensors = [
        torch.randn(size).double().requires_grad_() for size in ((*shape, WIDTH), (WORDS, WIDTH), (WORDS,))
    ]
    target = (
        torch.randn(5, WORDS).double().softmax(1) if form == "probabilities" else torch.randint(WORDS, shape)
    )
    found = linear_cross_entropy(
        *tensors[:2], target, linear_bias=tensors[2], reduction="sum", label_smoothing=0.1
    )
    logits = F.linear(*tensors)
    wanted = F.cross_entropy(
        logits.mT if logits.dim() == 3 else logits, target, reduction="sum", label_smoothing=0.1
    )
    torch.testing.assert_close(
        [found, *torch.autograd.grad(found, tensors)], [wanted, *torch.autograd.grad(wanted, tensors)]
    )


@pytest.mark.parametrize("label", [-1, WORDS])
def test_a_label_that_is_no_class_is_an_error(label):
    with pytest.raises(IndexError):
        linear_cross_entropy(torch.ones(1, WIDTH), torch.ones(WORDS, WIDTH), torch.tensor([label]))


@pytest.mark.parametrize("precision", ["fp32", "bf16", "autocast"])
@pytest.mark.parametrize("tokens", [5, 9])
@pytest.mark.quick_every(5)
def test_one_added_example_moves_the_sum_by_the_clipping_norm(precision, tokens, storage):
    model, items = (
        Model(tied=True).to(torch.bfloat16 if precision == "bf16" else torch.float32),
        sentences(tokens, 9),
    )
    for parameter in model.parameters():
        parameter.grad_dtype = torch.float32

    def loss_fn(model, ids):
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast"):
            return loss_by(linear_cross_entropy, model, ids)

    more, fewer = (private_sum(model, loss_fn, some, 0.01) for some in (items, items[:-1]))
    moved = torch.cat([(more[name] - fewer[name]).flatten() for name in more]).norm()
    assert float(moved) == pytest.approx(0.01, rel=1e-4)


@pytest.mark.parametrize("trains", [False, True])
def test_no_tensor_is_as_large_as_an_examples_logits(trains, monkeypatch):
    monkeypatch.setattr("hushgrad._per_example.rules.head._KEPT_ELEMENTS", 0)
    model, sizes = Model(tied=True), []
    model.table.requires_grad_(trains)

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            sizes.append(
                result.numel()
                if isinstance(result, torch.Tensor) and result.is_floating_point() and not func.is_view
                else 0
            )
            return result

    trainer = full_batch_trainer(model, partial(loss_by, linear_cross_entropy), sentences(50, 2))
    trainer.step()  # which also checks the kernels
    with Watching():
        trainer.step()
    assert 50 * 2 * WIDTH <= max(sizes) < 50 * WORDS / 2


def test_a_write_to_the_head_that_is_undone_changes_nothing(storage):
    def clamping(function, model, ids):
        with torch.no_grad():
            for parameter in model.head.parameters():
                parameter.clamp_(-0.2, 0.2)
        return loss_by(function, model, ids)

    losses = {
        "loss_fn": partial(clamping, linear_cross_entropy),
        "reference_loss": partial(clamping, from_logits),
    }
    assert_step_is_exact(Model(bias=True).double(), items=sentences(4), **losses)


def test_an_ignored_class_may_be_ruled_out_by_its_bias():
    model = Model(bias=True)
    model.head.bias.requires_grad_(False)[0] = -torch.inf
    check(model, 4)


def test_a_lazily_noised_table_is_refused_as_a_head():
    model, is_head = Model(), [False]

    def loss_fn(model, ids):
        matrix = model.table.weight if is_head[0] else model.head.weight
        return linear_cross_entropy(model(ids), matrix, ids, reduction="none").mean(1)

    trainer = full_batch_trainer(model, loss_fn, sentences(4), lazy_noise=True)
    trainer.step(), trainer.step()
    is_head[0] = True
    with pytest.raises(hushgrad.HushgradError, match=r"table\.weight"):
        trainer.step()


@pytest.mark.parametrize(
    "function",
    [linear_cross_entropy, pytest.param(getattr(F, "linear_cross_entropy", None), marks=needs_torch_2_13)],
)
def test_an_opacus_loop_may_have_a_frozen_head_in_its_loss(function):
    head = torch.randn(WORDS, WIDTH).double()
    labels = [torch.randint(WORDS, (6,)).masked_fill(torch.arange(6) < count, -100) for count in range(5)]
    items = [(torch.randn(6, WIDTH).double(), each) for each in labels]
    assert_exact(
        nn.Linear(WIDTH, WIDTH).double(),
        items,
        lambda m, b: function(m(b[0]).flatten(0, 1), head, b[1].flatten()),
    )


def fused_loss(token_losses, model, batch):
    return token_losses.mean(model, {**batch, "use_cache": False}, labels_of(batch))


@pytest.mark.parametrize(
    ("architecture", "fuses"),
    [
        (FAST["gpt2"], True),
        (FAST["llama"], True),
        (FAST["lora"], True),
        (Architecture("gemma2", "causal", DECODER, 1e-6), False),  # caps its logits
        (Architecture("cohere", "causal", DECODER, 1e-6), False),  # scales them
    ],
    ids=lambda value: getattr(value, "kind", ""),
)
def test_a_language_models_head_is_fused_only_if_that_gives_its_own_loss(architecture, fuses):
    model = architecture.build()
    before, token_losses = copy.deepcopy(model.state_dict()), TokenLosses.of(model)
    assert token_losses.fuses_head == fuses
    options = {"reference_loss": architecture.loss_fn, "collate_fn": pad, "tolerance": architecture.tolerance}
    assert_step_is_exact(model, partial(fused_loss, token_losses), architecture.items(), **options)
    torch.testing.assert_close(model.state_dict(), before)
    assert "forward" not in vars(model.get_output_embeddings()) and all(
        part.training for part in model.modules()
    )


@pytest.mark.parametrize(
    "after",
    [
        lambda head, x: x / torch.ones(()),
        lambda head, x: x.add_(0),
        lambda head, x: x / 2 if head.training else x,
    ],
)
def test_nothing_may_follow_a_fused_head_even_if_it_changes_nothing_yet(after):
    model = FAST["llama"].build().eval()
    model.lm_head.register_forward_hook(lambda head, _, logits: after(head, logits))
    assert not TokenLosses.of(model).fuses_head and not model.training


def test_a_wrapper_that_is_put_on_the_head_later_is_used():
    model, ids = FAST["llama"].build(), torch.ones(1, 4, dtype=torch.long)
    token_losses = TokenLosses.of(model)
    model.lm_head.forward = lambda hidden: hidden.new_zeros(1, 4, 40)
    for _ in range(2):
        assert token_losses.mean(model, {"input_ids": ids}, ids).exp().item() == pytest.approx(40)


def test_the_probe_leaves_a_model_that_swaps_its_attention_as_it_was():
    model = Architecture("big_bird", "masked", {**DECODER, "sep_token_id": 2}).build()
    before = list(model.modules())
    assert TokenLosses.of(model).fuses_head and list(model.modules()) == before


def test_verify_names_the_method():
    result = hushgrad.verify(Model(), partial(loss_by, linear_cross_entropy), sentences(4))
    assert result.exact and result.fast and "chunks" in str(result)
