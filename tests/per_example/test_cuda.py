"""The whole private step on a GPU."""

import copy

import pytest
import torch
from support.architectures import FAST
from support.layouts import RULES, TinyModel, tiny_data, tiny_loss, tiny_trainer, weights_of
from support.oracle import (
    assert_close,
    assert_step_is_exact,
    clipped_sum,
    example_gradients,
    full_batch_trainer,
    released_sum,
)
from support.paths import paths
from support.recommender import Recommender, lookups_of, plain_weights, private_trainer

import hushgrad

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("method", ["ghost", "fast", "loop"])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-4), (torch.bfloat16, 0.05)]
)
def test_a_step_equals_the_loop(dtype, tolerance, method):
    model = TinyModel().to("cuda", dtype)
    trainer = full_batch_trainer(model, tiny_loss, tiny_data(), 8.0, method=method)
    trainer.step()
    expected = clipped_sum(example_gradients(copy.deepcopy(model).cpu(), tiny_loss, tiny_data()), 8.0)
    assert_close({name: part.cpu() for name, part in released_sum(model, 12).items()}, expected, tolerance)
    assert (paths(trainer).looped > 0) == (method == "loop")


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
@pytest.mark.parametrize("rule", RULES)
def test_a_seeded_run_equals_the_cpus(rule, optimizer):
    models = TinyModel(), TinyModel().cuda()
    for model in models:
        tiny_trainer(model, rule, optimizer, noise_multiplier=1.0).fit(progress=False)
    assert_close(*map(weights_of, models), 1e-4)


@pytest.mark.parametrize("lazy", [False, True])
def test_the_pipeline_equals_the_cpus(lazy):
    models = Recommender(), Recommender().cuda()
    for model in models:
        pipeline = hushgrad.SemiSync(lookups_of(model))
        private_trainer(model, pipeline=pipeline, noise_multiplier=1.0, lazy_noise=lazy).fit(progress=False)
    assert_close(*(plain_weights(model.cpu()) for model in models), 1e-4)


def test_a_deeper_model_makes_the_host_wait_no_more_often():
    def waits(layers):
        model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(layers))).cuda()
        settings = {"batch_size": 16, "steps": 3, "noise_multiplier": 1.0}
        optimizer = hushgrad.FusedAdam(model.parameters())
        trainer = hushgrad.PrivateTrainer(
            model, optimizer, torch.randn(16, 8), lambda m, x: m(x).square().sum(1), **settings
        )
        trainer.step()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pytest.warns(UserWarning, match="synchroniz") as caught:
                trainer.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return len(caught)

    assert waits(6) == waits(2)


@pytest.mark.parametrize("name", ["gpt2", "vit"])
def test_the_compiled_pass_equals_the_loop(name):
    case = FAST[name]
    model, items = case.build(dtype=torch.float32).cuda(), case.items(torch.float32)
    assert_step_is_exact(model, case.loss_fn, items, collate_fn=case.collate_fn, tolerance=1e-2, compile=True)
