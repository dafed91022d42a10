"""`hushgrad synthesize`, and `generate` and `evaluate` on its output."""

import datetime
import json
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from support import chats
from support.command import fields
from support.people import COPIED, patients, read_csv, write_csv
from support.ranks import environment

import hushgrad as library
from hushgrad._cli.jobs import JobTrainer

TABLE = "synthesize --data data.csv --epsilon 8 --output out"
QUICK = f"{TABLE} --batch-size 200 --epochs 1 --seed 0"
TEXT = "synthesize --data labels.jsonl --model llama --epsilon 8 --output out --epochs 0.5 --max-length 16"


@pytest.fixture(autouse=True)
def _data(hushgrad):
    write_csv("data.csv", patients(800))


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    """A finished folder, from the Python function."""
    folder = tmp_path_factory.mktemp("copy")
    write_csv(folder / "data.csv", patients(3000))
    options = {
        "epochs": 10,
        "batch_size": 500,
        "learning_rate": 0.2,
        "seed": 0,
        "dry_run": False,
        "rows": None,
    }
    file = library.synthesize(folder / "data.csv", epsilon=4, output=folder / "out", **options)
    return file.parent


def share_ill(rows, old):
    found = [row["ill"] == "yes" for row in rows if (int(row["age"]) >= 50) == old]
    return sum(found) / len(found)


def test_every_row_is_valid_and_the_columns_go_together(copy):
    rows, report = read_csv(copy / "synthetic.csv"), json.loads((copy / "privacy_report.json").read_bytes())
    assert list(rows[0]) == COPIED and len(rows) == report["dataset_size"] != 3000
    assert {row["Ward"] for row in rows} == {"North", "'=South()", "<b>East</b>", "NA"}
    assert all(re.fullmatch(r"\d+\.\d\d", row["fee"]) and 10 < int(row["age"]) < 95 for row in rows)
    assert {datetime.datetime.strptime(row["seen on"], "%d/%m/%Y").year for row in rows} <= set(
        range(2020, 2024)
    )
    assert sum(row["fee"] == "0.00" for row in rows) / len(rows) == pytest.approx(0.7, abs=0.05)
    assert share_ill(rows, old=True) > 0.75 and share_ill(rows, old=False) < 0.25
    steps_alone = library.accounting.epsilon([tuple(phase.values()) for phase in report["phases"]], 1e-5)
    assert steps_alone + 0.2 < report["epsilon"] <= 4 and "model.safetensors" in report["files_sha256"]


def test_generate_draws_more_rows_from_the_published_files_alone(hushgrad, copy):
    shutil.copytree(copy, "out", ignore=shutil.ignore_patterns("checkpoint"))
    for name in ("one", "two"):
        assert hushgrad(f"generate --model out --samples 9000 --seed 1 --output {name}.csv")[0] == 0
    rows = read_csv("one.csv")
    assert rows == read_csv("two.csv") and len(rows) == 9000 and share_ill(rows, old=True) > 0.75
    assert hushgrad("generate --model out --samples 9000 --seed 1 --output one.jsonl")[0] == 0
    assert list(map(json.loads, Path("one.jsonl").read_text().splitlines())) == [
        row | {"age": int(row["age"]), "fee": float(row["fee"]), "Ward": row["Ward"].lstrip("'")}
        for row in rows
    ]
    assert "Leave that out" in hushgrad("generate --model out --temperature 0.5 --output three.csv")[2]
    assert "hushgrad generate --model out" in hushgrad(TABLE)[2]
    Path("out/model.safetensors").write_bytes(b"cut short")
    assert "model.safetensors is damaged" in hushgrad("generate --model out --output three.csv")[2]


def test_a_folder_of_format_1_opens(hushgrad):
    stored = Path(__file__).parents[1] / "stored/synthesize-1"
    assert hushgrad(f"generate --model {stored} --samples 2000 --seed 0 --output more.csv")[0] == 0
    assert list(read_csv("more.csv")[0]) == COPIED and share_ill(read_csv("more.csv"), old=True) > 0.75


