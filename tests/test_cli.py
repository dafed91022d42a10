import json
import math
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from hushgrad import accounting
from hushgrad._cli import main
from hushgrad._core import plots
from hushgrad._core.extras import require

PLAN = "--dataset-size 10000 --batch-size 100 --delta 1e-5"
SPEND = f"epsilon {PLAN} --noise-multiplier 1 --steps 1000"


@pytest.fixture
def hushgrad(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda line: (main(shlex.split(line)), *capsys.readouterr())


def fields(out):
    return dict(re.split(r"\s{2,}", line) for line in out.splitlines())


def test_epsilon_as_json(hushgrad):
    status, out, err = hushgrad(f"epsilon {PLAN} --noise-multiplier 1 --epochs 10 --json")
    assert (status, err) == (0, "")
    assert json.loads(out) == {
        "format": 1,
        "epsilon": pytest.approx(1.828, abs=5e-4),
        "delta": 1e-5,
        "noise_multiplier": 1,
        "sample_rate": 0.01,
        "steps": 1000,
        "accountant": "PLD",
    }


def test_the_printed_epsilon_is_rounded_up(hushgrad):
    exact = accounting.epsilon([(1, 0.01, 1000)], 1e-5)
    assert exact <= float(fields(hushgrad(SPEND)[1])["epsilon"]) <= exact + 1e-4


def test_the_printed_noise_meets_the_target(hushgrad):
    sigma = fields(hushgrad(f"calibrate {PLAN} --epsilon 1 --steps 5e3")[1])["noise multiplier"]
    assert 0.99 <= accounting.epsilon([(float(sigma), 0.01, 5000)], 1e-5) <= 1


def test_no_noise_is_infinite_in_valid_json(hushgrad):
    assert fields(hushgrad(f"{SPEND} --noise-multiplier 0")[1])["epsilon"] == "inf"
    out = hushgrad(f"{SPEND} --noise-multiplier 0 --json")[1]
    assert float(json.loads(out, parse_constant=pytest.fail)["epsilon"]) == math.inf


def test_a_large_delta_warns_apart_from_the_answer(hushgrad):
    status, out, err = hushgrad(f"{SPEND} --delta 1e-4 --json")
    assert status == 0 and json.loads(out)["delta"] == 1e-4
    assert "warning: --delta" in err


def test_the_plot_runs_from_nothing_to_the_answer(hushgrad, monkeypatch):
    drawn, plot = {}, plots.plot_over_steps

    def spy(path, curves, title):
        drawn.update(curves)
        plot(path, curves, title=title)

    monkeypatch.setattr(plots, "plot_over_steps", spy)
    out = hushgrad(f"epsilon {PLAN} --noise-multiplier 3 --steps 6 --json --plot spent.png")[1]
    [(steps, values)] = drawn.values()
    assert steps == list(range(7)) and values == sorted(values)
    assert (values[0], values[-1]) == (0, json.loads(out)["epsilon"])
    assert Path("spent.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "COMMAND"),
        ("spend", "invalid choice"),
        (f"epsilon {PLAN} --steps 10", "--noise-multiplier"),
        (f"epsilon {PLAN} --noise-multiplier 1", "--epochs --steps"),
        (f"{SPEND} --epochs 1", "not allowed with"),
        (f"{SPEND} --epsilon 1", "unrecognized"),
        (f"{SPEND} --batch-size 10001", "above --dataset-size"),
        *((f"{SPEND} --dataset-size {n}", "whole number") for n in ("0", "60,000", "60.000", "inf", "1e99")),
        (f"{SPEND} --steps 2.5", "whole number"),
        *((f"{SPEND} --delta {delta}", "--delta") for delta in ("0", "1", "nan", "1/1000")),
        *((f"{SPEND} --noise-multiplier {sigma}", "--noise-multiplier") for sigma in ("-1", "inf")),
        (f"calibrate {PLAN} --steps 10 --epsilon 0", "--epsilon"),
        *((f"calibrate {PLAN} --epsilon 1 --epochs {epochs}", "epochs") for epochs in ("0", "1e20", "1e308")),
        (f"{SPEND} --plot spent.doc", r"\.png"),
        (f"{SPEND} --plot absent/spent.png", "no folder"),
        (f"{SPEND} --steps 1 --plot folder.svg", "Cannot write"),
        (f"{SPEND} --noise-multiplier 0 --plot spent.png", "infinite"),
    ],
)
def test_bad_input_gets_one_line(hushgrad, line, cause):
    Path("folder.svg").mkdir()
    status, out, err = hushgrad(line)
    assert (status, out) == (2, "")
    assert re.fullmatch(f"hushgrad: error: .*{cause}.*\n", err)


