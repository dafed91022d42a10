"""`recompute=True`: the same sums from passes that keep no gradient factors."""

import copy
import functools
import math

import pytest
import torch
from support.layouts import RULES, TinyModel, samples_of, serial_run, tiny_trainer, weights_of
from support.mixers import HONEST, MIXERS
from support.modules import Net, floats, wavy_loss
from support.operations import CASES
from support.oracle import (
    assert_close,
    assert_step_is_exact,
    clipped_sum,
    example_gradients,
    full_batch_trainer,
    norm,
    private_sum,
    released_sum,
    splitting_bound,
)
from support.paths import paths
from torch import nn
from torch.utils.checkpoint import checkpoint

import hushgrad
import hushgrad.opacus
from hushgrad._per_example.tape import TrackedParameter

# One for each kind of record, and each way in which records meet.
QUICK = ["linear called twice", "linear, in pieces", "embedding tied", "embedding sparse", "conv2d"]
QUICK += ["weight norm", "unused parameter", "checkpointed, reentrant=True", "checkpointed, reentrant=False"]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "case", [name if name in QUICK else pytest.param(name, marks=pytest.mark.heavy) for name in CASES]
)
def test_equals_the_loop(case):
    model, items = CASES[case]()
    assert_step_is_exact(model.double(), wavy_loss, items, recompute=True)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
@pytest.mark.parametrize(
    ("sizes", "tokens"),
    [
        ({}, 5),
        pytest.param(
            {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 16, "head_dim": 64}
            | {"num_attention_heads": 4, "num_key_value_heads": 4, "max_position_embeddings": 256},
            256,
            marks=pytest.mark.heavy,
        ),
    ],
    ids=["tiny", "16 layers"],
)
def test_a_checkpointed_llama_equals_the_loop(sizes, tokens):
    from support.architectures import DECODER, Architecture

    case = Architecture("llama", "causal", DECODER | sizes)
    model, items = case.build(dtype=torch.float32), case.items(lengths=[tokens] * 8)
    reference = copy.deepcopy(model)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    options = {"collate_fn": case.collate_fn, "reference": reference, "tolerance": 1e-4}
    assert_step_is_exact(model, case.loss_fn, items, recompute=True, **options)


@pytest.mark.parametrize("rule", RULES)
def test_every_rule_equals_a_serial_run(rule):
    trainer = tiny_trainer(model := TinyModel(), rule, recompute=True, micro_batch_size=2)
    trainer.fit(progress=False)
    assert paths(trainer).looped == 0
    assert_close(weights_of(model), serial_run(TinyModel(), rule, "sgd", samples_of(trainer))[0])


def deep(run=lambda m, x: m.layers(x)):
    torch.manual_seed(0)
    layers = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(6, 6, bias=False), nn.Tanh())))
    return Net(run, layers=layers).double()


PER_LAYER = hushgrad.PerLayerClipping([1.0] * 4)


@pytest.mark.parametrize("clipping", [hushgrad.FixedClipping(1.0), PER_LAYER], ids=["flat", "per layer"])
def test_no_pass_holds_two_layers_records_not_even_those_of_the_checks(clipping, monkeypatch):
    held, add = [], TrackedParameter.add

    def counting(source, record):
        held.append(sum(bool(tracked.tensors) for tracked in source.tape.tracked.values()))
        add(source, record)

    monkeypatch.setattr(TrackedParameter, "add", counting)
    private_sum(deep(), wavy_loss, floats(6), 1.0, clipping=clipping, recompute=True)
    assert len(held) >= 4 and max(held) == 0
    private_sum(deep(), wavy_loss, floats(6), 1.0, clipping=clipping)
    assert max(held) == 3


@pytest.mark.parametrize(("clipping", "passes"), [(hushgrad.FixedClipping(1.0), 2), (PER_LAYER, 1)])
def test_there_is_one_forward_pass_and_under_per_layer_clipping_one_backward(clipping, passes):
    calls = []

    def run(m, x):
        (output := m.layers(x)).register_hook(lambda _: calls.append("backward"))
        return calls.append("forward") or output

    trainer = full_batch_trainer(deep(run), wavy_loss, floats(6), clipping=clipping, recompute=True)
    trainer.step(), trainer.step()  # which have checks of their own
    calls.clear()
    trainer.step()
    assert calls == ["forward", *["backward"] * passes]