def test_evaluate_compares_with_held_out_rows_and_finds_copies(hushgrad, copy):
    shutil.copytree(copy, "out")
    write_csv("held.csv", patients(500, seed=1))
    status, out, _ = hushgrad("evaluate --model out --data held.csv")
    synthetic, real, unrelated = map(float, re.search(r"AUC for 'ill'(.*)", out)[1].split())
    assert status == 0 and synthetic > 0.8 and real > 0.8 and unrelated < 0.65
    assert "0.00% of the synthetic" in out or float(re.search(r"([\d.]+)% of the synthetic", out)[1]) < 3
    assert float(re.search(r"single columns +(\S+)", out)[1]) < 0.06  # '=South() is =South()
    page = Path("out-evaluation.html").read_text("utf-8")
    assert "For the curator only" in page and page.count("<img") == 2 and "<b>East" not in page

    write_csv("out/synthetic.csv", patients(3000)[:100] + patients(100, seed=2))
    out = hushgrad("evaluate --model out --data held.csv --label-column age")[1]
    assert 50 <= float(re.search(r"([\d.]+)% of the synthetic", out)[1]) < 53 and "R² for 'age'" in out
    write_csv("dotted.csv", [row | {"ill": "yes."} for row in patients(50, seed=1)])
    for options, cause in {
        f"--data {copy.parent / 'data.csv'}": "holds the training rows",
        "--data held.csv --page out/page.html": "is for publishing",
        "--data held.csv --page held.csv": "is not a page",
        "--data held.csv --label-column note": "is not among",
        "--data labels.jsonl": "has no column 'Ward'",
        "--data dotted.csv": "none of the synthetic values",
    }.items():
        assert cause in hushgrad(f"evaluate --model out {options}")[2]


def test_the_plan_says_what_is_left_out_and_a_dry_run_writes_nothing(hushgrad):
    status, out, _ = hushgrad(f"{TABLE} --dry-run")
    assert status == 0 and not Path("out").exists() and "'seen on': dates from" in out
    assert re.fullmatch(r"'id' \(.*named like.*\), 'note' \(.*free text.*\)", fields(out)["left out"])


def test_names_and_ids_that_repeat_are_left_out_unless_the_schema_has_them(hushgrad):
    named = ["patientId", "First Name", "EMAIL", "shop_name"]
    write_csv("data.csv", [dict.fromkeys([*named, "paid"], "ab"[n % 2]) for n in range(400)])
    Path("schema.json").write_text('{"shop_name": {"type": "category"}}')
    plan = fields(hushgrad(f"{TABLE} --schema schema.json --dry-run")[1])
    assert re.findall("'(.*?)'", plan["left out"]) == named[:3]


def test_too_many_categories_are_refused(hushgrad):
    write_csv("data.csv", [dict.fromkeys("abcdef", 0)] * 400)
    column = {"type": "category", "values": list(range(1000))}
    Path("schema.json").write_text(json.dumps(dict.fromkeys("abcdef", column)))
    assert "the most is 5,000" in hushgrad(f"{TABLE} --schema schema.json")[2] and not Path("out").exists()


def test_a_stopped_run_resumes_with_its_schema_to_the_same_rows(hushgrad, monkeypatch, runs):
    assert hushgrad(f"{QUICK} --output whole")[0] == 0 and runs[0].fallback_reason is None
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(JobTrainer, "should_stop", lambda self: self.steps_taken == 2)
        hushgrad(QUICK)
    assert "Give its synthesize command again" in hushgrad("generate --model out --output more.csv")[2]
    monkeypatch.setattr("hushgrad._cli.synthesize.plan.survey", pytest.fail)
    assert "holds another run" in hushgrad(f"{QUICK} --columns age")[2]
    assert "resumed after step 2" in hushgrad(QUICK)[1]
    assert read_csv("out/synthetic.csv") == read_csv("whole/synthetic.csv")
    Path("out/synthetic.csv").write_text("edited")
    assert (
        "kept out/synthetic.csv" in hushgrad(QUICK)[1] and Path("out/synthetic.csv").read_text() == "edited"
    )


def test_a_resume_after_its_earlier_run_has_gone_on_is_told_a_way_that_works(hushgrad, monkeypatch):
    first = f"{QUICK} --epsilon 6 --output first"
    second = f"{QUICK} --epsilon 12 --earlier first"
    with monkeypatch.context() as patch:
        patch.setattr(JobTrainer, "should_stop", lambda self: self.steps_taken == 2)
        for line in (first, second):
            with pytest.raises(SystemExit):
                hushgrad(line)
    assert hushgrad(first)[0] == 0
    status, _, error = hushgrad(second)
    assert status == 2 and "has gone on" in error and "a new --output" in error, error
    assert hushgrad(f"{second} out --output next --epsilon 20")[0] == 0
    assert len(json.loads(Path("next/privacy_report.json").read_bytes())["earlier"]) == 2


def test_a_run_is_not_relabelled_as_one_for_other_people(hushgrad):
    line = f"{QUICK} --columns age ill"
    assert hushgrad(f"{line} --person-column id")[0] == 0
    assert "person_column 'id' there and 'note' here" in hushgrad(f"{line} --person-column note")[2]


