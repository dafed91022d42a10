"""Every published byte is public, or paid for."""

import hashlib
import json
import re
import shutil
from pathlib import Path

import datasets
import pytest
import torch
import transformers
import trl
from support import chats
from support.command import FORMS, MORE_FORMS, SAID, fields, save, save_for_images, tiny, write

import hushgrad as library
from hushgrad._privacy.mechanisms import Selection

STORED = Path(__file__).parents[1] / "stored/release-2"
QUICK = "--batch-size 50 --epochs 0.5 --precision fp32 --micro-batch-size 50"
LABELS = f"finetune --model bert --data labels.jsonl --epsilon 8 --output out {QUICK}"
COMPLETION = f"finetune --model llama --data completion.jsonl --epsilon 8 --output out {QUICK}"
UNUSUAL = "zebra " * 60, "h", "rare-diagnosis"


def report_of(folder):
    return json.loads(Path(folder, "privacy_report.json").read_bytes())


def published(folder):
    """Every file but the weights, less the random names and the hashes of the weights."""
    found = {}
    for file in sorted(Path(folder).rglob("*")):
        if (
            file.is_file()
            and file.suffix not in (".safetensors", ".distcp", ".metadata")
            and file.name != ".metadata"
        ):
            content = (
                re.sub(rb"[0-9a-f]{16,64}", b"", file.read_bytes())
                if file.suffix in (".json", ".md")
                else file.read_bytes()
            )
            found[str(file.relative_to(folder))] = re.sub(
                rb'"checksum": \d+|"checksums": \{.*?\}', b"", content
            )
    return found


@pytest.fixture
def pinned(monkeypatch):
    """Each value that the ledger pays for is what it would be without any data."""
    monkeypatch.setattr(Selection, "noised_size", lambda *_: 200)
    monkeypatch.setattr("hushgrad._training.step.noised", lambda *_: 1.0)


@pytest.mark.parametrize(
    ("form", "options"),
    [
        *((form, "") for form in FORMS),
        ("labels", "--person-column who --whole-model"),
        ("regression", "--model bert --range 0 4000 --head-only --epochs 1"),
        *(
            pytest.param(form, f"--model {options}", marks=pytest.mark.heavy)
            for form, options in {
                "multilabel": "bert",
                "sentence pairs": "bert",
                "entities": "bert",
                "summaries": "t5",
                "chat": "llama --bits 4",
            }.items()
        ),
    ],
)
@pytest.mark.quick_every(2)
def test_the_command_publishes_the_same_with_or_without_an_unusual_row(
    hushgrad, pinned, tmp_path, form, options
):
    save(tiny("t5", "AutoModelForSeq2SeqLM"), "t5")
    row_of = (FORMS | MORE_FORMS)[form]
    rows = [row_of(*said) | {"who": n} for n, said in enumerate(SAID)]
    odd = {name.upper(): value for name, value in row_of(*UNUSUAL).items()} | {
        "Who": "x",
        "phone": "555",
    }
    model, found = "bert" if form == "labels" else "llama", []
    for content in (rows, [odd, *rows], [*rows, odd]):
        write("data.jsonl", content)
        line = (
            f"finetune --model {model} --data data.jsonl --epsilon 8 --output out --seed 0 {QUICK} {options}"
        )
        assert hushgrad(line)[0] == 0
        found.append(published("out"))
        shutil.rmtree("out")
    assert (
        found[0] == found[1] == found[2]
        and {"README.md", "tokenizer.json", "checkpoint/checkpoint.json"} <= found[0].keys()
    )
    # PEFT finds an adapter's base by its path.
    assert [name for name, content in found[0].items() if str(tmp_path).encode() in content] in (
        [],
        ["adapter_config.json"],
    )


@pytest.mark.heavy
def test_a_folder_of_images_publishes_the_same_with_or_without_an_unusual_one(hushgrad, pinned):
    found = []
    for rows in (SAID, [*SAID, UNUSUAL]):
        save_for_images("vit", "pictures", rows)
        assert hushgrad("finetune --model vit --data pictures --epsilon 8 --output out --seed 0")[0] == 0
        found.append(published("out"))
        shutil.rmtree("out")
    assert found[0] == found[1] and "loss.png" in found[0]


