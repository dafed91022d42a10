"""The compiled pass makes the same records as the eager one, and is never stale."""

import functools
import warnings

import pytest
import torch
import torch.nn.functional as F
from support.architectures import FAST
from support.layouts import TinyModel, spread, tiny_trainer, weights_of
from support.modules import Net, floats, wavy_loss
from support.operations import CASES
from support.oracle import (
    assert_close,
    assert_step_is_exact,
    clipped_sum,
    example_gradients,
    full_batch_trainer,
    released_sum,
    splitting_bound,
)
from support.paths import paths
from support.ranks import results_of, run_cases, run_ranks
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

import hushgrad
from hushgrad._per_example.compiled import capture

pytestmark = pytest.mark.filterwarnings("error:The step is not compiled")
heavy = functools.partial(pytest.param, marks=pytest.mark.heavy)
UNTRACEABLE = {"dora": "cannot trace it"}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("case", [name if row % 3 == 0 else heavy(name) for row, name in enumerate(CASES)])
def test_operations_equal_the_loop(case, without_inductor):
    model, items = CASES[case]()
    assert_step_is_exact(model.double(), wavy_loss, items, compile=True)


@pytest.mark.parametrize("name", [name if name == "lora" else heavy(name) for name in FAST])
def test_architectures_equal_the_loop(name, without_inductor):
    case = FAST[name]
    options = {
        "tolerance": case.tolerance,
        "collate_fn": case.collate_fn,
        "runs_eagerly": UNTRACEABLE.get(name),
    }
    assert_step_is_exact(case.build(), case.loss_fn, case.items(), compile=True, **options)


@pytest.mark.parametrize(
    "case",
    ["embedding tied", *map(heavy, ["conv2d", "layer norm", "self-attention", "linear on many tokens"])],
)
def test_operations_through_inductor(case):
    model, items = CASES[case]()
    assert_step_is_exact(model.double(), wavy_loss, items, compile=True)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_cuda_graphs_read_the_weights_in_place_and_follow_the_data(device, monkeypatch):
    """Inductor records at the second call, and replays from the third. On a CPU it is only asked to."""
    from torch._inductor import compile_fx, config

    def listening(graph, inputs, **settings):
        asked.append((config.triton.cudagraphs, [inputs[at].shape for at in settings["static_input_idxs"]]))
        return inner(graph, inputs, **settings)

    asked, inner = [], compile_fx.compile_fx_inner
    monkeypatch.setattr(compile_fx, "compile_fx_inner", listening)
    monkeypatch.setattr("torch._functorch.aot_autograd.should_use_local_autograd_cache", lambda: False)
    model, items = nn.Linear(5, 3).to(device, torch.float64), floats(2, 5, count=8)
    bound = splitting_bound(example_gradients(model, wavy_loss, items))
    trainer = full_batch_trainer(model, wavy_loss, items, bound, micro_batch_size=4, compile="cuda-graph")
    for step in range(3):
        items[step].mul_(-2)
        model.weight.data.mul_(1.1)
        expected = clipped_sum(example_gradients(model, wavy_loss, items), bound)
        trainer.step()
        assert_close(released_sum(model, 8), expected)
    assert (paths(trainer).compiled, asked) == (6, [(True, [(3, 5), (3,)])])


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_architectures_through_inductor(name):
    case = FAST[name]
    options = {"tolerance": case.tolerance, "collate_fn": case.collate_fn}
    assert_step_is_exact(case.build(), case.loss_fn, case.items(), compile=True, **options)


def two_layers(between=torch.tanh):
    return Net(lambda m, x: m.b(between(m.a(x))), a=nn.Linear(3, 16), b=nn.Linear(16, 2)).double()


@pytest.mark.parametrize("method", ["auto", "fast"])
def test_autocast_gives_the_eager_paths_sum(method, without_inductor):
    model, items, sums = two_layers().float(), floats(6, 3, dtype=torch.float32), []
    gradients = example_gradients(model, wavy_loss, items)
    for is_compiled in (False, True):
        trainer = full_batch_trainer(
            model, wavy_loss, items, splitting_bound(gradients), method=method, compile=is_compiled
        )
        with torch.autocast("cpu"):
            trainer.step()
        sums.append(released_sum(model, 5))
    assert paths(trainer).compiled == 1
    assert_close(*sums, 1e-6)
    assert_close(sums[1], clipped_sum(gradients, trainer.max_norm), 0.05)


