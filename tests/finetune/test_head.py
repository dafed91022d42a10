"""The head that is fitted to frozen features: its privacy, its pooling, and the labels of one that was trained."""

import json
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import chats, oracle
from support.command import FORMS, SAID, fields, save, tiny, write
from support.paths import paths

import hushgrad as library
from hushgrad._cli.finetune import head, models, pooling, settings
from hushgrad._cli.finetune.tasks import Classification
from hushgrad._privacy.mechanisms import Keys

LABELS = "finetune --model bert --data labels.jsonl --output out --precision fp32 --seed 0"
CLASSIFIER = "AutoModelForSequenceClassification"
KEYS = Keys(bytes(32))


@pytest.mark.parametrize("owners", [None, ["ann"] * 9 + ["bo"] * 11])
def test_the_centre_costs_no_more_than_one_gaussian(monkeypatch, owners):
    """Beside all released sums, the last unit's rows are huge. Each sum's shift counts in units of its noise."""
    torch.manual_seed(0)
    rows, sums = torch.randn(20, 6) + 2, []
    count = 11 if owners else 1
    rows[-count:] = 1e30 * torch.ones(6)
    monkeypatch.setattr(head, "noised", lambda total, std, *_: sums.append(total / std) or 1.0)
    for end in (20, 20 - count):
        head.noised_centre(rows[:end], owners and owners[:end], 20, 1.0, 5.0, KEYS)
    with_unit, without = torch.tensor(sums).view(2, 8)
    assert 0.9 / 5 < (with_unit - without).norm() <= 1.001 / 5


def test_the_releases_before_the_steps_add_up_to_what_is_charged(hushgrad, monkeypatch):
    trainers, multipliers, build, centre = [], [], head.PrivateTrainer, head.noised_centre
    monkeypatch.setattr(
        head,
        "PrivateTrainer",
        lambda *given, **named: trainers.append(build(*given, **named)) or trainers[-1],
    )
    monkeypatch.setattr(head, "noised_centre", lambda *given: multipliers.append(given[4]) or centre(*given))
    assert hushgrad(f"{LABELS} --epsilon 8 --epochs 0.5")[0] == 0
    report, [inner] = json.loads(Path("out/privacy_report.json").read_bytes()), trainers
    charged = report["selection"]["head_noise"]
    assert multipliers[0] ** -2 + inner.steps_taken / inner.noise_multiplier**2 == pytest.approx(charged**-2)
    phases = [tuple(phase.values()) for phase in report["phases"] + report["beside_steps"]["phases"]]
    assert (charged, 1, 1) in phases and library.accounting.epsilon(phases, 1e-5) < report["epsilon"] <= 8
    assert "Before the steps" in Path("out/privacy_report.md").read_text("utf-8")


def test_the_heads_step_equals_the_loop(hushgrad, runs, monkeypatch):
    rows = [FORMS["labels"](*said) for said in SAID[:8]]
    write("labels.jsonl", rows)
    ids = [torch.tensor([chats.tokenizer().encode(row["text"])]) for row in rows]
    means = torch.cat([chats.bert().eval().double()(one).last_hidden_state.mean(1) for one in ids]).detach()
    features = torch.tanh(F.layer_norm(means, [16]) / 8 + 0.25)
    direction = F.normalize(F.normalize(features).sum(0), dim=0)
    across = features - torch.outer(features @ direction, direction)
    centred = F.pad(across / across.norm(dim=1).log().mean().exp(), (0, 1), value=0.2)
    layer = torch.nn.Linear(17, 2, bias=False)
    torch.nn.init.zeros_(layer.weight)

    def loss(model, at):
        return F.cross_entropy(10 * model(centred[at]), torch.tensor(int(rows[at]["label"] == "good")))

    gradients = oracle.example_gradients(layer, loss, range(8), lambda one: one[0])
    bound = oracle.splitting_bound(gradients)
    assert (
        hushgrad(f"{LABELS} --epsilon inf --head-only --epochs 1 --learning-rate 8 --max-norm {bound}")[0]
        == 0
    )
    expected = -oracle.clipped_sum(gradients, bound)["weight"]
    oracle.assert_close({"weight": runs[0].setup.head.weight.detach()}, {"weight": expected}, 0.02)
    saved = transformers.AutoModelForSequenceClassification.from_pretrained("out")
    logits = torch.cat([saved(one).logits for one in ids])
    torch.testing.assert_close(
        logits.double(), 10 * centred @ expected.T, rtol=0.03, atol=0.03 * logits.std().item()
    )
    assert paths(runs[0]).looped == 0


