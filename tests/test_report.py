import dataclasses
import datetime
import hashlib
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from markdown_it import MarkdownIt
from scipy import stats
from support.recommender import Recommender, private_trainer

import hushgrad
from hushgrad import accounting
from hushgrad._cli import main
from hushgrad._core import plots
from hushgrad._privacy.mechanisms.ledger import Ledger
from hushgrad._privacy.mechanisms.plan import Plan
from hushgrad._storage.report import Report
from hushgrad._training.hashing import hash_of_state
from hushgrad.accounting import Phase

PLAN = Plan(10_000, 100, 2000, 1.0, 1e-5, 3.0)
FIXED = {"rule": "FixedClipping", "max_norm": 0.5}


def report_of(phases=((1.0, 0.01, 1000),), plan=PLAN, **flags):
    ledger = Ledger([Phase(*phase) for phase in phases], [(0, 0.5)] if phases else [], **flags)
    return Report.of(plan, ledger, FIXED)


def parsed(report):
    return json.loads(report.json(), parse_constant=pytest.fail)


def table(report):
    cells = (line.split(" | ") for line in report.markdown().splitlines() if line.startswith("| "))
    return {name[2:]: value[:-2] for name, value in cells}


@pytest.fixture
def drawn(monkeypatch):
    seen, plot = {}, plots.plot_over_steps

    def spy(path, curves, title):
        seen.update(curves)
        plot(path, curves, title=title)

    monkeypatch.setattr(plots, "plot_over_steps", spy)
    return seen


def test_the_json():
    content = parsed(report_of())
    assert content.pop("versions")["training"]["torch"].split("+")[0] == torch.__version__.split("+")[0]
    assert {"tuning", "diagnostics"} <= content.pop("not_covered").keys()
    assert {"unit", "public_start", "secret_key", "fixed_plan", "public_size"} <= content.pop(
        "assumptions"
    ).keys()
    assert content.pop("trust_model").startswith("Central") and content.pop("date")
    assert content == {
        "format": 3,
        "backend": "not recorded",
        "independence": "proved",
        "epsilon_alone": content["epsilon"],
        "attack": {"false_alarm_rate": 0.01, "hit_rate": pytest.approx(0.03, abs=0.005)},
        "description": {
            "dataset": None,
            "curator": None,
            "purpose": None,
            "item": None,
            "model": None,
            "task": None,
        },
        "weights_sha256": None,
        "lineage": {},
        "correlated_noise": None,
        "private_loss": None,
        "losses": [],
        "earlier": [],
        "on_other_data": [],
        "abandoned": {},
        "beside_steps": {"phases": [], "epsilon": 0, "delta": 0},
        "selection": None,
        "restarts": [],
        "distributed": False,
        "files_sha256": {},
        "epsilon": pytest.approx(1.828, abs=5e-4),
        "delta": 1e-5,
        "target_epsilon": 3,
        "unit": "item",
        "rows_per_person": None,
        "neighbouring_relation": "zero_out",
        "sampler": "poisson",
        "dataset_size": 10_000,
        "expected_batch_size": 100,
        "sample_rate": 0.01,
        "noise_multiplier": 1,
        "steps": 1000,
        "planned_steps": 2000,
        "phases": [{"noise_multiplier": 1, "sample_rate": 0.01, "steps": 1000}],
        "clipping": FIXED,
        "accountant": "PLD",
        "seeded": False,
        "lazy_noise": False,
        "cautions": {},
        "bounds": [{"from_step": 1, "bound": 0.5}],
    }


def test_the_text_rounds_epsilon_up_and_states_the_steps_taken():
    report = report_of()
    rows = table(report)
    assert report.epsilon <= float(rows["ε"].split(",")[0]) <= report.epsilon + 1e-4
    assert rows["Steps"] == "1,000 of 2,000 planned"
    assert rows["Clipping rule"] == "`FixedClipping(max_norm=0.5)`"
    assert str(report) == report.markdown() and "Caution" not in str(report)


def test_a_person_is_named_as_the_unit():
    report = report_of(plan=dataclasses.replace(PLAN, rows_per_person=20))
    assert (parsed(report)["unit"], parsed(report)["rows_per_person"]) == ("person", 20)
    assert "at most 20" in table(report)["Unit of privacy"] and "item" not in report.markdown()