def hf_trainer(rows, **options):
    tokenizer, args = chats.tokenizer(None), transformers.TrainingArguments(**options.pop("args"))
    items = [
        tokenizer(row["text"], truncation=True, max_length=9) | {"label": int(row["label"] == "good")}
        for row in rows
    ]
    model = transformers.BertForSequenceClassification(chats.bert().config)
    return library.hf.Trainer(model, args, train_dataset=items, processing_class=tokenizer, **options)


def trl_trainer(name):
    def build(rows, args, **options):
        config = getattr(trl, f"{name}Config")(**args, max_length=12, bf16=False, use_cpu=True)
        reference = {"ref_model": chats.llama()} if name == "DPO" else {}
        options |= {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": chats.tokenizer()}
        return getattr(library.trl, f"{name}Trainer")(chats.llama(), args=config, **reference, **options)

    return build


@pytest.mark.filterwarnings("ignore:TRL dropped")
@pytest.mark.parametrize(
    ("build", "form"),
    [(hf_trainer, "labels"), (trl_trainer("SFT"), "completion"), (trl_trainer("DPO"), "pairs")],
)
def test_a_trainer_publishes_the_same_whichever_row_is_in_one_place(build, form, pinned, tmp_path):
    rows, found = [FORMS[form](*said) for said in SAID[:30]], []
    for content in (rows, [FORMS[form](*UNUSUAL), *rows[1:]]):
        args = {
            "output_dir": tmp_path / "out",
            "per_device_train_batch_size": 15,
            "num_train_epochs": 1,
            "logging_steps": 1,
        }
        private = {"epsilon": 8.0, "noise_seed": 0, "clipping": library.AdaptiveClipping()}
        trainer = build(content, args=args, private_loss=library.PrivateLoss(4.0), **private)
        trainer.train()
        trainer.save_model()
        trainer.create_model_card()
        found.append(
            {
                name: content
                for name, content in published(tmp_path / "out").items()
                if "training_args" not in name
            }
        )
        weights = (tmp_path / "out/model.safetensors").read_bytes()
        assert report_of(tmp_path / "out")["files_sha256"] == {
            "model.safetensors": hashlib.sha256(weights).hexdigest()
        }
        shutil.rmtree(tmp_path / "out")
    assert found[0] == found[1] and "checkpoint-2/trainer_state.json" in found[0]


def test_the_plan_follows_the_noised_size_and_rare_labels_are_left_out(hushgrad, runs, monkeypatch):
    rows = [FORMS["labels"](*said) for said in [*SAID, UNUSUAL, UNUSUAL]]
    write("labels.jsonl", rows)
    monkeypatch.setattr(Selection, "noised_size", lambda *_: 400)
    status, out, _ = hushgrad(f"{LABELS} --eval-data labels.jsonl")
    plan, report = fields(out), report_of("out")
    assert status == 0 and (plan["N"], plan["planned for N"].split()[0]) == ("202", "400")
    assert "2 rows" in plan["left out"] and "'rare-diagnosis' (2)" in plan["left out"]
    assert list(transformers.AutoConfig.from_pretrained("out").label2id) == ["bad", "good"]
    assert (report["dataset_size"], report["sample_rate"], report["steps"]) == (400, 1 / 8, 4)
    assert report["neighbouring_relation"] == "add_or_remove" and "public_size" not in report["assumptions"]
    steps_alone = library.accounting.epsilon([tuple(phase.values()) for phase in report["phases"]], 1e-5)
    assert steps_alone + 0.08 < report["epsilon"] <= 8
    step = runs[0]._step
    sampled = [step.mechanism.sample(step.keys, number) for number in range(100)]
    assert sum(map(len, sampled)) == pytest.approx(100 * 200 / 8, rel=0.1) and max(map(max, sampled)) == 199


def test_a_resume_keeps_the_size_and_the_labels_that_were_drawn(hushgrad, monkeypatch):
    assert hushgrad(LABELS)[0] == 0
    first = published("out")
    monkeypatch.setattr(Selection, "noised_size", pytest.fail)
    monkeypatch.setattr(Selection, "labels", pytest.fail)
    assert hushgrad(LABELS)[0] == 0 and published("out") == first


def test_labels_that_are_too_rare_must_be_given_perhaps_in_a_file(hushgrad):
    write("labels.jsonl", [FORMS["labels"](*said) for said in SAID[:60]])
    status, _, err = hushgrad(f"{LABELS} --epsilon 0.3")
    assert status == 2 and "give them with --labels" in err and not Path("out").exists()
    Path("names.txt").write_text("good\r\n bad \r\n\r\nnever seen\r\n", encoding="utf-8-sig")
    assert hushgrad(f"{LABELS} --labels names.txt")[0] == 0
    assert list(transformers.AutoConfig.from_pretrained("out").id2label.values()) == [
        "good",
        "bad",
        "never seen",
    ]
    assert (
        "given_labels" in report_of("out")["assumptions"] and not report_of("out")["selection"]["label_noise"]
    )
    assert "absent.txt is not that: No such file" in hushgrad(f"{LABELS} --labels absent.txt")[2]


def test_the_report_can_be_signed(hushgrad):
    assert hushgrad(f"{LABELS} --curator 'The data office'")[0] == 0
    report, digest = report_of("out"), hashlib.sha256()
    for tensor in (
        transformers.AutoModelForSequenceClassification.from_pretrained("out").state_dict().values()
    ):
        digest.update(tensor.flatten().view(torch.uint8).numpy())
    of_file = hashlib.sha256(Path("out/model.safetensors").read_bytes()).hexdigest()
    assert (report["weights_sha256"], report["files_sha256"]) == (
        digest.hexdigest(),
        {"model.safetensors": of_file},
    )
    assert report["description"].items() >= {"model": "bert", "task": "classification"}.items()
    assert report["assumptions"].keys() == {"unit", "public_start", "no_other_training", "secret_key"}
    written = Path("out/privacy_report.md").read_text("utf-8")
    assert hushgrad("report out")[1] == written and of_file in Path("out/README.md").read_text("utf-8")
    assert hushgrad("report out --purpose Triage")[1].replace("- Purpose: `Triage`\n", "") == written


@pytest.mark.parametrize("options", ["", pytest.param("--whole-model", marks=pytest.mark.heavy)])
def test_a_second_run_counts_the_first_on_any_machine(hushgrad, monkeypatch, options, tmp_path):
    assert hushgrad(f"{COMPLETION} --epsilon 2 {options}")[0] == 0
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "elsewhere"))
    second = f"{COMPLETION} --model out --output next"
    status, _, err = hushgrad(f"{second} --epsilon 2")
    assert status == 2 and "--other-data" in err and not Path("next").exists()
    assert hushgrad(second)[0] == 0
    report = report_of("next")
    assert [run["epsilon_alone"] for run in report["earlier"]] == [report_of("out")["epsilon"]]
    assert (
        report["epsilon_alone"] < report["epsilon"] <= 8
        and report["neighbouring_relation"] == "add_or_remove"
    )
    assert (
        "together with 2 earlier runs"
        in hushgrad(f"{second} --model next --output last --epsilon 20 --dry-run")[1]
    )
    assert hushgrad(f"{second} --output apart --epsilon 2 --other-data")[0] == 0
    assert len(report_of("apart")["on_other_data"]) == 1