def test_a_missing_extra_names_the_install_command(hushgrad, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    status, _, err = hushgrad(f"{SPEND} --plot spent.png")
    assert status == 2 and err.endswith('pip install "matplotlib>=3.8"\n')


def test_a_broken_package_is_not_called_missing(tmp_path, monkeypatch):
    (tmp_path / "broken_extra.py").write_text("import its_absent_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError, match="its_absent_dependency"):
        require("broken_extra", extra="plot", purpose="Plotting")


def test_the_command_never_imports_torch():
    command = [sys.executable, "-X", "importtime", "-m", "hushgrad", *SPEND.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "dp_accounting" in imported and not {"torch", "numba", "matplotlib"} & imported
    assert fields(done.stdout)["steps"] == "1000"


def test_the_manual_shows_what_the_command_and_the_module_give(hushgrad):
    page = (Path(__file__).parents[1] / "docs/choosing-settings.md").read_text(encoding="utf-8")
    sessions = re.findall(r"```console\n\$ hushgrad (.*?)\n(.*?)```", page, re.DOTALL)
    assert len(sessions) == 2
    for line, shown in sessions:
        assert hushgrad(line) == (0, shown, "")
    [code] = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    names = {}
    exec(code, names)
    figures = re.findall(r"^(\w+) = .*# ([\d.]+)$", code, re.MULTILINE)
    assert figures and all(f"{names[name]:.2f}" == shown for name, shown in figures)


def test_correlated_noise_is_calibrated_as_the_trainer_does_and_shows_its_gain(hushgrad):
    plan = "--dataset-size 50000 --batch-size 512 --steps 977 --delta 1e-5 --mechanism correlated"
    status, out, err = hushgrad(f"calibrate {plan} --epsilon 8 --groups 32 --decay 0.9 --json")
    answer = json.loads(out)
    assert status == 0 and "has not been peer-reviewed" in err
    assert (answer["noise_multiplier"], answer["noise_scale"]) == pytest.approx((1.3571, 3.2222), rel=0.003)
    assert (answer["rounds"], answer["sample_rate"]) == (31, 32 * 512 / 50000)
    plain = accounting.calibrate(epsilon=8, delta=1e-5, sample_rate=512 / 50000, steps=977)
    left = math.sqrt(1 + 0.9**2 - 2 * 0.9 * (1 - 4 / 977))
    assert answer["relative_error"] == pytest.approx(3.2222 * left / plain, rel=0.005)

    chosen = fields(hushgrad(f"calibrate {plan} --epsilon 8")[1])
    assert chosen["relative error"].endswith("a gain") and float(chosen["relative error"][:4]) < 0.7
    given = f"--noise-multiplier {chosen['noise multiplier']} --groups {chosen['groups']}"
    assert 7.9 < float(fields(hushgrad(f"epsilon {plan} {given}")[1])["epsilon"]) <= 8
    assert fields(hushgrad(f"epsilon {plan} {given} --decay 0.9999")[1])["relative error"].endswith("worse")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--groups 4", "Add --mechanism correlated"),
        ("--mechanism correlated --groups 101", "at most 100"),
        ("--mechanism correlated --decay 1", "below 1"),
        ("--mechanism banded", "invalid choice"),
    ],
)
def test_bad_settings_of_the_mechanism_get_one_line(hushgrad, options, cause):
    status, out, err = hushgrad(f"{SPEND} {options}")
    assert (status, out, err.count("\n")) == (2, "", 1) and cause in err


def test_a_closed_pipe_gives_one_line():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "hushgrad", *shlex.split(SPEND)]
    with os.fdopen(writer, "w") as pipe:
        done = subprocess.run(
            command, stdout=pipe, stderr=subprocess.PIPE, text=True, timeout=60, check=False
        )
    [line] = done.stderr.splitlines()
    assert done.returncode == 2 and "pipe" in line


def test_a_pattern_that_the_shell_has_expanded_gets_advice(hushgrad):
    Path("b.csv").touch()
    assert "Put a pattern in quotes" in hushgrad("generate --model m --output c.csv --prompts a.csv b.csv")[2]