@pytest.mark.parametrize(
    ("family", "takes_mean"),
    [
        *(
            (family, True)
            for family in ("bert", "distilbert", "roberta", "electra", "xlm-roberta", "camembert")
        ),
        *((family, False) for family in ("modernbert", "eurobert", "deberta-v2", "mpnet", "gpt2", "llama")),
    ],
)
def test_a_stock_model_computes_what_the_head_does(tmp_path, family, takes_mean):
    sizes = {"pooler_hidden_size": 16} if family == "deberta-v2" else {}
    save(encoder := tiny(family, **sizes), tmp_path / "base")
    model = models.load(str(tmp_path / "base"), CLASSIFIER)
    task = Classification(chats.tokenizer(), 8, ["x", "y", "z"], config=model.config)
    pooling.set_outputs(model, task.labels, task.problem_type, {})
    pooling.pool(model)
    batch = task.collate([task.item({"text": text})[0] for text in ("a b c d", "e f", "g", "h a h")])
    with torch.no_grad():
        features = head.features(task, model.eval(), batch)
        fitted = head.Head(pooling.output_layer(model), task)
        for tensor in (fitted.weight, fitted.direction):
            tensor.copy_(F.normalize(torch.randn_like(tensor), dim=-1))
        fitted.lengths.copy_(torch.tensor([2.0, 0.5]))
        fitted.install(model)
        model.save_pretrained(tmp_path / "out")
        saved = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
        torch.testing.assert_close(task.logits(saved, batch), fitted(features), atol=1e-3, rtol=1e-4)
        if takes_mean:
            ids, mask = batch["input_ids"], batch["attention_mask"]
            mean = (encoder(ids, mask).last_hidden_state * mask[..., None]).sum(1)
            assert torch.cosine_similarity(features - features.mean(1, keepdim=True), mean).min() > 0.97


def test_a_sentence_encoder_that_pools_at_its_first_token_gets_no_layer(tmp_path):
    save(tiny("bert"), tmp_path)
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    pooling.set_outputs(model := models.load(str(tmp_path), CLASSIFIER), ["x", "y"], None, {})
    pooling.pool(model)
    assert model.config.num_hidden_layers == 1


@pytest.mark.parametrize(
    ("options", "labels"), [("", ["GOOD", "fair", "bad"]), ("--labels new bad GOOD", ["GOOD", "bad", "new"])]
)
def test_a_trained_head_keeps_its_labels_and_their_order(hushgrad, options, labels):
    names = dict(enumerate(["good", "fair", "bad"]))
    save(model := tiny("bert", CLASSIFIER, id2label=names), "trained")
    write("labels.jsonl", [{"text": a, "label": word.replace("good", "GOOD")} for a, _, word in SAID[:8]])
    line = f"{LABELS} --model trained --epsilon inf --head-only --epochs 1 --learning-rate 1e-9 {options}"
    assert hushgrad(line)[0] == 0
    tuned, ids = (
        transformers.AutoModelForSequenceClassification.from_pretrained("out"),
        torch.tensor([[9, 10]]),
    )
    before, after = (
        {
            name.lower(): logit
            for name, logit in zip(one.config.id2label.values(), one(ids).logits[0], strict=True)
        }
        for one in (model, tuned)
    )
    assert list(tuned.config.id2label.values()) == labels
    for name in before.keys() & after.keys():
        torch.testing.assert_close(after[name], before[name])


def test_adapters_follow_only_where_labels_have_enough_rows_for_the_noise(hushgrad, monkeypatch):
    def trains(options):
        return fields(hushgrad(f"{LABELS} --dry-run --epsilon 8 --labels good bad {options}")[1])["trains"]

    assert "nothing else" in trains("")
    monkeypatch.setattr(settings, "_ROWS_FOR_ADAPTERS", 150)
    assert "then LoRA" in trains("") and "nothing else" in trains("fair poor")
    assert settings.adapters_help(100, 0.6) and not settings.adapters_help(100, math.inf)


def test_a_head_resumes_and_counts_the_runs_in_its_frozen_model(hushgrad, monkeypatch):
    line = f"{LABELS} --epsilon 3 --labels good bad --head-only --epochs 4 --person-column who"
    assert hushgrad(f"{line} --output whole")[0] == 0
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(library.PrivateTrainer, "should_stop", lambda self: self.steps_taken == 2)
        hushgrad(line)
    monkeypatch.setattr(head, "noised_centre", pytest.fail)
    assert "resumed after step 2" in hushgrad(line)[1]
    assert Path("out/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()
    Path("whole/finetune.json").write_text(
        Path("out/finetune.json").read_text().replace("head_noise", "lost")
    )
    assert "is damaged" in hushgrad(f"{line} --output whole")[2]
    assert "--other-data" in hushgrad(f"{line} --model out --output next")[2]