def padded_text(count=40):
    def run(m, ids):
        block = lambda hidden: F.dropout(m.a(hidden).tanh(), 0.3, m.training)  # noqa: E731
        hidden = checkpoint(block, m.table(ids), use_reentrant=False)
        return (F.linear(m.norm(hidden), m.table.weight).logsumexp(2) * (ids > 0)).sum(1)

    torch.manual_seed(0)
    model = Net(run, table=nn.Embedding(9, 4), a=nn.Linear(4, 4), norm=nn.LayerNorm(4)).double()
    return model, [torch.randint(1, 9, (2 + index % 20,)) for index in range(count)]


@pytest.mark.parametrize("backend", ["none", heavy("inductor")])
def test_a_seeded_run_with_any_sizes_gives_the_eager_weights_from_one_graph(backend, request):
    if backend == "none":
        request.getfixturevalue("without_inductor")
    weights = []
    for is_compiled in (False, True):
        model, items = padded_text()
        options = {"batch_size": 8, "steps": 20, "noise_multiplier": 1.0, "seed": 0, "compile": is_compiled}
        options["collate_fn"] = functools.partial(pad_sequence, batch_first=True)
        trainer = hushgrad.PrivateTrainer(
            model, hushgrad.FusedAdam(model.parameters()), items, Net.__call__, **options
        )
        sizes = {step.diagnostics.batch_size for step in trainer}
        weights.append(model.state_dict())
    assert len(sizes) > 4 and paths(trainer).graphs == 1 and paths(trainer).compiled >= 20
    torch.testing.assert_close(*weights, rtol=1e-9, atol=1e-12)


def test_people_are_compiled(without_inductor):
    model, owners = two_layers(), [0, 0, 1, 2, 2, 2, 3]
    people, norms = hushgrad.PerPerson(floats(3, count=7), owners, max_rows=3), []
    for is_compiled in (False, True):
        trainer = full_batch_trainer(model, wavy_loss, people, compile=is_compiled)
        norms.append(trainer.step().diagnostics.norms)
    assert paths(trainer).compiled == 1  # the two with one row each
    torch.testing.assert_close(*norms)


