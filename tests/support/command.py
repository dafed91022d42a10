"""Tiny models and files for the commands, and a way to run those."""

import json
import random
import shlex
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image
from support import chats

from hushgrad._cli import main
from hushgrad._cli.jobs import JobTrainer
from hushgrad._privacy.mechanisms import Selection

RNG = random.Random(0)
SAID = [(chats.words(RNG), chats.words(RNG), ("good", "bad")[n % 2]) for n in range(200)]
FORMS = {
    "labels": lambda a, b, word: {"text": f"{word} {a}", "label": word},
    "text": lambda a, b, word: {"text": a},
    "chat": lambda a, b, word: {"messages": chats.turns(a, "good", b, "good")},
    "completion": lambda a, b, word: {"prompt": a, "completion": f" {b}"},
    "pairs": lambda a, b, word: {"prompt": a, "chosen": f" good {b}", "rejected": " bad"},
}
# Forms that need an encoder, an encoder-decoder, or options.
MORE_FORMS = {
    "multilabel": lambda a, b, word: {"text": f"{word} {a}", "labels": [word, *{"a"} & {*a.split()}]},
    "regression": lambda a, b, word: {"text": f"{word} {a}", "target": 2000.5 + 4 * (word == "good")},
    "sentence pairs": lambda a, b, word: {"premise": a, "hypothesis": f"{word} {b}", "label": word},
    "entities": lambda a, b, word: {
        "tokens": [*a.split(), word],
        "ner_tags": ["O"] * len(a.split()) + [f"B-{word}"],
    },
    "summaries": lambda a, b, word: {"document": f"{word} {a}", "summary": word},
}
CHAT = "finetune --model llama --data chat.jsonl --epsilon 8 --output out"
QUICK = "--batch-size 50 --epochs 1 --precision fp32 --seed 0"


@pytest.fixture
def hushgrad(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    verbosity = transformers.logging.get_verbosity()
    for name, model in {"llama": chats.llama(), "bert": chats.bert()}.items():
        model.save_pretrained(name)
        chats.tokenizer(chats.TEMPLATE if name == "llama" else None).save_pretrained(name)
    for name, form in FORMS.items():
        rows = [form(*said) | {"who": n // 2} for n, said in enumerate(SAID)]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    capsys.readouterr()
    yield lambda line: (main(shlex.split(line)), *capsys.readouterr())
    transformers.logging.set_verbosity(verbosity)


@pytest.fixture
def runs(monkeypatch):
    """Each run that begins to train."""
    found, train = [], JobTrainer.train
    monkeypatch.setattr(JobTrainer, "train", lambda self: (found.append(self), train(self)))
    return found


def write(path, rows):
    Path(path).write_text("\n".join(map(json.dumps, rows)))


def save(model, name):
    model.save_pretrained(name)
    chats.tokenizer(None).save_pretrained(name)


def tiny(family, head="AutoModel", **settings):
    torch.manual_seed(0)
    ids = {"vocab_size": len(chats.WORDS), "pad_token_id": 0, "eos_token_id": 2, "bos_token_id": 3}
    if family == "t5":
        sizes = {
            "d_model": 16,
            "d_kv": 8,
            "d_ff": 24,
            "num_layers": 1,
            "num_heads": 2,
            "decoder_start_token_id": 0,
        }
    else:
        sizes = chats.SIZE | {"max_position_embeddings": 32, "initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(family, **ids | sizes | settings)
    return getattr(transformers, head).from_config(config).eval()


def save_for_images(name, folder, rows):
    """A tiny ViT, and an image for each row, which is light where its word is good."""
    tiny("vit", image_size=8, patch_size=4).save_pretrained(name)
    transformers.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained(name)
    for number, (a, _, word) in enumerate(rows):
        Path(folder, word).mkdir(parents=True, exist_ok=True)
        Image.new("L", (6 + len(a), 9), 150 * (word == "good") + len(a)).save(f"{folder}/{word}/{number}.png")


def fields(out):
    return {line[:18].strip(): line[18:] for line in out.splitlines()}


@pytest.fixture
def exact_size(monkeypatch):
    """For tests that count steps."""
    monkeypatch.setattr(Selection, "noised_size", lambda self, size, keys: size)
