"""`hushgrad finetune`, on tiny models that are built here."""

import json
import math
import re
import signal
import subprocess
import sys

import filelock
import pytest
import torch
import torch.nn.functional as F
import transformers
from markdown_it import MarkdownIt
from safetensors.torch import load_file
from support import chats, oracle
from support.command import CHAT, FORMS, QUICK, SAID, fields, tiny
from support.paths import paths
from support.ranks import environment

from hushgrad._cli.finetune import memory, run
from hushgrad._cli.jobs import rate_factor


def held_out(out):
    return [float(figure) for figure in re.findall(r"held-out \D+([\d.]+)", out)]


def test_a_classifier_learns_with_the_defaults_and_loads_with_transformers(hushgrad, runs, tmp_path):
    rows = [f"{word} {a};{word.replace('bad', '<b>`bad')}" for a, _, word in SAID * 3]
    (tmp_path / "<i>.csv").write_text("\r\n".join(["Review;Label", *rows]), encoding="utf-8-sig")
    status, out, err = hushgrad(
        "finetune --model bert --data '<i>.csv' --epsilon 8 --output out --seed 0 --epochs 5"
    )
    assert status == 0 and "ε ≤" in err and "loss ≈" in err
    assert paths(runs[0]).looped == 0 and paths(runs[0]).independence == "proved"
    classify = transformers.pipeline("text-classification", "out")
    found = [
        own["label"].removeprefix("<b>`") for own in classify([f"{word} {b}" for _, b, word in SAID[:50]])
    ]
    assert sum(own == word for own, (*_, word) in zip(found, SAID, strict=False)) >= 40

    report, plan = json.loads((tmp_path / "out/privacy_report.json").read_text("utf-8")), fields(out)
    assert 7.9 < report["epsilon"] <= 8 and report["weights_sha256"]
    assert (int(plan["N"]), int(plan["steps"].split(",")[0])) == (600, report["steps"])
    assert float(plan["noise multiplier"]) == pytest.approx(report["noise_multiplier"], rel=1e-3)
    card = (tmp_path / "out/README.md").read_text("utf-8")
    assert "selected within ε and δ" in card
    assert not re.search("<[bi]>", MarkdownIt().render(card))
    assert "is a classifier" in hushgrad("generate --model out --output samples.jsonl")[2]


def test_a_chat_model_learns_per_person_and_resumes(hushgrad, runs, exact_size, tmp_path, monkeypatch):
    command = f"{CHAT} {QUICK} --epochs 3 --person-column who --eval-data chat.jsonl --learning-rate 0.05"
    status, out, _ = hushgrad(command.replace("output out", "output whole"))
    before, after = held_out(out)
    assert status == 0 and after < before - 0.3 and fields(out)["N"] == "100"
    assert paths(runs[0]).looped == 0 and paths(runs[0]).independence == "proved"

    def killed(self):
        if self.steps_taken == 4:
            raise KeyboardInterrupt
        return step(self)

    with monkeypatch.context() as patch:
        step = run.Run.step
        patch.setattr(run.Run, "step", killed)
        assert hushgrad(f"{command} --save-every 3")[0] == 130
    assert "unfinished run" in hushgrad("generate --model out --output samples.jsonl")[2]
    assert "holds another run: epsilon 8.0 there and 3.0 here" in hushgrad(f"{command} --epsilon 3")[2]
    with filelock.FileLock("out/.lock"):
        assert "in use by another command" in hushgrad(command)[2]
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(run.Run, "step", lambda self: (signal.raise_signal(signal.SIGTERM), step(self))[1])
        hushgrad(f"{command} --save-every 3")
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL and not (tmp_path / "out/README.md").exists()
    out = hushgrad(command)[1]
    assert (
        "resumed after step 3 of 6" in out
        and "stopped after step 4 of 6" in out
        and "resumed after step 4" in out
    )
    torch.testing.assert_close(*(load_file(f"{name}/adapter_model.safetensors") for name in ("out", "whole")))
    assert json.loads((tmp_path / "out/privacy_report.json").read_text("utf-8"))["unit"] == "person"


def log_likelihood(model, prompt, answer):
    """Written from the words, without the command's encoder."""
    words = ["[BOS]", *prompt.split(), *answer.split(), "[END]"]
    ids, count = torch.tensor([chats.WORDS.index(word) for word in words]), len(answer.split()) + 1
    return -F.cross_entropy(model(ids[None]).logits[0, -count - 1 : -1], ids[-count:], reduction="sum"), count


