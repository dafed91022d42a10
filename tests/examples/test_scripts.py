"""The example programs, end to end, on tiny models that are built here."""

import math
import os
import random
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import classify_text
import digits
import finetune_lm
import pytest
import torch
import trainer_lora
import transformers
from _shared import InputError
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers

import hushgrad

WORDS = ["[PAD]", "[UNK]", "good", "bad", *"abcdefgh"]


def save_with_tokenizer(model, folder):
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]").save_pretrained(folder)
    model.save_pretrained(folder)


def figure(name, out):
    return float(re.search(rf"^{name} ([\d.]+|inf)", out, re.MULTILINE)[1])


def test_digits(capsys):
    digits.main()
    out = capsys.readouterr().out
    assert figure("accuracy", out) > 85
    assert 2.97 <= figure("epsilon", out) <= 3


@pytest.fixture
def reviews(tmp_path):
    size = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(WORDS), max_position_embeddings=16, **size)
    save_with_tokenizer(transformers.BertModel(config), tmp_path / "bert")
    rng = random.Random(0)
    rows = [
        f"{word} {' '.join(rng.choices(WORDS[4:], k=rng.randint(0, 4)))},{word}" for word in WORDS[2:4] * 200
    ]
    (tmp_path / "reviews.csv").write_text("\r\n".join(["text,label", *rows]), encoding="utf-8-sig")
    settings = "--batch-size 100 --micro-batch-size 64 --epochs 5 --lr 0.02 --seed 0"
    return ["--model", str(tmp_path / "bert"), "--data", str(tmp_path / "reviews.csv"), *settings.split()]


@pytest.mark.parametrize("option", ["--epsilon=8", "--noise-correction", "--no-privacy"])
def test_the_classifier_learns_and_is_saved(reviews, option, tmp_path, capsys):
    classify_text.main([*reviews, option, "--output", str(tmp_path / "out")])
    out, err = capsys.readouterr()
    private = option != "--no-privacy"
    assert figure("accuracy", out) > 90
    assert figure("epsilon", out) == (pytest.approx(7.96, abs=0.04) if private else math.inf)
    assert ("outside the guarantee" in err) == private
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out").id2label == {0: "bad", 1: "good"}


def test_only_the_last_layers_train(reviews, tmp_path):
    classify_text.main([*reviews, "--train-layers=1", "--epochs=0.5", f"--output={tmp_path / 'out'}"])
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("bert", "out"))
    for name, value in before.items():
        assert torch.equal(value, after[f"bert.{name}"]) == name.startswith("embeddings"), name


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--labels good neutral", "line 3 has the label 'bad'"),
        ("--text-column review", "header has each of .'review', 'label'."),
        ("--batch-size 401", "--batch-size below"),
        ("--train-layers 2", "has 1 blocks"),
    ],
)
def test_the_classifier_refuses_data_that_does_not_fit(reviews, options, cause):
    with pytest.raises(InputError, match=cause):
        classify_text.main([*reviews, *options.split()])


