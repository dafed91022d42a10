"""What a run takes from its base model, and what happens when that changes."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from support import chats
from support.command import MORE_FORMS, SAID, fields, save, tiny, write

from hushgrad._cli.finetune import models
from hushgrad._cli.jobs import JobTrainer

LABELS = "finetune --data labels.jsonl --precision fp32 --labels good bad"


def epsilon_of(folder):
    return float(json.loads(Path(folder, "privacy_report.json").read_bytes())["epsilon"])


@pytest.mark.parametrize("options", ["--head-only --epochs 2", "--epochs 0.5"])
def test_a_run_is_not_saved_on_other_weights_than_it_began_with(hushgrad, options):
    line = f"{LABELS} --model bert --epsilon 8 --output out {options}"
    assert hushgrad(line)[0] == 0
    before = Path("out/model.safetensors").read_bytes()
    save(tiny("bert"), "bert")
    status, _, error = hushgrad(line)
    assert status == 2 and "model_weights_digest" in error
    assert Path("out/model.safetensors").read_bytes() == before


def test_weights_that_change_during_a_run_can_be_put_back(hushgrad, monkeypatch):
    line, train = f"{LABELS} --model bert --epsilon 8 --output out --head-only --epochs 2", JobTrainer.train
    shutil.copytree("bert", "kept")
    with monkeypatch.context() as patch:
        patch.setattr(JobTrainer, "train", lambda self: (train(self), save(tiny("bert"), "bert")))
        assert "have changed" in hushgrad(line)[2]
    shutil.copytree("kept", "bert", dirs_exist_ok=True)
    assert "saved in out" in hushgrad(line)[1]


def test_a_run_that_did_not_store_its_bases_digest_counts_what_the_base_holds_now(hushgrad):
    line = f"{LABELS} --model first --epsilon 8 --output out --epochs 0.5"
    shutil.copytree("bert", "first")
    assert hushgrad(line)[0] == 0
    stored = json.loads(Path("out/finetune.json").read_bytes())
    del stored["run"]["model_weights_digest"]
    Path("out/finetune.json").write_text(json.dumps(stored))
    shutil.rmtree("first")
    assert hushgrad(f"{LABELS} --model bert --epsilon 3 --output first --epochs 0.5")[0] == 0
    assert hushgrad(line)[0] == 0 and epsilon_of("out") > 8.3


def test_a_classifiers_pooling_layer_is_no_part_of_its_encoder(hushgrad):
    assert hushgrad(f"{LABELS} --model bert --epsilon 8 --output out --head-only --epochs 1")[0] == 0
    ids = torch.tensor([[5, 6, 7]])
    tagger = models.load("out", "AutoModelForTokenClassification")
    expected = transformers.AutoModel.from_pretrained("bert")(ids).last_hidden_state
    torch.testing.assert_close(tagger.base_model(ids).last_hidden_state, expected)


def test_a_label_that_is_rare_within_everyones_rows_is_selected(hushgrad):
    rows = [
        MORE_FORMS["entities"](SAID[0][0], "", "bad" if row % 8 else "good") | {"who": f"p{row // 8}"}
        for row in range(1600)
    ]
    write("tags.jsonl", rows)
    line = "finetune --model bert --data tags.jsonl --epsilon 8 --output out --person-column who --dry-run"
    assert "'B-good'" in fields(hushgrad(line)[1])["labels"]


def test_a_model_without_a_limit_on_its_length_gets_the_default(hushgrad):
    config = transformers.XLNetConfig(vocab_size=40, d_model=16, n_layer=1, n_head=2, d_inner=16)
    save(transformers.XLNetModel(config), "xlnet")
    status, out, error = hushgrad(f"{LABELS} --model xlnet --epsilon 8 --output out --head-only --dry-run")
    assert status == 0, error
    assert "512 tokens" in fields(out)["length"]


@pytest.mark.parametrize(
    ("offset", "stored", "options", "expected"),
    [
        (0, torch.bfloat16, "", "bf16"),
        (1000, torch.float32, "", "fp32"),
        (1000, torch.bfloat16, "", "fp32"),
        (1000, torch.float32, "--precision bf16", "bf16"),
    ],
)
def test_bf16_is_the_default_only_where_it_keeps_the_logits_apart(
    hushgrad, monkeypatch, offset, stored, options, expected
):
    monkeypatch.setattr("hushgrad._cli.finetune.run.has_bf16", lambda _: True)
    torch.manual_seed(0)
    config = transformers.PhiConfig(**chats.SIZE, vocab_size=len(chats.WORDS), initializer_range=0.3)
    model = transformers.PhiForCausalLM(config)
    model.lm_head.bias.data += offset  # which changes no prediction
    for part in (model.to(stored), chats.tokenizer()):
        part.save_pretrained("phi")
    line = (
        f"finetune --data text.jsonl --model phi --epsilon 8 --output out --max-length 8 --dry-run {options}"
    )
    assert fields(hushgrad(line)[1])["machine"].split(", ")[1] == expected