@pytest.mark.parametrize(
    ("form", "switch"),
    [
        ("pairs", ""),
        ("completion", "--recompute"),
        pytest.param("pairs", "--recompute", marks=pytest.mark.heavy),
    ],
)
def test_the_clipped_sum_equals_the_loop(hushgrad, runs, exact_size, tmp_path, monkeypatch, form, switch):
    rows, start = [FORMS[form](*said) for said in SAID[:6]], chats.llama().double()
    start.model.embed_tokens.requires_grad_(False)

    def loss(model, row):
        if form == "completion":
            total, count = log_likelihood(model, row["prompt"], row["completion"])
            return -total / count
        good, bad = (log_likelihood(model, row["prompt"], row[side])[0] for side in ("chosen", "rejected"))
        return -F.logsigmoid(0.1 * (good - good.detach() - bad + bad.detach()))

    gradients = oracle.example_gradients(start, loss, rows, lambda one: one[0])
    bound = oracle.splitting_bound(gradients)
    monkeypatch.setattr(run, "FusedAdam", lambda parameters, lr, betas: torch.optim.SGD(parameters, lr))
    (tmp_path / "six.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = f"--data six.jsonl --whole-model --batch-size 6 --learning-rate 6 --max-norm {bound} {switch}"
    assert hushgrad(f"{CHAT} {QUICK} {options} --epsilon inf")[0] == 0
    after = transformers.AutoModelForCausalLM.from_pretrained("out").state_dict()
    moved = {name: start.state_dict()[name] - after[name] for name in gradients[0]}
    assert runs[0].setup.task.token_losses.fuses_head
    oracle.assert_close(moved, oracle.clipped_sum(gradients, bound), 1e-4)
    assert paths(runs[0]).looped == 0 and paths(runs[0]).independence == "proved"


@pytest.mark.heavy
def test_a_second_run_goes_on_from_an_adapter_within_one_budget(hushgrad, runs, tmp_path):
    assert (
        hushgrad(f"{CHAT} {QUICK} --data text.jsonl --epsilon 3 --mechanism correlated --precision bf16")[0]
        == 0
    )
    second = f"{CHAT} {QUICK} --model out --output next --data pairs.jsonl --eval-data pairs.jsonl --precision bf16"
    assert "together with 1 earlier run" in hushgrad(f"{second} --dry-run")[1]
    assert held_out(hushgrad(f"{second} --epochs 3")[1])[0] > 80
    report = json.loads((tmp_path / "next/privacy_report.json").read_text("utf-8"))
    assert len(report["earlier"]) == 1 and report["epsilon_alone"] < report["epsilon"] <= 8
    assert (tmp_path / "next/model.safetensors").exists() and [paths(own).looped for own in runs] == [0, 0]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("ddp", ""),
        ("fsdp", "--data pairs.jsonl"),
        ("fsdp", "--whole-model"),
        ("fsdp", "--whole-model --recompute"),
        ("fsdp", "--model half"),
        ("fsdp", "--model experts"),
        ("ddp", "--bits 4"),
        ("fsdp", "--model bert --data labels.jsonl --labels good bad"),
        ("fsdp", "--model bert --data labels.jsonl --labels good bad --head-only"),
    ],
)
def test_two_processes_equal_one(hushgrad, layout, options):
    command = f"{CHAT} {QUICK} --person-column who {options}"
    command += f" --eval-data {re.findall(r'[a-z]+[.]jsonl', command)[-1]}"
    experts = tiny("mixtral", "AutoModelForCausalLM", num_local_experts=4, num_key_value_heads=2)
    for name, model in {"half": chats.llama().bfloat16(), "experts": experts}.items():
        model.save_pretrained(name)
        chats.tokenizer().save_pretrained(name)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [
            *torchrun,
            "--nproc-per-node=2",
            "-m",
            "hushgrad",
            *command.split(),
            f"--layout={layout}",
            "--output=two",
        ],
        env=environment() | {"PYTHONPATH": run.__file__.rpartition("hushgrad")[0]},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0 and "FallbackWarning" not in done.stderr, done.stderr[-4000:]
    assert held_out(done.stdout) == pytest.approx(held_out(hushgrad(command)[1]), abs=1e-3)
    file = "model.safetensors" if re.search("whole|labels", options) else "adapter_model.safetensors"
    torch.testing.assert_close(load_file(f"two/{file}"), load_file(f"out/{file}"), atol=1e-4, rtol=1e-4)