CHANGES = {
    "a weight in the loss": lambda model, settings: settings.update(weight=2.0),
    "eval mode": lambda model, settings: model.eval(),
    "a frozen parameter": lambda model, settings: model.a.weight.requires_grad_(False),
    "a new hook": lambda model, settings: model.a.register_forward_hook(lambda _, __, output: output * 3),
    "a tensor's value": lambda model, settings: settings["shift"].add_(1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_value_is_never_stale(change, without_inductor):
    def loss_fn(model, x):
        return wavy_loss(model, x + settings["shift"]) * settings["weight"] * (1 + model.training)

    model, items, settings = two_layers(), floats(3), {"weight": 1.0, "shift": torch.zeros(())}
    trainer = full_batch_trainer(model, loss_fn, items, 4.0, compile=True)
    trainer.step()
    CHANGES[change](model, settings)
    trainer.step()
    assert (paths(trainer).compiled, paths(trainer).graphs) == (2, 1 + (change != "a tensor's value"))
    assert_close(released_sum(model, 5), clipped_sum(example_gradients(model, loss_fn, items), 4.0))


def test_a_value_that_keeps_changing_ends_in_the_eager_path(without_inductor):
    def loss_fn(model, x):
        return wavy_loss(model, x) * weight

    model, items = two_layers(), floats(3)
    trainer = full_batch_trainer(model, loss_fn, items, 4.0, compile=True)
    with pytest.warns(UserWarning, match="compiled too often") as caught:
        for weight in range(2, 14):  # noqa: B007
            trainer.step()
            assert_close(released_sum(model, 5), clipped_sum(example_gradients(model, loss_fn, items), 4.0))
    assert len(caught) == 1 and paths(trainer).looped == 0


def test_a_change_that_writes_is_refused_and_one_that_would_mix_cannot(without_inductor):
    def between(hidden):
        if stage == 1:
            model.seen = hidden.detach().sum()
        return hidden.softmax(0 if stage == 2 else 1)

    model, stage, items = two_layers(between), 0, floats(3)
    model.register_buffer("seen", torch.zeros((), dtype=torch.float64))
    trainer = full_batch_trainer(model, wavy_loss, items, compile=True)
    trainer.step()
    stage = 1
    with (
        pytest.raises(hushgrad.HushgradError, match="buffer 'seen'"),
        warnings.catch_warnings(action="ignore"),
    ):
        trainer.step()
    assert model.seen == 0 and trainer.steps_taken == 1
    trainer, stage = full_batch_trainer(model, wavy_loss, items, compile=True), 0
    trainer.step()
    stage = 2
    trainer.step()
    assert (paths(trainer).compiled, paths(trainer).looped) == (2, 0)
    assert_close(released_sum(model, 5), clipped_sum(example_gradients(model, wavy_loss, items), 1.0))


@pytest.mark.parametrize(
    ("between", "cause"),
    [
        (
            lambda h: h if h.isfinite().all() else 1 / 0,
            "cannot trace it (Data-dependent branching, at test_compiled.py",
        ),
        (lambda h: h * h[h == h.amax(1, keepdim=True)][:, None], "depends on the data"),
    ],
)
def test_what_cannot_be_compiled_runs_eagerly_with_one_notice(between, cause, without_inductor):
    assert_step_is_exact(two_layers(between), wavy_loss, floats(3), compile=True, runs_eagerly=cause).step()


def test_a_batch_that_is_changed_in_place_runs_eagerly(without_inductor):
    model, items = two_layers(), floats(3)
    assert_step_is_exact(
        model, lambda m, x: wavy_loss(m, x.div_(9)), items, compile=True, runs_eagerly="in place"
    )


def test_a_machine_without_a_compiler_runs_eagerly():
    settings = {"cpp.cxx": ("no-such-compiler",), "force_disable_caches": True}
    with torch._inductor.config.patch(settings):
        assert_step_is_exact(two_layers(), wavy_loss, floats(3), compile=True, runs_eagerly="C++ compiler")


def test_bad_input_raises_what_it_does_eagerly(without_inductor):
    with pytest.raises(hushgrad.HushgradError, match="compile is 'yes'"):
        full_batch_trainer(two_layers(), wavy_loss, floats(3), compile="yes")
    with pytest.raises(hushgrad.HushgradError, match="one loss per example"):
        full_batch_trainer(two_layers(), lambda m, x: m(x).sum(), floats(3), compile=True).step()


def train(layout, is_compiled, failing_rank=None):
    def backend(graph, *_):
        assert layout == "one" or torch.distributed.get_rank() != failing_rank, "no compiler on this rank"
        return graph

    capture.inductor, inductor = backend, capture.inductor
    try:
        model = spread(TinyModel(), layout)
        trainer = tiny_trainer(
            model, "adaptive", "adam", batch_size=8, steps=4, noise_multiplier=1.0, compile=is_compiled
        )
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", "The step is not compiled")
            trainer.fit(progress=False)
    finally:
        capture.inductor = inductor
    return (
        weights_of(model),
        paths(trainer),
        [str(warning.message) for warning in caught if "not compiled" in str(warning.message)],
    )


ON_RANKS = {
    ("ddp", None): None,
    ("ddp", 1): "no compiler on this rank",
    ("fsdp", None): "the model is sharded",
}


def train_all():
    return run_cases({case: functools.partial(train, case[0], True, case[1]) for case in ON_RANKS})


@pytest.mark.heavy
def test_ranks_equal_one_process_whichever_of_them_compile():
    outcomes, expected = run_ranks(train_all, 2), train("one", False)[0]
    for case in ON_RANKS:
        for rank, (weights, taken, notices) in enumerate(results_of(outcomes, case)):
            cause = ON_RANKS[case] if case[1] in (None, rank) else None
            assert_close(weights, expected)
            assert taken.looped == 0 and (taken.compiled > 0) == (cause is None)
            assert len(notices) == bool(cause) and (cause or "") in "".join(notices)
