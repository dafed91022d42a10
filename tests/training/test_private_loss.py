"""The noised loss that a step can release, and the noised mean of a score on held-out data."""

import json
import math
import re

import numpy as np
import pytest
import torch
from scipy import stats
from support.regression import regression_data, regression_model, regression_trainer, squared_error
from torch import nn

import hushgrad
from hushgrad import HushgradError, PrivateLoss, accounting
from hushgrad._core import plots


def given_losses(values, **options):
    """Each item is its own loss."""
    model = nn.Linear(1, 1).double()
    return regression_trainer(
        model,
        dataset=torch.tensor(values, dtype=torch.float64),
        loss_fn=lambda model, x: x + 0 * model(torch.ones_like(x)[:, None])[:, 0],
        **{"batch_size": len(values), "method": "loop"} | options,
    )


def test_without_noise_it_is_the_clipped_centred_sum_over_the_expected_size():
    trainer = given_losses(
        [1.0, 3.0, 1e30, -5.0, math.nan], noise_multiplier=0.0, private_loss=PrivateLoss(4.0)
    )
    assert trainer.step().loss == pytest.approx(2 + (-1 + 1 + 2 - 2 + 0) / 5)
    sampled = given_losses([3.0] * 20, batch_size=5, noise_multiplier=0.0, private_loss=PrivateLoss(4.0))
    steps = list(sampled)
    assert [step.loss for step in steps] == pytest.approx(
        [2 + step.diagnostics.batch_size / 5 for step in steps]
    )
    assert len({step.loss for step in steps}) > 1
    assert "published without noise" in trainer.report().markdown()


def test_its_noise_is_independent_and_has_its_share():
    options = {"noise_multiplier": 3.0, "private_loss": PrivateLoss(4.0, 0.25), "steps": 300}
    trainer = given_losses([2.0, 2.0], batch_size=1, mechanism=hushgrad.CorrelatedNoise(2, 0.9), **options)
    noise = np.array([step.loss - 2 for step in trainer])
    assert stats.kstest(noise, "norm", args=(0, 2 * 3 / 0.5)).pvalue > 0.01
    assert noise.std() == pytest.approx(12, rel=0.12) and abs(np.corrcoef(noise[1:], noise[:-1])[0, 1]) < 0.2


def test_the_three_releases_together_cost_what_sigma_does():
    rng = np.random.default_rng(0)
    for _ in range(10):
        sigma, loss = rng.uniform(0.3, 5), PrivateLoss(rng.uniform(0.1, 9), rng.uniform(0.001, 0.999))
        trainer = regression_trainer(
            noise_multiplier=sigma, private_loss=loss, clipping=hushgrad.AdaptiveClipping()
        )
        gradient, count, total = trainer._step.share_noise(sigma)
        assert gradient**-2 + (0.5 / count) ** 2 + (loss.max_loss / 2 / total) ** 2 == pytest.approx(
            sigma**-2
        )


def test_it_is_shown_and_saved_at_the_same_epsilon(tmp_path, capsys, monkeypatch):
    plain, trainer = regression_trainer(), regression_trainer(private_loss=PrivateLoss(4.0))
    first = trainer.step()
    assert plain.step().loss is None and plain.epsilon() == trainer.epsilon()
    assert repr(first) == f"StepResult(step=1, max_norm=1.0, loss={first.loss})"
    trainer.fit()
    report = trainer.report()
    shown = re.findall(r"loss ≈ ([^\]]+)", capsys.readouterr().err)[-1]
    assert float(shown) == pytest.approx(np.mean(report.losses[1:]), rel=0.01)

    trainer.save(tmp_path)
    saved, drawn = type(report).load(tmp_path), {}
    assert json.loads(saved.json())["losses"] == report.losses and report.losses[0] == first.loss
    monkeypatch.setattr(plots, "plot_over_steps", lambda path, curves, title: drawn.update(curves))
    saved.plot(tmp_path / "run.png")
    assert drawn["noised loss"] == ([1, 2, 3, 4], report.losses)
    assert plots.averaged([1, 3, 5, 9], 2) == ([2, 4], [2, 7])


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: PrivateLoss(0), "max_loss"),
        (lambda: PrivateLoss(math.inf), "max_loss"),
        (lambda: PrivateLoss(1, 0), "share"),
        (lambda: PrivateLoss(1, 1), "leaves the gradient none"),
        (lambda: regression_trainer(private_loss=5.0), r"Give hushgrad\.PrivateLoss"),
        (
            lambda: regression_trainer(
                private_loss=PrivateLoss(1, 0.5), clipping=hushgrad.AdaptiveClipping(count_noise_std=0.7)
            ),
            "share of 0.5, the gradient is left nothing: count_noise_std=0.7",
        ),
    ],
)
def test_bad_settings_are_refused(make, cause):
    with pytest.raises(HushgradError, match=cause):
        make()


def mean_of(values, score_fn=lambda model, x: x, model=None, **options):
    dataset = torch.tensor(values, dtype=torch.float64) if isinstance(values, list) else values
    return hushgrad.private_mean(
        model or nn.Identity(), dataset, score_fn, **{"epsilon": 1.0, "seed": 0} | options
    )


