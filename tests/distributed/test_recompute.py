"""`recompute=True` under every layout."""

import functools

import pytest
import torch.distributed as dist
from support import recommender
from support.layouts import (
    TinyModel,
    samples_of,
    serial_run,
    spread,
    tiny_data,
    tiny_loss,
    tiny_trainer,
    weights_of,
)
from support.oracle import assert_close
from support.paths import paths
from support.ranks import BACKENDS, results_of, run_cases, run_ranks

import hushgrad
from hushgrad._per_example.factors.held import HeldSums

# (layout, rule, use_reentrant or None for no checkpointing)
CASES = [("ddp", "adaptive", False), ("fsdp", "per-layer", False), ("fsdp root", "fixed", None)]
MORE = [(2, "fsdp", "automatic", True), (2, "fsdp blocks", "adaptive", None), (4, "hsdp", "adaptive", False)]
ONE_PASS = hushgrad.PerLayerClipping([1.0 for _ in TinyModel().parameters()])


def trained(layout, rule, reentrant, recompute=True, **options):
    model = spread(TinyModel(reentrant=reentrant), layout)
    trainer = tiny_trainer(model, rule, steps=4, micro_batch_size=2, recompute=recompute, **options)
    trainer.fit(progress=False)
    assert paths(trainer).looped == 0
    return weights_of(model)


def in_one_pass(layout, recompute=True):
    return trained(layout, "fixed", False, recompute, clipping=ONE_PASS, noise_multiplier=1.0)


def with_tables(layout, recompute=True):
    model = recommender.laid_out(layout)
    pipeline = hushgrad.SemiSync(recommender.lookups_of(model))
    trainer = recommender.private_trainer(model, pipeline=pipeline, noise_multiplier=1.0, recompute=recompute)
    trainer.fit(progress=False)
    assert paths(trainer).looped == 0
    return recommender.plain_weights(model)


def on_different_routes():
    """One rank uses a parameter twice, to the same effect, and so has its sum later than the other."""
    model = TinyModel()
    if dist.get_rank():
        up = model.blocks[1].up
        up.forward = lambda x, once=up.forward: (once(x) + once(x)) / 2
    trainer = tiny_trainer(spread(model, "fsdp"), steps=4, recompute=True)
    trainer.step()
    trainer._step.engine._uses["blocks.1.up.weight"] = 1 + 2 * dist.get_rank()
    trainer.fit(progress=False)
    assert paths(trainer).looped == 0
    return weights_of(model)


def whole_sums_at_once():
    held, add = [], HeldSums.add

    def counting(sums, *given):
        add(sums, *given)
        held.append({name.split(".")[1] for name in sums.dense if name.startswith("blocks")})

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(HeldSums, "add", counting)
        tiny_trainer(spread(TinyModel(), "fsdp"), recompute=True).step()
    return held


def verified():
    result = hushgrad.verify(spread(TinyModel(), "fsdp"), tiny_loss, tiny_data(5), recompute=True)
    return result.exact and result.fast


def run_all(calls):
    return run_cases({call: functools.partial(globals()[call[0]], *call[1:]) for call in calls})


@pytest.fixture(scope="module", params=BACKENDS)
def on_ranks(request):
    calls = [("trained", *case) for case in CASES] + [("in_one_pass", "fsdp"), ("with_tables", "fsdp")]
    calls += [("on_different_routes",), ("whole_sums_at_once",), ("verified",)]
    outcomes = run_ranks(run_all, 2, calls, backend=request.param)
    return lambda *name: results_of(outcomes, name)


def expected(rule):
    return serial_run(TinyModel(), rule, "sgd", samples_of(tiny_trainer(TinyModel(), steps=4)))[0]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_equals_the_loop(on_ranks, case):
    for weights in on_ranks("trained", *case):
        assert_close(weights, expected(case[1]))


@pytest.mark.heavy
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", MORE, ids=str)
def test_equals_the_loop_in_more_layouts(case, backend):
    call = "trained", *case[1:]
    for weights in results_of(run_ranks(run_all, case[0], [call], backend=backend), call):
        assert_close(weights, expected(case[2]))


@pytest.mark.parametrize("run", [in_one_pass, with_tables])
def test_with_noise_equals_one_process_that_keeps_its_records(on_ranks, run):
    for weights in on_ranks(run.__name__, "fsdp"):
        assert_close(weights, run("one", recompute=False))


def test_ranks_may_have_a_sum_ready_at_different_times(on_ranks):
    for weights in on_ranks("on_different_routes"):
        assert_close(weights, expected("fixed"))


def test_under_fsdp2_a_rank_holds_one_blocks_whole_sums_at_a_time(on_ranks):
    for held in on_ranks("whole_sums_at_once"):
        assert {"0"} in held and {"1"} in held and {"0", "1"} not in held


def test_verify_agrees(on_ranks):
    assert on_ranks("verified") == [True, True]