@pytest.mark.heavy
def test_the_trainer_example_resumes_after_an_interrupt(reviews, tmp_path, capsys, monkeypatch):
    settings = "--labels bad good --accumulation 2 --micro-batch-size 50 --epochs 5 --lr 0.05 --seed 0"
    held_out = tmp_path / "held-out.csv"
    held_out.write_text(re.sub(",(?=good|bad)", " unknown,", Path(reviews[3]).read_text("utf-8")), "utf-8")
    options = [*reviews[:4], f"--eval-data={held_out}", *settings.split()]
    trainer_lora.main([*options, f"--output={tmp_path / 'whole'}"])
    whole = capsys.readouterr().out
    assert figure("accuracy", whole) > 90 and 7.92 <= figure("epsilon", whole) <= 8

    step, taken = hushgrad.PrivateTrainer.step, []

    def interrupted_once(trainer):
        taken.append(trainer.steps_taken)
        if len(taken) == 8:
            raise KeyboardInterrupt
        return step(trainer)

    monkeypatch.setattr(hushgrad.PrivateTrainer, "step", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        trainer_lora.main([*options, f"--output={tmp_path / 'cut'}"])
    trainer_lora.main([*options, f"--output={tmp_path / 'cut'}"])
    assert taken == [*range(8), *range(5, 20)]
    adapters = [load_file(tmp_path / name / "adapter_model.safetensors") for name in ("whole", "cut")]
    torch.testing.assert_close(*adapters, atol=0, rtol=0)


@pytest.fixture
def corpus(tmp_path):
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = transformers.GPT2Config(vocab_size=len(WORDS), n_embd=16, n_layer=2, n_head=2, **no_dropout)
    save_with_tokenizer(transformers.GPT2LMHeadModel(config), tmp_path / "gpt2")
    lines = [" ".join(WORDS[4 + n % 3 : 7 + n % 5]) for n in range(120)]
    (tmp_path / "text.txt").write_text("\n\n".join(lines))
    paths = {"--model": "gpt2", "--data": "text.txt", "--eval-data": "text.txt"}
    settings = "--batch-size 30 --micro-batch-size 16 --eval-lines 33 --lr 0.01 --seed 0"
    return [*(f"{option}={tmp_path / name}" for option, name in paths.items()), *settings.split()]


def test_perplexity_is_per_token_and_ignores_padding():
    config = transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=2, initializer_range=0.5)
    model = transformers.GPT2LMHeadModel(config).eval()
    examples = [[1, 2, 3, 4, 5], [6, 7], [8, 0, 1]]
    total = sum(
        model(ids := torch.tensor([row]), labels=ids).loss.item() * (len(row) - 1) for row in examples
    )
    assert finetune_lm.perplexity(model, [*examples, [3]], 3, "cpu") == pytest.approx(math.exp(total / 7))


@pytest.mark.parametrize(
    ("name", "text", "cause"), [("chats.jsonl", "{}", "not plain text"), ("blank.txt", " \n", "has no text")]
)
def test_the_language_model_refuses_a_file_without_lines_of_text(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=cause):
        finetune_lm.read_texts(tmp_path / name, None, SimpleNamespace(encoding=None))


def test_lora_trains_and_saves_only_the_adapter(corpus, tmp_path, capsys):
    finetune_lm.main([*corpus, "--lora=2", f"--output={tmp_path / 'out'}"])
    out = capsys.readouterr().out
    assert figure("perplexity after", out) < figure("perplexity before", out)
    assert all("lora_" in name for name in load_file(tmp_path / "out/adapter_model.safetensors"))


@pytest.mark.heavy
def test_a_run_stopped_under_fsdp_resumes_on_one_process(corpus, tmp_path, capsys):
    finetune_lm.main([*corpus, f"--output={tmp_path / 'whole'}"])
    whole = capsys.readouterr().out

    checkpoint = f"--checkpoint={tmp_path / 'run'}"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    options = [*corpus, checkpoint, "--layout=fsdp", "--stop-after=2", f"--output={tmp_path / 'half'}"]
    half = subprocess.run(
        [*torchrun, "--nproc-per-node=2", finetune_lm.__file__, *options],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert half.returncode == 0, half.stderr
    assert "FallbackWarning" not in half.stderr
    assert figure("perplexity before", half.stdout) == figure("perplexity before", whole)
    assert figure("epsilon", half.stdout) < figure("epsilon", whole)

    finetune_lm.main([*corpus, checkpoint, f"--output={tmp_path / 'resumed'}"])
    resumed = capsys.readouterr().out
    assert figure("resumed after step", resumed) == 2
    assert figure("epsilon", resumed) == figure("epsilon", whole)
    assert figure("perplexity after", resumed) < figure("perplexity before", resumed)
    weights = {
        name: load_file(tmp_path / name / "model.safetensors") for name in ("whole", "half", "resumed")
    }
    torch.testing.assert_close(weights["resumed"], weights["whole"], atol=1e-4, rtol=0)
    assert all(weights["half"][name].shape == value.shape for name, value in weights["whole"].items())