def test_a_means_error_bar_holds():
    means = [mean_of([2.0, 3.0] * 10, low=-1, high=3, epsilon=20.0, seed=seed) for seed in range(200)]
    first = means[0]
    assert 19.8 <= first.epsilon == accounting.epsilon([(first.noise_multiplier, 1, 1)], 1e-5) <= 20
    assert np.mean([abs(mean.value - 2.5) <= mean.error for mean in means]) == pytest.approx(0.95, abs=0.04)
    assert str(first).startswith(f"{first.value:.4g} ± {first.error:.2g} (95%), at ε = 19.9")
    assert mean_of([1.0], seed=None) != mean_of([1.0], seed=None)


@pytest.mark.parametrize("added", [-1.0, 0.5, 3.0])
def test_one_added_score_moves_all_that_a_mean_reads_by_at_most_what_is_charged(added, monkeypatch):
    def query(scores):
        asked = []
        monkeypatch.setattr(
            "hushgrad._tools.private_mean.noised", lambda total, std, *_: asked.append(total / std) or 1.0
        )
        return mean_of(scores, low=-1, high=3), np.array(asked)

    (mean, without), (same, within) = query([3.0] * 20), query([3.0] * 20 + [added])
    assert mean == same  # so nothing but the noised values goes into it
    shift = np.linalg.norm(within - without) * mean.noise_multiplier
    assert shift == pytest.approx(1) if added != 0.5 else shift < 1


def test_scores_are_clipped_and_no_item_can_reach_another():
    middle = mean_of([0.5] * 4).value
    assert mean_of([9.0, math.inf, -3.0, math.nan]) == mean_of([1.0, 1.0, 0.0, 0.5]) != mean_of([0.5] * 4)
    assert mean_of([0.0, 1.0, 1.0, 1.0], lambda _, x: x > x.min()) == mean_of([0.0] * 4)

    def through_a_buffer(model, x):
        assert not model.training and not torch.is_grad_enabled()
        return model.running_mean.add_(x).clone()

    model = nn.BatchNorm1d(1).double()
    assert mean_of([0.5] * 4, through_a_buffer, model).value == middle
    assert model.training and model.running_mean == 0


class Remembers(nn.Module):
    """Each method gives the sum of the items so far, by way of something that is no parameter and no buffer."""

    def __init__(self):
        super().__init__()
        self.tensor, self.number, self.items = torch.zeros(1).double(), 0.0, []

    def in_place(self, x):
        return self.tensor.add_(x)

    def rebound(self, x):
        self.tensor = self.tensor + x
        return self.tensor

    def in_python(self, x):
        self.number += float(x)
        return 0 * x + self.number

    def listed(self, x):
        self.items.append(x)
        return sum(self.items)


@pytest.mark.parametrize("road", ["in_place", "rebound", "in_python", "listed", "closure"])
def test_an_item_leaves_nothing_for_the_next_or_in_the_model(road):
    model, total = Remembers(), 0.0

    def closure(_, x):
        nonlocal total
        total = total + x
        return total

    assert mean_of([0.25] * 4, getattr(Remembers, road, closure), model) == mean_of([0.25] * 4)
    assert (model.tensor, model.number, model.items, total) == (0, 0, [], 0)


@pytest.mark.parametrize("seed", [None, 0])
def test_the_last_digits_of_a_release_do_not_give_its_total_away(seed):
    """Unrounded, the true total alone leaves a difference that is the deviation times an fp32 number."""

    def is_a_draw(noise, std):
        return math.isclose(noise / std, float(np.float32(noise / std)), rel_tol=1e-13)

    found = []
    options = {"private_loss": PrivateLoss(4.0), "clipping": hushgrad.AdaptiveClipping(), "seed": seed}
    trainer = given_losses([3.0, 3.0], steps=9, noise_multiplier=1.2345, **options)
    _, count_std, loss_std = trainer._step.share_noise(1.2345)
    for step in trainer:
        count = -math.log(trainer.max_norm / step.max_norm) / 0.2 * 2
        found += [is_a_draw(2 * step.loss - 6, loss_std), is_a_draw(count - 1, count_std)]
    assert sum(found) <= 2


def test_a_mean_on_a_model_matches_a_loop_and_counts_a_person_once():
    model, data = regression_model(), regression_data(6)
    with torch.no_grad():
        scores = squared_error(model, data.tensors)
    people = hushgrad.PerPerson(data, [0, 0, 0, 1, 2, 2], max_rows=3)
    by_person = torch.stack([rows.mean() for rows in scores.split([3, 1, 2])])
    for dataset, item_scores in ((data, scores), (people, by_person)):
        found = mean_of(dataset, squared_error, model, high=2, epsilon=1e7).value
        assert found == pytest.approx(float(item_scores.clamp(max=2).mean()), abs=1e-3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"epsilon": 0}, "epsilon"),
        ({"delta": 1}, "delta"),
        ({"low": 1}, "high is 1.0"),
        ({"low": -math.inf}, "low"),
        ({"score_fn": "accuracy"}, "score_fn is"),
        ({"score_fn": lambda _, x: 1.0}, "returned a float"),
        ({"score_fn": lambda _, x: x.repeat(3)}, r"shape \[3\]"),
        ({"values": []}, "empty"),
    ],
)
def test_bad_input_to_a_mean_is_refused(options, cause):
    with pytest.raises(HushgradError, match=cause):
        mean_of(**{"values": [1.0]} | options)
