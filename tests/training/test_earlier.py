"""One account across runs."""

import json
import pickle
from pathlib import Path

import pytest
import torch
from support.regression import flat_weights, regression_data, regression_model, regression_trainer, trained

import hushgrad
from hushgrad import BudgetExhaustedError, HushgradError, accounting
from hushgrad._privacy.accounting import Phase, Spending, total_bound
from hushgrad._storage.report import reading

STORED = Path(__file__).parents[1] / "stored"


def finished(**options):
    trainer = regression_trainer(**options)
    trainer.fit(progress=False)
    return trainer


def spent(*runs):
    """By their numbers of steps."""
    return total_bound([Spending((Phase(1.0, 0.2, steps),)) for steps in runs], 1e-5).epsilon


def counted(*sources):
    return regression_trainer(earlier=sources).epsilon()


@pytest.fixture(scope="module")
def report():
    return finished().report()


def test_epsilon_the_bar_and_the_report_cover_all_the_runs(report, capsys):
    second = regression_trainer(earlier=[report], noise_multiplier=2.0, batch_size=4)
    assert second.epsilon() == spent(4)
    second.fit()
    both = total_bound([Spending((Phase(1.0, 0.2, 4),)), Spending((Phase(2.0, 0.1, 4),))], 1e-5).epsilon
    content = json.loads(second.report().json())
    assert second.epsilon() == content["epsilon"] == both and f"ε ≤ {both:.3f}" in capsys.readouterr().err
    assert content["epsilon_alone"] == accounting.epsilon([(2.0, 0.1, 4)], 1e-5)
    assert [run["epsilon_alone"] for run in content["earlier"]] == [spent(4)]
    assert "are together" in second.report().markdown() and "## Earlier runs" in second.report().markdown()


@pytest.mark.parametrize("mechanism", [None, hushgrad.CorrelatedNoise()])
def test_the_target_is_the_budget_for_all_the_runs(report, mechanism):
    second = finished(earlier=report, epsilon=5.0, noise_multiplier=None, mechanism=mechanism)
    assert 4.95 <= second.epsilon() <= 5
    for budget in (5.0, 1.0):
        with pytest.raises(BudgetExhaustedError, match=r"count as ε = 4\.99.* Give more than 5\.04"):
            regression_trainer(earlier=second.report(), epsilon=budget, noise_multiplier=None)
    with pytest.raises(BudgetExhaustedError, match="had no noise"):
        regression_trainer(
            earlier=finished(noise_multiplier=0.0).report(), epsilon=9.0, noise_multiplier=None
        )


def test_each_run_counts_once_and_equal_settings_make_no_two_runs_one(report, tmp_path):
    first = regression_trainer()
    first.step()
    first.save(tmp_path)
    first.fit(progress=False)
    second = finished(earlier=first.report()).report()
    assert counted(tmp_path, first.report(), first.report()) == counted(first.report(), tmp_path) == spent(4)
    assert counted(second) == counted(first.report(), second, tmp_path) == spent(4, 4)
    assert counted(first.report(), report) == spent(4, 4)

    (fork := regression_trainer()).load(tmp_path)
    fork.step()
    assert counted(fork.report(), tmp_path) == spent(2)
    assert counted(fork.report(), first.report()) == spent(2, 4)


def test_names_alone_do_not_make_one_run_stand_for_another(report, tmp_path):
    content = json.loads(finished(noise_multiplier=9.0).report().json())
    content["lineage"] |= json.loads(report.json())["lineage"]
    (tmp_path / "report.json").write_text(json.dumps(content))
    assert counted(report, tmp_path / "report.json") > spent(4)


def test_a_checkpoint_does_not_replace_an_earlier_run_by_one_of_equal_settings(report, tmp_path):
    finished(earlier=finished().report()).save(tmp_path)
    with pytest.raises(HushgradError, match="counts other earlier runs"):
        regression_trainer(earlier=report).load(tmp_path)


def test_steps_that_another_runs_checkpoint_lacks_get_a_warning(tmp_path):
    finished().save(tmp_path)
    (trainer := regression_trainer()).step()
    with pytest.warns(UserWarning, match="checkpoint lacks 1 steps that this trainer took"):
        trainer.load(tmp_path)
    trainer.load(tmp_path)


def test_the_same_seed_gives_a_later_run_other_noise(report):
    assert not torch.equal(trained(), trained(earlier=report))
    assert torch.equal(trained(earlier=report), trained(earlier=report))


