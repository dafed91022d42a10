"""Tiny models and files for the commands, and a way to run those."""

import json
import random
import shlex

import pytest
import transformers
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


def fields(out):
    return {line[:18].strip(): line[18:] for line in out.splitlines()}


@pytest.fixture
def exact_size(monkeypatch):
    """For tests that count steps."""
    monkeypatch.setattr(Selection, "noised_size", lambda self, size, keys: size)
