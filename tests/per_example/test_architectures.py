"""Stock models, unmodified, on padded batches of varying length."""

import copy

import pytest
import torch
from support.architectures import FAST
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
from support.paths import pass_sizes, paths


def check(case, model, **options):
    settings = {"tolerance": case.tolerance, "collate_fn": case.collate_fn} | options
    return assert_step_is_exact(model, case.loss_fn, case.items(), **settings)


@pytest.mark.parametrize("name", FAST)
def test_fast_path_equals_the_loop(name):
    check(FAST[name], FAST[name].build())


@pytest.mark.parametrize("name", ["gpt2", "bert", "llama", "t5"])
def test_ghost_clipping_throughout_equals_the_loop(name):
    check(FAST[name], FAST[name].build(), method="ghost")


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["gpt2", "t5", "vit", "lora"])
def test_activation_checkpointing(name, reentrant):
    model = FAST[name].build()
    reference = copy.deepcopy(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    check(FAST[name], model, reference=reference)


@pytest.mark.parametrize("name", ["gpt2", "bert", "t5", "vit"])
def test_dropout_raises_no_false_alarm_and_each_example_is_clipped(name):
    case = FAST[name]
    model, items = case.build(0.2, torch.float32), case.items(torch.float32)
    trainer = full_batch_trainer(model, case.loss_fn, items, 1e-3, collate_fn=case.collate_fn)
    first, second = trainer.step(), trainer.step()
    assert paths(trainer).looped == 0
    assert not torch.equal(first.diagnostics.norms, second.diagnostics.norms), "dropout must stay on"
    assert norm(released_sum(model, len(items))) <= 1e-3 * len(items)


@pytest.mark.parametrize("precision", ["autocast", "pure"])
@pytest.mark.parametrize("name", ["gpt2", "llama", "t5", "vit"])
def test_bf16(name, precision):
    case, dtype = FAST[name], torch.bfloat16 if precision == "pure" else torch.float32
    model, items = case.build(dtype=dtype), case.items(dtype)
    gradients = example_gradients(model, case.loss_fn, items, case.collate_fn)
    bound = splitting_bound(gradients)
    trainer = full_batch_trainer(model, case.loss_fn, items, bound, collate_fn=case.collate_fn)
    with torch.autocast("cpu", enabled=precision == "autocast"):
        trainer.step()
    assert paths(trainer).looped == 0
    assert_close(released_sum(model, len(items)), clipped_sum(gradients, bound), 0.1)


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_many_lengths_share_a_few_passes(name, monkeypatch):
    case, sizes = FAST[name], pass_sizes(monkeypatch)
    options = {"collate_fn": case.collate_fn, "tolerance": case.tolerance}
    assert_step_is_exact(case.build(), case.loss_fn, case.items(lengths=range(2, 26)), **options)
    assert len(sizes) <= 3


def test_more_padding_changes_nothing():
    case = FAST["gpt2"]

    def pad_more(items):
        return {name: torch.nn.functional.pad(rows, (0, 6)) for name, rows in case.collate_fn(items).items()}

    sums = [
        private_sum(case.build(), case.loss_fn, case.items(), 1.0, collate_fn=c)
        for c in (case.collate_fn, pad_more)
    ]
    assert_close(*sums)


def test_lora_from_its_zero_start_takes_the_fast_path():
    case = FAST["lora"]
    model = case.build()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.zeros_(parameter)
    check(case, model)