def test_a_dry_run_writes_nothing_and_its_micro_batch_owes_nothing_to_the_data(
    hushgrad, tmp_path, monkeypatch
):
    def plan(options, free):
        monkeypatch.setattr(memory, "free_bytes", lambda device: free)
        return hushgrad(f"{CHAT} --dry-run --batch-size 200 --epochs 1 {options}")

    (tmp_path / "long.txt").write_text(f"{'a ' * 40}\n" * 200)
    short, long = (fields(plan(f"--data {name}", 2**21)[1]) for name in ("text.jsonl", "long.txt"))
    sizes = [int(own["machine"].split()[-1]) for own in (short, long, fields(plan("", 2**20)[1]))]
    assert 1 <= sizes[2] < sizes[1] == sizes[0] < 64
    assert short["length"].startswith("0 of 200")
    assert long["length"].startswith("200 of 200 rows were truncated to 32 tokens")
    deep = chats.llama().config
    deep.num_hidden_layers = 6
    transformers.LlamaForCausalLM(deep).save_pretrained("llama")
    usual, frugal = (fields(plan(switch, 2**22)[1])["machine"].split()[-1] for switch in ("", "--recompute"))
    assert int(frugal) > 2 * int(usual)
    assert "Lower --max-length" in plan("", 2**14)[2] and not (tmp_path / "out").exists()


def test_a_small_dataset_gets_enough_steps_by_default(hushgrad):
    plan = fields(hushgrad(f"{CHAT} --dry-run --micro-batch-size 1")[1])
    steps, epochs = map(int, re.findall(r"\d+", plan["steps"]))
    assert epochs > 3 and steps * (epochs - 1) / epochs < 50 <= steps


def test_the_rate_rises_and_falls_and_wastes_no_step():
    factors = [rate_factor(step, 40) for step in range(40)]
    assert factors[:4] == [0.25, 0.5, 0.75, 1] and factors[3:] == sorted(factors[3:], reverse=True)
    assert 0 < factors[-1] < 0.05 and math.isclose(rate_factor(0, 1), 1)


@pytest.mark.parametrize(
    ("options", "content", "cause"),
    [
        ("--data absent.csv", "", "No such file"),
        ("--model ./absent", "", "is not a folder"),
        ("--model .", "", "did not load"),
        ("--model bert --data text.jsonl", "", "not a causal language model"),
        ("--person-column user", "", "no column 'user'"),
        ("--task classification", "", "no header names the columns"),
        ("--data own.jsonl", "\n", "is empty"),
        ("--data own.jsonl", json.dumps({"messages": chats.turns("a")}), "line 1 has no assistant turn"),
        (
            "--data own.jsonl",
            json.dumps({"text": "a" * 1_000_001}),
            "line 1 has more than 1,000,000 characters",
        ),
        ("--data own.jsonl --person-column p", '{"text": "a", "p": ""}', "line 1 names no person"),
        ("--model plain", "", "has no chat template"),
        ("--output bert", "", "holds other files"),
        ("--max-length 4", "", "no answer begins within 4 tokens"),
        ("--max-length 33", "", "from 4 to 32"),
        ("--batch-size 201", "", "at most 200"),
        ("--model bert --data labels.jsonl --labels good fair", "", "line 2 has the label 'bad'"),
        ("--epsilon nan", "", "not a finite number"),
        ("--layout fsdp", "", "torchrun"),
    ],
    ids=lambda value: value[:24],
)
def test_bad_input_gets_one_line_before_anything_is_spent(hushgrad, tmp_path, runs, options, content, cause):
    (tmp_path / "own.jsonl").write_text(content)
    for part in (chats.llama(), chats.tokenizer(None)):
        part.save_pretrained("plain")
    status, out, err = hushgrad(f"{CHAT} {options}")
    assert (status, out, err.count("hushgrad: error")) == (2, "", 1) and cause in err.splitlines()[-1]
    assert not runs and not (tmp_path / "out").exists()