def test_a_finished_run_goes_on_under_a_new_plan_and_that_resumes_in_its_turn(tmp_path):
    def build(**options):
        model = regression_model()
        return model, regression_trainer(model, clipping=hushgrad.AdaptiveClipping(), **options)

    model, first = build()
    first.fit(progress=False)
    first.save(tmp_path / "first")
    plan = {"steps": 3, "epsilon": 5.0, "noise_multiplier": None}
    with pytest.raises(HushgradError, match="give it as earlier= too"):
        build(**plan)[1].load(tmp_path / "first")

    other, second = build(earlier=tmp_path / "first", **plan)
    second.load(tmp_path / "first")
    assert torch.equal(flat_weights(other), flat_weights(model))
    assert (second.steps_taken, second.max_norm, second.epsilon()) == (0, first.max_norm, spent(4))
    second.step()
    second.save(tmp_path / "second")
    second.fit(progress=False)

    last, resumed = build(earlier=[first.report()], **plan)
    resumed.load(tmp_path / "second")
    resumed.fit(progress=False)
    assert torch.equal(flat_weights(last), flat_weights(other)) and 4.95 <= resumed.epsilon() <= 5
    (unaware := build(**plan)[1]).load(tmp_path / "second")
    unaware.fit(progress=False)
    assert unaware.epsilon() == resumed.epsilon()


def test_what_the_first_release_stored_counts_and_passes_on_its_cautions(tmp_path):
    assert counted(STORED / "format-1", STORED / "format-1/checkpoint.json") == spent(2)
    assert counted(STORED / "release-1/report.json") == spent(4)
    old = STORED / "release-1/report.json"
    content = json.loads(regression_trainer(earlier=old, seed=None).report().json())
    assert content["epsilon"] == spent(4)
    assert "seeded" in content["cautions"] and not content["seeded"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_report_is_read_however_it_was_saved(report, encoding, tmp_path):
    text = json.dumps(
        json.loads(report.describe(curator="Zoë").json()), sort_keys=True, ensure_ascii=False, indent=1
    )
    (tmp_path / "privacy_report.json").write_text(text + "\n", encoding, newline="\r\n")
    assert counted(
        str(tmp_path / "privacy_report.json"), tmp_path, pickle.loads(pickle.dumps(report))
    ) == spent(4)


def edited(**changes):
    return lambda report: json.dumps(json.loads(report.json()) | changes)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda report: report.json()[:500], "damaged"),
        (lambda report: "", "damaged"),
        (lambda report: "[" * 10**6, "damaged"),
        (lambda report: "[]", "no report"),
        (lambda report: '{"format": 1, "epsilon": 3}', "lacks 'phases'"),
        (lambda report: report.markdown(), "is Markdown"),
        (
            lambda report: report.json().replace('"noise_multiplier": 1.0', '"noise_multiplier": 7.0'),
            "phases give",
        ),
        (edited(format=99), "Upgrade"),
        (edited(phases=[]), "hold 0 of its 4 steps"),
        (edited(phases=[{"noise_multiplier": -1, "sample_rate": 0.2, "steps": 4}]), "noise_multiplier is -1"),
        (
            edited(phases=[{"noise_multiplier": 1, "sample_rate": 0.2, "steps": 10**400}], steps=10**400),
            "damaged",
        ),
        (edited(earlier=[None]), "damaged"),
        (edited(lineage=[1]), "damaged"),
        (edited(lineage={"a": 5}), "more than its 4 steps"),
        (edited(date="<b>"), "date is"),
        (edited(neighbouring_relation="replace"), "another kind of neighbouring"),
        (edited(unit="person"), "its unit is one person"),
    ],
)
def test_a_damaged_report_is_refused_with_its_cause(report, content, cause, tmp_path):
    (tmp_path / "report.json").write_text(content(report), "utf-8")
    with pytest.raises(HushgradError, match=cause):
        counted(tmp_path / "report.json")


def test_other_bad_input_is_refused(report, tmp_path, monkeypatch):
    people = hushgrad.PerPerson(regression_data(), range(40), max_rows=1)
    with pytest.raises(HushgradError, match="one item, and this run's is one person"):
        regression_trainer(dataset=people, earlier=report)
    for source in (
        3.0,
        None,
        regression_trainer(),
        report.json(),
        {"epsilon": 1},
        tmp_path,
        "x" * 5000,
        "\0",
    ):
        with pytest.raises(HushgradError, match="Give a report"):
            regression_trainer(earlier=source)
    with pytest.raises(HushgradError, match="more than 1,000 runs"):
        regression_trainer(earlier=iter(lambda: report, None))
    (tmp_path / "report.json").write_text(report.json())
    monkeypatch.setattr(reading, "_LARGEST_FILE", 100)
    with pytest.raises(HushgradError, match="is no report"):
        counted(tmp_path / "report.json")