@pytest.mark.parametrize("spoilt", [False, True])
def test_one_pass_equals_the_loop_even_if_a_gradient_is_not_finite_only_in_the_first_layer(spoilt):
    # The root of zero has a finite value, and an infinite slope.
    model, items = deep(lambda m, x: m.layers[2:](m.layers[0](x).square().sqrt())), floats(6, count=8)
    gradients = example_gradients(model, wavy_loss, items)
    norms = torch.tensor([[float(gradient.norm()) for gradient in each.values()] for each in gradients])
    bounds = norms.median(0).values.tolist()
    expected = {}
    for name, bound in zip(gradients[0], bounds, strict=True):
        expected |= clipped_sum([{name: each[name]} for each in gradients], bound)
    items += [torch.zeros(6).double()] * spoilt
    trainer = full_batch_trainer(
        model, wavy_loss, items, clipping=hushgrad.PerLayerClipping(bounds), recompute=True
    )
    assert trainer.step().diagnostics.dropped == spoilt and paths(trainer).looped == 0
    assert_close(released_sum(model, len(items)), expected)


@pytest.mark.parametrize("clipping", [hushgrad.FixedClipping(1.0), PER_LAYER], ids=["flat", "per layer"])
@pytest.mark.parametrize("keeps_draws", [False, True])
def test_both_passes_meet_the_same_dropout(clipping, keeps_draws):
    """Without `preserve_rng_state`, a checkpoint draws again in the backward pass."""

    def run(m, x):
        def block(x):
            return m.layers[2:](nn.functional.dropout(m.layers[:2](x), 0.5))

        return checkpoint(block, x, use_reentrant=False, preserve_rng_state=keeps_draws)

    sums = [
        private_sum(deep(run), wavy_loss, floats(6), 1.0, clipping=clipping, seed=0, recompute=recompute)
        for recompute in (True, False)
    ]
    assert_close(*sums)


def test_a_buffer_that_a_checkpointed_block_writes_does_not_count_the_passes():
    def counted(recompute):
        def block(m, x):
            m.calls += 1
            return m.layers(x)

        model = deep(lambda m, x: checkpoint(functools.partial(block, m), x, use_reentrant=False))
        model.register_buffer("calls", torch.zeros(()))
        private_sum(model, wavy_loss, floats(6), 1.0, recompute=recompute)
        return int(model.calls)

    assert counted(True) == counted(False) == 2