def test_one_rows_spelling_of_a_column_does_not_blank_the_others(hushgrad):
    Path("data.jsonl").write_text('{"age": 1}\n' * 400 + '{"Age": 1}')
    assert "Spell 'Age' in one way" in hushgrad(f"{TABLE} --data data.jsonl --columns Age")[2]


def test_amounts_keep_their_sign_and_marks_and_lost_cells_are_counted(hushgrad):
    write_csv(
        "data.csv", [{"owed": f"-1.{n % 7}00,50 €", "ill": "no" if n > 4 else "yes"} for n in range(800)]
    )
    owed = {"type": "number", "like": "1.000,00 €", "decimals": 2, "min": "-2000", "max": "-1000"}
    Path("schema.json").write_text(json.dumps({"owed": owed}))
    assert fields(hushgrad(f"{QUICK} --schema schema.json")[1])["cells lost"].startswith("5 of 'ill'")
    assert all(re.fullmatch(r"-[12]\.\d{3},\d\d €", row["owed"]) for row in read_csv("out/synthetic.csv"))


def test_rows_of_json_take_a_schema_and_a_list_of_columns(hushgrad):
    rows = [{"b": n % 2 == 0, "a": n % 7 / 2} | ({"c": None} if n % 3 else {}) for n in range(400)]
    Path("data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("schema.json").write_text(json.dumps({"a": {"type": "number", "decimals": 1, "min": 0, "max": 3}}))
    line = f"{QUICK} --data data.jsonl --schema schema.json --rows 300"
    assert "no row may decide them" in hushgrad(line)[2]
    status, out, _ = hushgrad(f"{line} --columns a B --epsilon inf")
    rows = read_csv("out/synthetic.csv")
    assert (
        status == 0
        and "NOT PRIVATE" in out.splitlines()[-1]
        and list(rows[0]) == ["a", "B"]
        and len(rows) == 300
    )
    assert {row["a"] for row in rows} == {str(n / 2) for n in range(7)}
    assert {row["B"] for row in rows} == {"true", "false"}


@pytest.mark.parametrize(
    ("options", "content", "cause"),
    [
        ("--epsilon 0.1", "", "too small for --epsilon 0.1"),
        ("--columns id note", "", "no usable column"),
        ("--columns id", "", "no usable column"),
        ("--columns agee", "", "no column 'agee'"),
        ("--person-column Ward", "", "names no person"),
        ("--labels a b", "", "Add --model"),
        ("--model llama --columns age", "", "are for a table"),
        ("--output llama", "", "holds other files"),
        ("--data given.csv", "Ann,41\n" + "Bo,52\n" * 500, "somebody's row"),
        ("--data given.csv", "Ann,f\n" + "Bo,f\n" * 500, "somebody's row"),
        ("--data given.csv", "\n".join([",".join(f"{c}{n}" for n in range(101)) for c in "ab"]), "1 to 100"),
        ("--schema given.csv", "{", "not JSON"),
        ("--schema given.csv", "[" * 100_000, "not JSON"),
        ("--schema absent.json", "", "absent.json"),
        ("--schema given.csv", '{"agee": {"type": "number"}}', "not among the columns"),
        ("--schema given.csv", '{"age": "number"}', 'needs a "type"'),
        ("--schema given.csv", '{"age": {"type": "number", "least": 1}}', "has 'least'"),
        ("--schema given.csv", '{"age": {"type": "number", "min": 1}}', 'both a "min" and a "max"'),
        ("--schema given.csv", '{"age": {"type": "number", "min": 30, "max": 99}}', "on line"),
        ("--schema given.csv", '{"fee": {"type": "number"}}', 'how many "decimals"'),
        ("--schema given.csv", '{"fee": {"type": "number", "like": "ten"}}', 'as its "like"'),
        ("--schema given.csv", '{"seen on": {"type": "date"}}', "on line 2"),
        ("--schema given.csv", '{"ill": {"type": "category", "values": ["yes"]}}', "not allow 'no'"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_input_gets_one_line_and_nothing_is_written(hushgrad, options, content, cause):
    Path("given.csv").write_text(content)
    status, _, err = hushgrad(f"{TABLE} {options}")
    assert status == 2 and cause in err and len(err.splitlines()) == 1 and not Path("out").exists()


def test_the_function_refuses_an_unknown_option_and_rows_in_memory():
    with pytest.raises(library.HushgradError, match="path of a file"):
        library.synthesize(patients(3), epsilon=1, output="out")
    with pytest.raises(library.HushgradError, match="--colour"):
        library.synthesize("data.csv", epsilon=1, output="out", columns=["age", "ill"], colour="red")


def test_labelled_text_is_drawn_by_the_noised_counts_and_is_judged(hushgrad, runs):
    rows = [
        {"Label": "good" if n % 4 else "very_bad", "note": n, "Text": f"a b{' c' * (n % 4)}"}
        for n in range(400)
    ]
    write_csv("texts.csv", rows)
    write_csv("held.csv", rows[:50])
    status, out, _ = hushgrad(f"{TEXT} --data texts.csv --rows 96 --labels good very_bad --seed 0")
    drawn = read_csv("out/synthetic.csv")
    assert status == 0 and list(drawn[0]) == ["Label", "Text"] and len(drawn) == 96 and "'note'" in out
    assert 12 < sum(row["Label"] == "very_bad" for row in drawn) < 38 and all(row["Text"] for row in drawn)
    assert runs[0].setup.encoded.rows[0] == {"prompt": "Topic: very bad\nText:", "completion": " a b"}
    assert hushgrad("generate --model out --samples 3 --output more.csv")[0] == 0
    assert [list(row) for row in read_csv("more.csv")] == [["Label", "Text"]] * 3
    stored = json.loads(Path("out/synthesize.json").read_bytes())["run"]
    counts = stored.pop("token_counts")
    assert counts["good"]["c"] > 50 > 5 > counts["very_bad"].get("c", 0)
    for damage in (
        {"selection": stored["selection"] | {"head_noise": 0.0}},
        {"token_counts": {"good": {}}},
        {"token_counts": counts | {"good": {"a": -5}}},
        {"label_counts": {"good": 0, "very_bad": 0}},
        {"columns": {}},
        {"max_length": 0},
    ):
        run = stored | {"token_counts": counts} | damage
        Path("out/synthesize.json").write_text(json.dumps({"format": 2, "run": run}))
        assert "is damaged" in hushgrad("generate --model out --samples 3 --output none.csv")[2]
    del stored["token_noise"]
    Path("out/synthesize.json").write_text(json.dumps({"format": 1, "run": stored}))
    assert hushgrad("generate --model out --samples 3 --output from-format-1.csv")[0] == 0
    for labels in (["good", "very_bad", "very_bad"], ["very_bad"]):
        write_csv("out/synthetic.csv", [{"Label": label, "Text": "z"} for label in labels])
        assert "NO BETTER" in hushgrad("evaluate --model out --data held.csv")[1]
    assert "check --labels" in hushgrad(f"{TEXT} --output other --labels good fair")[2]
    assert "other labels" in hushgrad(f"{TEXT} --data texts.csv --labels good very_bad third")[2]
    assert "larger --max-length" in hushgrad(f"{TEXT} --output other --labels good bad {'a_' * 14}")[2]
    small = transformers.OpenAIGPTConfig(vocab_size=17, n_embd=8, n_layer=1, n_head=1)  # it keeps no cache
    for part in (transformers.OpenAIGPTLMHeadModel(small), chats.tokenizer()):
        part.save_pretrained("gpt")
    status, _, err = hushgrad(f"{TEXT} --output other --model gpt")
    assert status == 2 and "cache" in err and not Path("other").exists()


@pytest.mark.parametrize(
    "line",
    [
        f"{TABLE} --data many.csv --columns ill",
        TEXT,
        "finetune --data labels.jsonl --model bert --output out",
    ],
)
def test_the_least_epsilon_that_a_refusal_names_pays_for_the_counts_too(hushgrad, copy, line):
    write_csv("many.csv", patients(5000))
    second = f"{line} --earlier {copy} --dry-run --epsilon"
    least = float(re.search(r"Give more than ([\d.]+)\.", hushgrad(f"{second} 1")[2])[1])
    assert least < 5
    status, _, error = hushgrad(f"{second} {least + 1e-5}")
    assert status == 0, error


@pytest.mark.heavy
def test_the_hidden_units_learn_what_no_pair_of_columns_shows(hushgrad):
    rng = random.Random(0)
    pairs = [rng.choices("wxyz", k=2) for _ in range(10_000)]
    write_csv("data.csv", [{"a": a, "b": b, "same": a == b} for a, b in pairs])
    assert "hidden units" in hushgrad(f"{TABLE} --epsilon 1 --seed 0")[1]
    rows = read_csv("out/synthetic.csv")
    assert sum(row["same"] == str(row["a"] == row["b"]) for row in rows) > 0.9 * len(rows)


@pytest.mark.heavy
def test_two_processes_give_the_rows_of_one(hushgrad):
    assert hushgrad(f"{QUICK} --output alone")[0] == 0
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", "-m", "hushgrad", *QUICK.split()]
    subprocess.run(command, env=environment(), check=True, timeout=300)
    assert read_csv("out/synthetic.csv") == read_csv("alone/synthetic.csv")