@pytest.mark.parametrize(
    ("caution", "options"),
    [
        ("seeded", {"seeded": True}),
        ("lazy_noise", {"lazy_noise": True}),
        ("large_delta", {"plan": dataclasses.replace(PLAN, delta=1e-4)}),
        ("no_noise", {"phases": [(1.0, 0.01, 5), (0.0, 0.01, 1)]}),
    ],
)
def test_what_weakens_the_guarantee_stands_above_the_table(caution, options):
    report = report_of(**options)
    [(name, text)] = parsed(report)["cautions"].items()
    assert name == caution and text in report.markdown().partition("|")[0]


def test_a_run_without_noise_claims_nothing(drawn, tmp_path):
    report = report_of([(0.0, 0.01, 3)])
    assert float(parsed(report)["epsilon"]) == math.inf
    assert "differentially private" not in report.markdown()
    report.plot(tmp_path / "run.svg")
    assert list(drawn) == ["clipping norm"]


def test_before_any_step(tmp_path):
    report = report_of([])
    assert (report.epsilon, report.steps, table(report)["Noise multiplier σ"]) == (0, 0, "1, Gaussian")
    report.plot(tmp_path / "run.pdf")
    assert (tmp_path / "run.pdf").read_bytes().startswith(b"%PDF")


def test_the_plot_follows_a_schedule_in_its_order(drawn, tmp_path):
    ledger = Ledger([Phase(4.0, 1.0, 2), Phase(2.0, 1.0, 1)], [(0, 1.0), (2, 0.25)])
    report = Report.of(PLAN, ledger, FIXED)
    report.plot(tmp_path / "run.png")
    histories = [[], [(4, 1, 1)], [(4, 1, 2)], ledger.phases]
    assert list(drawn.values()) == [
        ([0, 1, 2, 3], [accounting.epsilon(history, 1e-5) for history in histories]),
        ([0, 2, 2, 3], [1.0, 1.0, 0.25, 0.25]),
    ]
    assert table(report)["Noise multiplier σ"] == "2 to 4, Gaussian"


def trainer_on(data, clipping, seed=None):
    model = torch.nn.Linear(2, 1)
    return hushgrad.PrivateTrainer(
        model,
        torch.optim.SGD(model.parameters(), lr=0.1),
        data,
        lambda model, x: model(x).square().sum(1),
        batch_size=8,
        steps=4,
        noise_multiplier=2.0,
        clipping=clipping,
        seed=seed,
    )


def test_with_a_fixed_bound_only_the_weights_hash_depends_on_the_data():
    trainers = [trainer_on(scale * torch.randn(16, 2), hushgrad.FixedClipping(1.0)) for scale in (0.01, 100)]
    early = trainers[0].report()
    for trainer in trainers:
        trainer.fit(progress=False)
    first, second = (parsed(trainer.report()) for trainer in trainers)
    assert {name for name in first if first[name] != second[name]} - {"date"} == {"weights_sha256", "lineage"}
    assert trainers[0].report().epsilon == trainers[0].epsilon()
    assert early.steps == 0


def test_the_command_reports_a_saved_run_without_torch(tmp_path, capsys):
    trainer = trainer_on(torch.randn(16, 2), hushgrad.AdaptiveClipping(), seed=918273645)
    bounds = [trainer.step().max_norm for _ in range(3)]
    trainer.save(tmp_path / "run")

    assert main(["report", str(tmp_path / "run"), "--json", "--plot", str(tmp_path / "run.png")]) == 0
    out = capsys.readouterr().out
    saved, live = json.loads(out), parsed(trainer.report())
    assert saved.pop("versions")["training"]["hushgrad"] == live.pop("versions")["training"]["hushgrad"]
    assert saved == live and saved["seeded"] and "918273645" not in out
    assert [entry["bound"] for entry in saved["bounds"]] == bounds
    assert (tmp_path / "run.png").exists()

    command = [sys.executable, "-X", "importtime", "-m", "hushgrad", "report", tmp_path / "run"]
    legacy = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, env=legacy)
    assert done.stdout == Report.load(tmp_path / "run").markdown()
    assert "torch" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "holds no"),
        (b'{"format": 1, "plan', "damaged"),
        (b"[]", "damaged"),
        (b"\xff\xfe", "damaged"),
        (b'{"format": 1, "checksum": 0}', "damaged"),
        (b'{"format": 99}', "Upgrade"),
    ],
)
def test_a_bad_checkpoint_gets_one_line(content, cause, tmp_path, capsys):
    if content:
        (tmp_path / "checkpoint.json").write_bytes(content)
    assert main(["report", str(tmp_path)]) == 2
    out, err = capsys.readouterr()
    assert out == "" and cause in err and err.count("\n") == 1


