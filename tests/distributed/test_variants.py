"""The ways in which users shard, freeze and checkpoint, all in one group of two ranks."""

import functools
import itertools
import tempfile
import warnings

import pytest
import torch
import torch.distributed as dist
from support.layouts import (
    TinyModel,
    samples_of,
    serial_run,
    spread,
    tiny_data,
    tiny_loss,
    tiny_trainer,
    weights_of,
    whole,
)
from support.modules import Net, floats, wavy_loss
from support.oracle import assert_close, clipped_sum, example_gradients, full_batch_trainer, splitting_bound
from support.paths import paths
from support.ranks import results_of, run_cases, run_ranks
from torch import nn

import hushgrad

LAYOUTS = ["ddp", "fsdp"]
ARCHITECTURES = ["gpt2", "t5", "vit", "lora"]
# (use_reentrant, or None for no checkpointing; reshard_after_forward; method)
RECOMPUTING = [
    *itertools.product([None, False, True], [False, True], ["auto"]),
    (False, False, "loop"),
    (True, True, "loop"),
]
MOVES = [("one", "fsdp"), ("fsdp", "ddp"), ("ddp", "one"), ("fsdp", "one"), ("fsdp", "fsdp")]


def checkpointed(reentrant, reshard, method):
    model = spread(TinyModel(reentrant=reentrant), "fsdp", reshard_after_forward=reshard)
    trainer = tiny_trainer(model, method=method)
    for _ in trainer:
        with torch.no_grad():
            tiny_loss(model, torch.stack(tiny_data()))  # an evaluation between steps
    assert (paths(trainer).looped > 0) == (method == "loop")
    return weights_of(model)


def freeze(model, step):
    model = getattr(model, "module", model)
    model.blocks[0].requires_grad_(step >= 2)
    model.blocks[1].up.requires_grad_(step != 1)
    model.embed.requires_grad_(step != 4)


def frozen(layout):
    model = TinyModel()
    if layout == "fsdp":
        freeze(model, 0)
    trainer = tiny_trainer(model := spread(model, layout))
    for step in range(5):
        freeze(model, step)
        trainer.step()
    assert paths(trainer).looped == 0
    return weights_of(model)