def test_a_run_after_a_model_without_its_report_shares_what_that_has_left(hushgrad):
    line = "finetune --data labels.jsonl --model bert --head-only --epsilon 4 --output out"
    assert hushgrad(line)[0] == 0
    shutil.copytree(
        "out", "bare", ignore=shutil.ignore_patterns("privacy_report.*", "checkpoint", "finetune.json")
    )
    second = f"{line} --model bare --output next --dry-run"
    least = float(re.search(r"Give more than ([\d.]+)\.", hushgrad(second)[2])[1])
    assert "together with 1 earlier run" in hushgrad(f"{second} --epsilon {least + 1e-5}")[1]
    # The first run's labels took 1e-6 of δ, and labels that are given take none.
    assert "larger delta" in hushgrad(f"{second} --epsilon 8 --delta 1.1e-6")[2]
    assert hushgrad(f"{second} --epsilon 8 --delta 1.1e-6 --labels good bad")[0] == 0


def test_a_refusal_of_rare_labels_blames_only_the_earlier_runs_that_count(hushgrad):
    assert hushgrad(f"{LABELS} --head-only --epsilon 1 --labels good bad")[0] == 0
    write("labels.jsonl", [FORMS["labels"](*said) for said in SAID[:12]])
    second = "finetune --data labels.jsonl --head-only --epsilon 2 --output next --dry-run --model"
    thresholds = []
    for model in ("bert", "out --other-data", "out", "bert --earlier out --other-data"):
        error = hushgrad(f"{second} {model}")[2]
        thresholds.append(int(re.search(r"more than about (\d+) rows", error)[1]))
        assert ("earlier runs" in error) == (thresholds[-1] > thresholds[0])
    assert thresholds[0] == thresholds[1] < thresholds[2] == thresholds[3]