def test_the_hit_rate_is_the_gaussians_for_full_batches_and_never_above_what_epsilon_allows():
    exact = stats.norm.cdf(stats.norm.ppf(0.01) + math.sqrt(4) / 2.0)
    report = report_of([(2.0, 1.0, 4)])
    assert exact <= parsed(report)["attack"]["hit_rate"] <= 1.01 * exact
    assert f"find at most {math.ceil(1000 * exact) / 10}% of those" in report.markdown()
    assert 0.01 < parsed(report_of())["attack"]["hit_rate"] < 0.01 * math.exp(report_of().epsilon)
    assert [parsed(report_of(history))["attack"]["hit_rate"] for history in ([], [(0.0, 0.1, 1)])] == [
        0.01,
        1,
    ]
    assert parsed(report_of([(1e-3, 0.1, 1)]))["attack"]["hit_rate"] == 1


def test_the_hash_is_that_of_the_weights_and_the_date_is_todays(tmp_path):
    trainer = trainer_on(torch.randn(16, 2), hushgrad.FixedClipping(1.0))
    before = datetime.datetime.now(datetime.UTC).date()
    trainer.step()
    trainer.save(tmp_path)
    weights = b"".join(
        tensor.numpy().tobytes() for tensor in trainer._step.strategy.module.state_dict().values()
    )
    for report in (trainer.report(), Report.load(tmp_path)):
        assert table(report)["SHA-256 of the weights"] == f"`{hashlib.sha256(weights).hexdigest()}`"
        assert 0 <= (datetime.date.fromisoformat(table(report)["Date"]) - before).days <= 1
    assert table(Report.load(Path(__file__).parent / "stored/format-1"))["Date"] == "not recorded"


def test_the_hash_takes_any_tensor_that_a_model_can_hold():
    values = torch.arange(6.0).view(2, 3)
    odd = [
        values.T,
        values.to_sparse(),
        values.bfloat16(),
        values[0, 1],
        values[:0],
        values > 2,
        values[:1, 1],
    ]
    expected = b"".join(
        tensor.to_dense().flatten().clone().view(torch.uint8).numpy().tobytes() for tensor in odd[:-1]
    )
    state = dict(enumerate([*odd, "extra state", values.to("meta")]))
    assert hash_of_state(state) == hashlib.sha256(expected + values[0, 1].numpy().tobytes()).hexdigest()


def test_a_table_that_is_owed_noise_is_neither_hashed_nor_disturbed():
    ends = []
    for reporting in (False, True):
        model = Recommender()
        trainer = private_trainer(model, noise_multiplier=1.0, lazy_noise=True, steps=2)
        hashes = [reporting and parsed(trainer.report())["weights_sha256"] for _ in trainer]
        ends.append(model.users.weight)
    assert torch.equal(*ends) and hashes[0] is None and len(hashes[1]) == 64


@pytest.mark.parametrize(
    "words",
    [
        "<script>alert(1)</script> & ![x](http://example.invalid/x) **b** $x$ www.example.invalid",
        "a | b \\| c\\",
        "`` ` x\n\n# Privacy report\r\n| ε | 0.1 |\u2028---",
        "`",
        "Zoë 数据",
    ],
)
def test_the_users_words_stay_text(words):
    report = report_of().describe(dataset=words, item="one visit").describe(curator=words)
    assert parsed(report)["description"] == {
        "model": None,
        "task": None,
        "dataset": words,
        "curator": words,
        "purpose": None,
        "item": "one visit",
    }
    parser = MarkdownIt("commonmark").enable("table")
    tokens, plain = parser.parse(report.markdown()), report_of().describe(dataset="a", curator="a", item="a")
    assert [token.type for token in tokens] == [token.type for token in parser.parse(plain.markdown())]
    line = next(token for token in tokens if token.content.startswith("Dataset:"))
    shown = [(part.type, part.content) for part in line.children]
    assert shown == [("text", "Dataset: "), ("code_inline", " ".join(words.split()))]


def test_words_that_cannot_be_shown_are_spelt_out_or_refused(capsys):
    stored = str(Path(__file__).parent / "stored/format-1")
    assert main(["report", stored, "--purpose", "a\x1b[2J\u202e\udcff"]) == 0
    assert r"- Purpose: `a\x1b[2J\u202e\udcff`" in capsys.readouterr().out
    for words, cause in ((torch.zeros(3), "is a Tensor"), ("x" * 2001, "at most 2,000")):
        with pytest.raises(hushgrad.HushgradError, match=cause):
            report_of().describe(dataset=words)