def in_bf16(method):
    from torch.distributed.fsdp import MixedPrecisionPolicy

    model = spread(TinyModel().float(), "fsdp", mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    trainer = full_batch_trainer(model, tiny_loss, tiny_data(), 8.0, method=method)
    trainer.step()
    assert (paths(trainer).looped > 0) == (method == "loop")
    return {name: whole(parameter.grad) * 12 for name, parameter in model.named_parameters()}


def architecture(name):
    from support.architectures import FAST

    case = FAST[name]
    gradients = example_gradients(case.build(), case.loss_fn, case.items(), case.collate_fn)
    model = case.build()
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    inner = {child for each in lists for block in each for child in block.modules()}
    spread(model, "fsdp", [block for each in lists if each not in inner for block in each])
    bound = splitting_bound(gradients)
    trainer = full_batch_trainer(model, case.loss_fn, case.items(), bound, collate_fn=case.collate_fn)
    trainer.step()
    assert paths(trainer).looped == 0
    found = {name: whole(p.grad) * 5 for name, p in model.named_parameters() if p.requires_grad}
    return found, clipped_sum(gradients, bound), case.tolerance


def frozen_input():
    torch.manual_seed(0)
    fixed = nn.Parameter(torch.randn(1, 8), requires_grad=False)
    model = Net(lambda m, x: m.layer(m.fixed.expand(len(x), 8)) * x, fixed=fixed, layer=nn.Linear(8, 8))
    gradients = example_gradients(model.double(), wavy_loss, items := floats(8, count=6))
    trainer = full_batch_trainer(
        spread(model, "fsdp root"), wavy_loss, items, bound := splitting_bound(gradients)
    )
    with pytest.warns(hushgrad.FallbackWarning, match="overwrites or frees"):
        trainer.step()
    found = {name: whole(p.grad) * 6 for name, p in model.named_parameters() if p.requires_grad}
    return found, clipped_sum(gradients, bound)


def one_rank_logs(layout):
    def loss_fn(model, tokens):
        losses = tiny_loss(model, tokens)
        return losses + 0 * losses.sum().item() if dist.get_rank() == 1 else losses

    trainer = tiny_trainer(model := spread(TinyModel(), layout), loss_fn=loss_fn, batch_size=12)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(progress=False)
    return weights_of(model), [str(w.message) for w in caught if w.category is hushgrad.FallbackWarning]


def unequal_inputs(layout):
    """At a rate of 1, rank 1 gets the odd items, which are ten times as large."""
    model = spread(
        Net(lambda m, x: m.a(x), a=nn.Linear(2, 2, bias=False)), layout.replace("fsdp", "fsdp root")
    )
    items = [torch.full((2,), 10.0 if index % 2 else 1.0) + index / 100 for index in range(8)]
    clipping = hushgrad.AdaptiveClipping(1.0, 0.75, 1.0)
    trainer = full_batch_trainer(model, lambda m, x: m(x).sum(1), items, clipping=clipping, steps=25)
    return [step.max_norm for step in trainer]


def unseeded_noise(layout):
    torch.manual_seed(0)
    model = spread(nn.Linear(100, 200, bias=False), layout.replace("fsdp", "fsdp root"))
    torch.manual_seed(dist.get_rank())
    full_batch_trainer(model, lambda m, x: m(x).sum(1), torch.zeros(4, 100), 3.0, noise_multiplier=2.0).step()
    return whole(next(model.parameters()).grad)


def reductions():
    trainer, calls = tiny_trainer(spread(TinyModel(), "ddp"), micro_batch_size=1), []
    all_reduce = dist.all_reduce
    dist.all_reduce = lambda tensor, **options: calls.append(tensor.numel()) or all_reduce(tensor, **options)
    try:
        trainer.step()
    finally:
        dist.all_reduce = all_reduce
    return calls


def held_elements():
    trainer = tiny_trainer(model := spread(TinyModel(), "fsdp"), optimizer="adam")
    trainer.step()
    state = trainer._optimizer.state
    return [
        sum(state[p][key].to_local().numel() for p in model.parameters()) for key in ("exp_avg", "exp_avg_sq")
    ]


def with_an_empty_parameter():
    model = TinyModel()
    model.empty = nn.Parameter(torch.zeros(0, 4).double())
    tiny_trainer(model := spread(model, "fsdp")).fit(progress=False)
    return {name: weight for name, weight in weights_of(model).items() if name != "empty"}


def with_a_delayed_reduction():
    model = TinyModel()
    first, *others = model.named_parameters()
    options = {"delay_all_reduce_named_params": others, "param_to_hook_all_reduce": first[1]}
    with pytest.raises(hushgrad.HushgradError) as refusal:
        tiny_trainer(nn.parallel.DistributedDataParallel(model, **options))
    return str(refusal.value)


def moved(first, second, folder):
    def start(layout, seed):
        model = spread(TinyModel(seed), layout)
        return model, tiny_trainer(model, "adaptive", "adam", noise_multiplier=1.0)

    path = f"{folder}/{first}-{second}"
    if first != "one" or dist.get_rank() == 0:
        _, trainer = start(first, 0)
        trainer.step()
        trainer.step()
        trainer.save(path)
    dist.barrier()
    model, trainer = start(second, 1)
    trainer.load(path)
    trainer.fit(progress=False)
    return weights_of(model), trainer.max_norm, trainer.epsilon()


def run_all(folder):
    calls = [
        *((checkpointed, *case) for case in RECOMPUTING),
        *itertools.product([frozen, one_rank_logs, unequal_inputs, unseeded_noise], LAYOUTS),
        *itertools.product([in_bf16], ["auto", "loop"]),
        (frozen_input,),
        (reductions,),
        (held_elements,),
        (with_an_empty_parameter,),
        (with_a_delayed_reduction,),
    ]
    cases = {(run.__name__, *args): functools.partial(run, *args) for run, *args in calls}
    return run_cases(cases | {("moved", *move): functools.partial(moved, *move, folder) for move in MOVES})


@pytest.fixture(scope="module")
def on_ranks():
    with tempfile.TemporaryDirectory() as folder:
        outcomes = run_ranks(run_all, 2, folder)
    return lambda *name: results_of(outcomes, name)


@functools.cache
def expected(between=None):
    return serial_run(TinyModel(), "fixed", "sgd", samples_of(tiny_trainer(TinyModel())), between=between)[0]


@pytest.mark.parametrize(("reentrant", "reshard", "method"), RECOMPUTING)
def test_checkpointing_and_resharding(on_ranks, reentrant, reshard, method):
    for weights in on_ranks("checkpointed", reentrant, reshard, method):
        assert_close(weights, expected())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_freezing_and_unfreezing_between_steps(on_ranks, layout):
    for weights in on_ranks("frozen", layout):
        assert_close(weights, expected(freeze))


@pytest.mark.parametrize("method", ["auto", "loop"])
def test_a_bf16_policy_keeps_the_sums_in_fp32(on_ranks, method):
    for found in on_ranks("in_bf16", method):
        assert_close(found, clipped_sum(example_gradients(TinyModel(), tiny_loss, tiny_data()), 8.0), 0.05)
        assert not torch.equal(found["embed.weight"] / 12, (found["embed.weight"] / 12).bfloat16().float())


@pytest.mark.heavy
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_stock_models_under_fsdp(name):
    for found, wanted, tolerance in run_ranks(architecture, 2, name):
        assert_close(found, wanted, tolerance)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_if_one_rank_must_fall_back_those_that_share_its_collectives_do(on_ranks, layout):
    for rank, (weights, notices) in enumerate(on_ranks("one_rank_logs", layout)):
        assert_close(weights, serial_run(TinyModel(), "fixed", "sgd", [range(12)] * 5, 12)[0])
        assert len(notices) == (rank == 1 or layout != "ddp") and all(
            "leaves for Python" in text for text in notices
        )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ranks_with_unequal_inputs_share_one_bound(on_ranks, layout):
    first, second = on_ranks("unequal_inputs", layout)
    assert first == second and 15 < first[-1] < 30  # rank 0's norms are near 2, and rank 1's near 20


@pytest.mark.parametrize("layout", LAYOUTS)
def test_noise_is_added_once_and_replicas_stay_equal_without_a_seed(on_ranks, layout):
    first, second = on_ranks("unseeded_noise", layout)
    assert torch.equal(first, second)
    assert float(first.std()) == pytest.approx(2 * 3 / 4, rel=0.04)
    assert abs(first.view(2, -1).corrcoef()[0, 1]) < 0.06, "the halves that two ranks hold"


def test_a_layers_input_that_fsdp_frees_before_the_norms_are_taken(on_ranks):
    for found, wanted in on_ranks("frozen_input"):
        assert_close(found, wanted)


def test_an_empty_parameter_under_fsdp(on_ranks):
    for weights in on_ranks("with_an_empty_parameter"):
        assert_close(weights, expected())


def test_a_reduction_that_ddp_would_make_before_clipping_is_refused(on_ranks):
    for message in on_ranks("with_a_delayed_reduction"):
        assert "delay_all_reduce_named_params" in message


def test_ddp_reduces_once_for_all_micro_batches(on_ranks):
    elements = sum(parameter.numel() for parameter in TinyModel().parameters())
    for calls in on_ranks("reductions"):
        assert [size for size in calls if size > 10] == [elements]


def test_the_optimizer_state_is_sharded(on_ranks):
    elements = sum(parameter.numel() for parameter in TinyModel().parameters())
    for sizes in zip(*on_ranks("held_elements"), strict=True):
        assert sum(sizes) == elements and max(sizes) < 0.6 * elements


@pytest.mark.parametrize("move", MOVES, ids=" to ".join)
def test_a_run_resumes_under_another_layout(on_ranks, move):
    trainer = tiny_trainer(model := TinyModel(), "adaptive", "adam", noise_multiplier=1.0)
    trainer.fit(progress=False)
    for weights, bound, epsilon in on_ranks("moved", *move):
        assert_close(weights, weights_of(model))
        assert (bound, epsilon) == (trainer.max_norm, trainer.epsilon())
