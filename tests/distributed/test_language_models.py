"""Experts, and a head without logits, under FSDP2."""

from functools import partial

import pytest
from support.architectures import FAST, ROUTED, labels_of, pad
from support.layouts import spread, whole
from support.oracle import assert_close, clipped_sum, example_gradients, full_batch_trainer, splitting_bound
from support.paths import kinds_of_terms, paths
from support.ranks import BACKENDS, results_of, run_cases, run_ranks

from hushgrad._training.language_models import TokenLosses

MODELS = {"mixtral": ROUTED["mixtral"], "lora": ROUTED["mixtral with lora"], "tied": FAST["llama"]}
CASES = [("mixtral", "head apart"), ("lora", "head in root"), ("tied", "head in root"), ("tied", "recompute")]


def expected(name):
    architecture = MODELS[name]
    gradients = example_gradients(architecture.build(), architecture.loss_fn, architecture.items(), pad)
    return clipped_sum(gradients, bound := splitting_bound(gradients)), bound


def sharded_sum(name, variant, bound):
    model, items = MODELS[name].build(), MODELS[name].items()
    token_losses, blocks = TokenLosses.of(model), [*model.get_decoder().layers]
    spread(model, "fsdp", blocks + [model.lm_head] * (variant == "head apart"))

    def loss_fn(model, batch):
        return token_losses.mean(model, {**batch, "use_cache": False}, labels_of(batch))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hushgrad._kernels.head._LEAST_CHUNK", 1)
        patch.setattr("hushgrad._kernels.head._WIDTHS_IN_A_CHUNK", 1)
        patch.setattr("hushgrad._per_example.rules.head._KEPT_ELEMENTS", 0)
        kinds, options = kinds_of_terms(patch), {"method": "ghost", "recompute": variant == "recompute"}
        trainer = full_batch_trainer(model, loss_fn, items, bound, collate_fn=pad, **options)
        trainer.step()
    assert token_losses.fuses_head and paths(trainer).looped == 0
    sums = {name: whole(p.grad) * len(items) for name, p in model.named_parameters() if p.requires_grad}
    return sums, set().union(*kinds.values())


def run_all(bounds):
    return run_cases({case: partial(sharded_sum, *case, bounds[case[0]]) for case in CASES})


@pytest.fixture(scope="module", params=BACKENDS)
def on_ranks(request):
    return run_ranks(run_all, 2, {name: expected(name)[1] for name in MODELS}, backend=request.param)


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.heavy
def test_equals_the_loop(on_ranks, case):
    wanted = {"mixtral": {"Grouped", "Chunked"}, "lora": {"Grouped"}, "tied": {"Chunked"}}[case[0]]
    for sums, kinds in results_of(on_ranks, case):
        assert_close(sums, expected(case[0])[0], 1e-4)
        assert case[1] == "recompute" or wanted <= kinds
