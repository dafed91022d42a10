"""Correlated noise through the whole step, read off the weights."""

import json
import math
import pickle
import random
from pathlib import Path

import pytest
import torch
from support import layouts, recommender
from support.oracle import assert_close
from support.ranks import results_of, run_cases, run_ranks
from support.regression import flat_weights, regression_data, regression_model, regression_trainer
from torch import nn

import hushgrad
from hushgrad import CorrelatedNoise, HushgradError, PrivateLoss, accounting
from hushgrad._storage.checkpoint import manifest
from hushgrad._storage.report import Report
from hushgrad._training import hash_of_model

SIZE, DECAY = 20_000, 0.6
THREE = CorrelatedNoise(3, DECAY)
SCALE = math.sqrt((1 + DECAY**3) / ((1 - DECAY**3) * (1 - DECAY**2)))
HUGE = 2.0**60
DESCENTS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=1.0),
    "fused": lambda parameters: hushgrad.FusedAdam(parameters, lr=HUGE, betas=(0.0, 0.0), eps=HUGE),
}


class Marks:
    """Item i's gradient is on weight i alone, and is clipped. The last `SIZE` weights get noise alone."""

    def __init__(self, items=24, optimizer=DESCENTS["sgd"], **options):
        self.items, self.table = items, nn.Embedding(items + SIZE, 1).double()
        self.optimizer = optimizer(self.table.parameters())
        settings = {
            "batch_size": items // 6,
            "steps": 9,
            "noise_multiplier": 2.0,
            "seed": 0,
            "mechanism": THREE,
        }
        self.trainer = hushgrad.PrivateTrainer(
            self.table,
            self.optimizer,
            torch.arange(items),
            lambda m, i: m(i)[:, 0] * (5 + i),
            **settings | options,
        )

    def sums(self, steps):
        """[steps, weights]: each step's noised sum, over its bound."""
        found = []
        for _ in range(steps):
            before = flat_weights(self.table)
            bound = self.trainer.step().max_norm
            found.append((before - flat_weights(self.table)) * (self.items // 6) / bound)
        return torch.stack(found)


def covariance(steps, starts=(0,)):
    """Of zₜ − λzₜ₋₁, where a filter starts from zero at each of `starts`."""
    matrix = torch.eye(steps, dtype=torch.float64)
    for step in set(range(steps)) - set(starts):
        matrix[step, step - 1] = -DECAY
    return matrix @ matrix.T


def assert_noise(sums, multiplier, expected):
    noise = sums[:, -SIZE:] / (multiplier * SCALE)
    torch.testing.assert_close(noise @ noise.T / SIZE, expected, rtol=0, atol=0.05)


@pytest.mark.parametrize(
    ("options", "multiplier"),
    [
        ({"clipping": hushgrad.FixedClipping(3.0), "micro_batch_size": 2}, 2.0),
        ({"clipping": hushgrad.AutomaticClipping(), "optimizer": DESCENTS["fused"]}, 2.0),
        ({"clipping": hushgrad.PerLayerClipping([3.0])}, 2.0),
        # The bound moves fast, and the current one must multiply both draws. σ⁻² = (σ/0.6)⁻² + (2·1.25)⁻².
        ({"clipping": hushgrad.AdaptiveClipping(3.0, 0.0, 1.0, count_noise_std=1.25)}, 2.0 / 0.6),
        ({"private_loss": PrivateLoss(1.0, share=0.36)}, 2.0 / 0.8),
    ],
    ids=["fixed", "automatic and fused", "per-layer", "adaptive", "private loss"],
)
def test_the_weights_show_the_variance_and_the_correlations(options, multiplier):
    assert_noise(Marks(**options).sums(5), multiplier, covariance(5))


def test_no_item_takes_part_twice_in_a_round_or_leaves_its_group():
    taken = Marks(600, noise_multiplier=0.0, seed=None, steps=12).sums(12)[:, :600].round().view(4, 3, 600)
    assert taken.sum(1).max() == 1 and taken.any(0).sum(0).max() == 1
    assert float(taken.sum()) / 12 == pytest.approx(100, rel=0.15)


def test_a_round_is_charged_at_its_first_step(capsys):
    trainer = regression_trainer(mechanism=THREE, steps=7)
    spent = [trainer.step() and trainer.epsilon() for _ in range(4)]
    trainer.fit()
    rounds = [accounting.epsilon([(1.0, 0.6, count)], 1e-5) for count in (1, 1, 1, 2, 3)]
    assert [*spent, trainer.epsilon()] == rounds and f"ε ≤ {rounds[-1]:.3f}" in capsys.readouterr().err
    assert (trainer.steps_taken, trainer.mechanism) == (7, THREE)
    content = json.loads(trainer.report().json())
    assert (content["format"], content["sampler"], content["steps"]) == (3, "cyclic_poisson", 7)
    assert content["correlated_noise"] == {"groups": 3, "decay": DECAY}
    assert "has not been peer-reviewed" in trainer.report().markdown().partition("|")[0]


def test_noise_correction_subtracts_the_variance_of_both_draws():
    marks = Marks(
        optimizer=lambda parameters: hushgrad.FusedAdam(parameters, betas=(0.0, 0.0), noise_correction=True)
    )
    state = marks.optimizer.state
    for factor in (1, 1 + DECAY**2):
        marks.trainer.step()
        [entry] = state.values()
        assert entry["noise_variance"] == pytest.approx((2.0 * SCALE / 4) ** 2 * factor)
        assert float(entry["exp_avg_sq"][-SIZE:].mean()) == pytest.approx(entry["noise_variance"], rel=0.05)


@pytest.mark.parametrize("rule", ["fixed", "adaptive"])
def test_without_noise_it_is_the_float64_loop_on_its_samples(rule):
    model = layouts.TinyModel()
    trainer = layouts.tiny_trainer(model, rule, mechanism=CorrelatedNoise(2, 0.5))
    expected, bounds = layouts.serial_run(layouts.TinyModel(), rule, "sgd", layouts.samples_of(trainer))
    assert [step.max_norm for step in trainer] == pytest.approx(bounds)
    assert_close(layouts.weights_of(model), expected)


@pytest.mark.parametrize("stash", [False, True])
def test_a_pipeline_gives_the_same_noise_a_step_later(stash):
    """With a loss whose gradient is constant, the delay changes nothing in the end."""
    ends = []
    for piped in (False, True):
        model = recommender.Recommender()
        pipeline = hushgrad.SemiSync(recommender.lookups_of(model), stash_gradients=stash) if piped else None
        recommender.private_trainer(
            model,
            loss_fn=lambda model, batch: 0 * recommender.rating_loss(model, batch),
            method="loop",
            noise_multiplier=1.0,
            mechanism=CorrelatedNoise(2, DECAY),
            pipeline=pipeline,
        ).fit(progress=False)
        ends.append(layouts.weights_of(model))
    assert_close(*ends)


def test_bad_input_is_refused():
    with pytest.raises(HushgradError, match="either lazy_noise or mechanism"):
        Marks(lazy_noise=True)
    with pytest.raises(HushgradError, match=r"Give hushgrad\.CorrelatedNoise"):
        Marks(mechanism="correlated")


class Shuffled:
    def __init__(self, jitter):
        self.data, self.order, self.jitter = regression_data(), list(range(40)), jitter

    def __len__(self):
        return 40

    def __getitem__(self, index):
        x, y = self.data[self.order[index]]
        return x + self.jitter(), y


@pytest.mark.filterwarnings("error")
def test_a_dataset_that_is_shuffled_under_its_groups_gets_a_warning_and_augmentation_gets_none():
    regression_trainer(dataset=Shuffled(random.Random(0).random), mechanism=THREE).fit(progress=False)
    dataset = Shuffled(lambda: random.random() + torch.rand(()))
    trainer = regression_trainer(dataset=dataset, mechanism=THREE)
    trainer.step()
    trainer.step()
    dataset.order.reverse()
    trainer.step()
    with pytest.raises(UserWarning, match="can change its group"):
        trainer.step()
    assert trainer.steps_taken == 3


def test_the_seeds_hash_is_salted_and_stays_out_of_reports(tmp_path):
    marks = set()
    for _ in range(2):
        trainer = regression_trainer(mechanism=THREE)
        trainer.save(tmp_path)
        mark = manifest.read(tmp_path).ledger.seed_fingerprint[-16:]
        assert mark.encode() not in pickle.dumps([trainer.report(), Report.load(tmp_path)])
        marks.add(mark)
    assert len(marks) == 2


@pytest.mark.parametrize(
    ("part", "key", "value"),
    [
        ("plan", "groups", 0),
        ("plan", "groups", 1),
        ("plan", "decay", 1.0),
        ("ledger", "prepaid_steps", 9),
        ("ledger", "restarts", [1, 2]),
        ("ledger", "restarts", [7]),
        ("ledger", "losses", ["1"]),
        ("ledger", "seed_fingerprint", 5),
        ("state", "provenance", {"lineage": {"a": 99}}),
        (None, "state", []),
        (None, "version", "<img src=x>"),
    ],
)
def test_an_edited_account_is_refused_though_its_checksum_fits(part, key, value, tmp_path):
    content = json.loads((Path(__file__).parents[1] / "stored/format-2/checkpoint.json").read_text("utf-8"))
    del content["format"], content["checksum"]
    content.get(part, content)[key] = value
    content |= {"format": 2, "checksum": manifest._checksum(content)}
    (tmp_path / "checkpoint.json").write_text(json.dumps(content))
    with pytest.raises(HushgradError, match="damaged"):
        regression_trainer(earlier=tmp_path)


def stored_run(**options):
    model = regression_model()
    settings = {"mechanism": THREE, "private_loss": PrivateLoss(4.0), "clipping": hushgrad.AdaptiveClipping()}
    settings |= {"earlier": Path(__file__).parents[1] / "stored/format-1", "steps": 7, "epsilon": 8.0}
    optimizer = hushgrad.FusedAdam(model.parameters(), lr=0.05)
    return model, regression_trainer(model, optimizer=optimizer, noise_multiplier=None, **settings | options)


def test_format_2_opens_and_a_seeded_run_goes_on_within_its_round(tmp_path):
    """The stored run is `stored_run()` after four steps, inside a round. It is never written again."""
    stored = Path(__file__).parents[1] / "stored/format-2"
    old = json.loads((stored / "checkpoint.json").read_text("utf-8"))
    _, resumed = stored_run(num_workers=1)
    resumed.load(stored)
    assert (resumed.steps_taken, resumed.max_norm) == (4, old["bound"])
    resumed.fit(progress=False)
    content = json.loads(resumed.report().json())
    assert content["losses"][:4] == old["ledger"]["losses"] and len(content["earlier"]) == 1
    assert (content["steps"], content["restarts"]) == (7, []) and content["epsilon"] <= 8

    resumed.save(tmp_path)
    assert json.loads((tmp_path / "checkpoint.json").read_text("utf-8"))["format"] == manifest.FORMAT
    with pytest.raises(HushgradError, match="groups 3 against 2"):
        stored_run(mechanism=CorrelatedNoise(2, DECAY))[1].load(stored)


@pytest.mark.parametrize(("before", "after"), [(None, None), (0, None), (None, 0), (0, 1)])
def test_a_new_key_starts_the_filter_and_the_round_anew(before, after, tmp_path):
    first, second = Marks(seed=before), Marks(seed=after)
    sums = first.sums(4)
    first.trainer.save(tmp_path)
    second.trainer.load(tmp_path)
    noise = torch.cat([sums, second.sums(3)])[:, -SIZE:] / (2.0 * SCALE)
    torch.testing.assert_close(noise @ noise.T / SIZE, covariance(7, starts=(0, 4)), rtol=0, atol=0.09)
    assert second.trainer.epsilon() == accounting.epsilon([(2.0, 0.5, 2 + 1)], 1e-5)
    second.trainer.step()
    ledger = second.trainer._step.ledger
    assert [ledger.history_at(steps, 3)[0].steps for steps in range(9)] == [0, 1, 1, 1, 2, 3, 3, 3, 4]
    keys = [run.trainer._step.keys.groups for run in (first, second)]
    assert keys[0] != keys[1]


def resumed_after(steps, folder):
    def build():
        return regression_trainer(mechanism=THREE, steps=9, epsilon=4.0, noise_multiplier=None, seed=None)

    first, second = build(), build()
    for _ in range(steps):
        first.step()
    first.save(folder)
    second.load(folder)
    second.save(folder)
    (third := build()).load(folder)
    assert (third.noise_multiplier, third.total_steps) == (second.noise_multiplier, second.total_steps)
    third.fit(progress=False)
    assert 0.98 * 4 < third.epsilon() <= 4
    return third.noise_multiplier / first.noise_multiplier, third.steps_taken


def test_a_round_that_is_cut_short_is_paid_for_within_the_target(tmp_path):
    assert resumed_after(3, tmp_path) == (1, 9)
    factor, steps = resumed_after(4, tmp_path)
    assert 1.1 < factor < 1.5 and steps == 9
    with pytest.warns(UserWarning, match="ends here, after 7 of 9 steps"):
        assert resumed_after(7, tmp_path) == (1, 7)


def spread_run(layout, optimizer, folder):
    model = layouts.spread(layouts.TinyModel(), layout)
    options = {
        "noise_multiplier": 1.0,
        "mechanism": CorrelatedNoise(2, DECAY),
        "private_loss": PrivateLoss(4.0),
    }
    trainer = layouts.tiny_trainer(model, "adaptive", optimizer, **options)
    trainer.step()
    trainer.save(folder)
    trainer.load(folder)
    trainer.fit(progress=False)
    trainer.save(folder)
    digests = [
        json.loads(report.json())["weights_sha256"] for report in (trainer.report(), Report.load(folder))
    ]
    mean = hushgrad.private_mean(
        model, layouts.tiny_data(5), layouts.tiny_loss, epsilon=1.0, high=9.0, seed=0
    )
    return layouts.weights_of(model), [*trainer.report().losses, trainer.epsilon(), mean.value], digests


def sharded_tables(layout):
    model = recommender.laid_out(layout)
    pipeline = hushgrad.SemiSync(recommender.lookups_of(model))
    options = {"noise_multiplier": 1.0, "mechanism": CorrelatedNoise(2, DECAY), "pipeline": pipeline}
    recommender.private_trainer(model, **options).fit(progress=False)
    return recommender.plain_weights(model)


SPREAD = {"ddp": "sgd", "fsdp": "adam", "hsdp": "adam"}


def on_ranks(folder):
    cases = {name: lambda name=name: spread_run(name, SPREAD[name], folder / name) for name in SPREAD}
    return run_cases(cases | {"tables": lambda: sharded_tables("ddp")})


def test_every_layout_gives_the_weights_losses_hash_and_mean_of_one_process(tmp_path):
    outcomes = run_ranks(on_ranks, 2, tmp_path)
    for layout, optimizer in SPREAD.items():
        weights, figures, _ = spread_run("one", optimizer, tmp_path / "one")
        for found, own_figures, (live, saved) in results_of(outcomes, layout):
            assert_close(found, weights)
            assert own_figures == pytest.approx(figures, rel=1e-9)
            model = layouts.TinyModel()
            model.load_state_dict(found, strict=False)
            assert saved == hash_of_model(model) and live == (saved if layout == "ddp" else None)
    for found in results_of(outcomes, "tables"):
        assert_close(found, sharded_tables("one"))