def unrepeatable(growth):
    """The last layer's gradient repeats, and the others grow by a factor in each backward pass after the first."""

    class Growing(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.factor = 1.0
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            factor, ctx.factor = ctx.factor, ctx.factor * growth
            return gradient * factor

    return deep(lambda m, x: m.layers[6:](Growing.apply(m.layers[:6](x))))


def test_a_gradient_that_has_grown_a_little_in_the_second_pass_stays_within_the_bound():
    model, items = unrepeatable(1.008), floats(6)
    trainer = full_batch_trainer(model, wavy_loss, items, 1e-3, recompute=True)
    trainer.step()
    items[:] = [items[0]] * len(items)
    trainer.step()
    assert paths(trainer).looped == 0
    assert norm(released_sum(model, 1)) == pytest.approx(1e-3, rel=1e-9)


@pytest.mark.parametrize("growth", [1.5, 0.0, math.nan])
def test_a_backward_pass_that_does_not_repeat_is_still_exact(growth):
    model, items = unrepeatable(growth), floats(6)
    expected = clipped_sum(example_gradients(model, wavy_loss, items), 1.0)
    trainer = full_batch_trainer(model, wavy_loss, items, recompute=True)
    with pytest.warns(hushgrad.FallbackWarning, match="when it is run again"):
        for _ in range(3):
            trainer.step()
            assert_close(released_sum(model, len(items)), expected)
    assert "turn recompute off" in hushgrad.verify(model, wavy_loss, items, recompute=True).remedy


class Overwriting(torch.autograd.Function):
    """Like a fused kernel, it writes its result over the gradient that it is given, unknown to autograd."""

    @staticmethod
    def forward(ctx, x):
        return 50 * x

    @staticmethod
    def backward(ctx, gradient):
        gradient.data.mul_(50)
        return gradient


@pytest.mark.parametrize("tied", [False, True], ids=["for its group", "for its next use"])
def test_a_record_that_waits_is_safe_from_a_backward_function_that_overwrites_its_gradient(tied):
    def run(m, x):
        for block in m.blocks:
            x = (Overwriting.apply(block[0](x.sin()) / 50) + block[-1](x)).tanh()
        return x

    blocks = (nn.ModuleList(nn.Linear(6, 6, bias=False) for _ in range(2 - tied)) for _ in range(4))
    model, items = Net(run, blocks=nn.ModuleList(blocks)).double(), floats(6)
    gradients, bounds, expected = example_gradients(model, wavy_loss, items), {}, {}
    for group in (f"blocks.{index}" for index in range(4)):
        parts = [{name: part for name, part in each.items() if name.startswith(group)} for each in gradients]
        bounds[group] = splitting_bound(parts)
        expected |= clipped_sum(parts, bounds[group])
    clipping = hushgrad.PerLayerClipping(bounds)
    trainer = full_batch_trainer(model, wavy_loss, items, clipping=clipping, recompute=True)
    trainer.step()
    assert paths(trainer).looped == 0
    assert_close(released_sum(model, len(items)), expected)


def test_a_hook_that_reverses_the_losses_gradient_in_place_does_so_in_both_passes():
    def loss_fn(model, x):
        losses = wavy_loss(model, x)
        if losses.requires_grad:
            losses.register_hook(lambda gradient: gradient.neg_())
        return losses

    assert_step_is_exact(deep(), loss_fn, floats(6), recompute=True)


def verdict_on(operation, checkpointed, recompute):
    def run(m, x):
        def block(x):
            return m.b(operation(m.a(x)))

        return checkpoint(block, x, use_reentrant=False) if checkpointed else block(x)

    torch.manual_seed(0)
    model = Net(run, a=nn.Linear(3, 4), b=nn.Linear(4, 2)).double()
    trainer = full_batch_trainer(model, wavy_loss, floats(2, 3), recompute=recompute)
    trainer.step()
    return paths(trainer).independence, trainer.fallback_reason


@pytest.mark.parametrize(
    ("name", "checkpointed"), [("a check in the backward pass", False), ("a check that raises", True)]
)
def test_a_check_that_each_backward_pass_makes_is_not_taken_for_mixing(name, checkpointed):
    assert verdict_on(HONEST[name], checkpointed, True) == ("proved", None)


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore::hushgrad.FallbackWarning")
@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("operation", [*MIXERS.values(), *HONEST.values()], ids=[*MIXERS, *HONEST])
def test_the_proof_has_the_verdict_that_it_has_with_one_backward_pass(operation, checkpointed):
    assert verdict_on(operation, checkpointed, True) == verdict_on(operation, checkpointed, False)


def test_verify_tells_what_a_pass_keeps():
    plain, twice = (
        hushgrad.verify(deep(), wavy_loss, floats(40, 6), recompute=recompute) for recompute in (False, True)
    )
    assert plain and twice and twice.fast and twice.independence == "proved"
    assert plain.kept_bytes == twice.kept_bytes == 4 * 5 * 6 * 6 * 8
    assert "keeps up to 1.1 KiB for each example" in str(plain) and "recompute=True" in str(plain)


@pytest.mark.parametrize(
    ("recompute", "advice"),
    [(False, r"had kept 0\.\d MiB .* recompute=True frees"), (True, "lower micro_batch_size")],
)
def test_an_error_for_lack_of_memory_gives_advice(recompute, advice):
    def run(m, x):
        first = m.layers[:2](x)
        first.register_hook(lambda _: torch.empty(2**60, dtype=torch.uint8) if trainer.steps_taken else None)
        return m.layers[2:](first)

    trainer = full_batch_trainer(deep(run), wavy_loss, floats(6), recompute=recompute, micro_batch_size=6)
    trainer.step()
    with pytest.raises(RuntimeError, match=advice):
        trainer.step()
    assert trainer.steps_taken == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [({"recompute": 1}, "True or False"), ({"recompute": True, "compile": True}, "Leave out")],
)
def test_bad_settings(options, message):
    with pytest.raises(hushgrad.HushgradError, match=message):
        tiny_trainer(TinyModel(), **options)


def test_the_opacus_front_refuses_it():
    model, loader = deep(), torch.utils.data.DataLoader(floats(6), 2)
    settings = {"noise_multiplier": 1.0, "max_grad_norm": 1.0, "recompute": True}
    with pytest.raises(hushgrad.HushgradError, match=r"Use PrivateTrainer\(recompute=True\)"):
        hushgrad.opacus.PrivacyEngine().make_private(
            module=model, optimizer=torch.optim.SGD(model.parameters()), data_loader=loader, **settings
        )