def test_a_finished_model_is_never_trained_again_and_its_prompts_are_not_copied(
    hushgrad, monkeypatch, tmp_path
):
    rows = [{"prompt": f"a secret{n}" if n % 2 else "b c", "completion": " d"} for n in range(60)]
    write("completion.jsonl", rows)
    assert hushgrad(COMPLETION)[0] == 0
    shutil.rmtree("out/checkpoint")
    before = {file: file.read_bytes() for file in Path("out").iterdir()}
    assert "holds a finished run" in hushgrad(COMPLETION)[2]
    assert before == {file: file.read_bytes() for file in Path("out").iterdir()}

    def refusal(prompts):
        Path("made.jsonl").unlink(missing_ok=True)
        status, _, err = hushgrad(
            f"generate --model out --prompts {prompts} --output made.jsonl --max-new-tokens 1"
        )
        assert Path("made.jsonl").exists() == (status == 0)
        return err if status else ""

    Path("copied.txt").write_text("A  secret1\na secret3\nb c\n")
    Path("public.txt").write_text("b c\nd e\n")
    assert "30 of its 60 prompts" in refusal("completion.jsonl") and "2 of its 3 prompts" in refusal(
        "copied.txt"
    )
    assert not refusal("public.txt")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "elsewhere"))
    assert "has answers beside its prompts" in refusal("completion.jsonl") and not refusal("public.txt")


def test_output_folders_of_the_last_release_open_and_resume(hushgrad, tmp_path):
    Path("labels.csv").write_text("text,label\n" + "good a,good\nbad b,bad\n" * 20)
    line = "finetune --model bert --data labels.csv --epsilon 8 --batch-size 10 --epochs 1 --lora-rank 1"
    for name in ("stopped", "finished"):
        file = shutil.copytree(STORED / f"finetune-{name}", Path(name)) / "finetune.json"
        file.write_text(file.read_text().replace('"/bert"', json.dumps(str(tmp_path / "bert"))))
    status, out, _ = hushgrad(f"{line} --output stopped")
    report = report_of("stopped")
    assert (
        status == 0
        and "resumed after step 2 of 4" in out
        and report["epsilon"] == pytest.approx(report_of("finished")["epsilon"], rel=1e-8)
    )
    assert (
        report["neighbouring_relation"] == "zero_out"
        and "names come from the data" in report["description"]["dataset"]
    )
    assert "holds a finished run" in hushgrad(f"{line} --output finished")[2]
    assert (
        "together with 1 earlier run"
        in hushgrad(f"{line} --model finished --output next --epsilon 20 --dry-run")[1]
    )
