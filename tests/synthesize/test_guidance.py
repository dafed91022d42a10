"""The counts of tokens, and the texts that they guide: in batches, with a cache that drops the finished ones."""

import json
import math
import random
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from support import chats
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from hushgrad._cli.synthesize import guidance, token_counts
from hushgrad._privacy.mechanisms import Histograms, Keys, new_secret

END, ROOM = 5, 10


def guided_alone(model, prompt, bias, places, room):
    """The likeliest text, from one prompt, with no cache."""
    text = []
    while len(text) < room and END not in text:
        logits, used = model(torch.tensor([prompt + text])).logits[0, -1].tolist(), {places[t] for t in text}
        guided = [logits[t] + (min(bias[at], 0) if at in used else bias[at]) for t, at in enumerate(places)]
        guided[END] -= 0 if used - {0} else math.inf
        text.append(guided.index(max(guided)))
    return text


@torch.no_grad()
@pytest.mark.parametrize("tokens", [len(chats.WORDS), len(chats.WORDS) - 2])
def test_a_batch_gives_the_texts_that_each_prompt_gives_alone(monkeypatch, tokens):
    torch.manual_seed(0)
    model = chats.llama().double().eval()
    for parameter in model.parameters():
        parameter.normal_(std=0.5)
    monkeypatch.setattr(torch, "multinomial", lambda chances, *_, **__: chances.argmax(1, keepdim=True))
    ids = torch.randint(6, tokens, (18, 4))
    bias, places = 2 * torch.randn(18, 9), torch.arange(tokens) // 2
    texts = guidance._continued(model, ids, bias, places, END, ROOM, None)
    assert texts == [
        guided_alone(model, prompt, row, places.tolist(), ROOM)
        for prompt, row in zip(ids.tolist(), bias.tolist(), strict=True)
    ]
    assert len(set(map(len, texts))) > 1


def test_one_unit_moves_the_sums_by_a_norm_of_one_and_the_noise_is_as_charged():
    rng = random.Random(0)
    units = [{cell: rng.randint(1, 6) for cell in rng.sample(range(300), n)} for n in (0, 1, 2, 30, 300)]
    sums = [Histograms(2.0, 0, Keys(new_secret(0))).sums(units[:n], 9000, 0.25) for n in range(6)]
    assert np.linalg.norm(np.diff(sums, axis=0), axis=1) == pytest.approx([0, 1, 1, 1, 1], abs=0.01)
    assert sums[0].std() == pytest.approx(4, rel=0.03) and not (sums[-1] % 2**-8).any()


def test_tokens_are_counted_without_case_or_spaces():
    pieces = Tokenizer(models.BPE())
    pieces.pre_tokenizer, pieces.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, special_tokens=["<end>"], show_progress=False)
    pieces.train_from_iterator(["Card card CARD a"], trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=pieces, eos_token="<end>")
    assert len({token_counts.spellings(tokenizer)[1][token] for token in tokenizer.encode("語")}) == 3
    units = [("x", "Card card CARD a\n<end>")] * 10 + [("y", "<end>"), ("unlisted", "z")] * 10
    counts = token_counts.release(tokenizer, ["x", "y"], units, Histograms(0.0, 0, None))
    each = 10 / math.hypot(4, 1) / token_counts._LEAST_NOISE
    assert counts == {"x": pytest.approx({"card": 4 * each, "a": each}, abs=0.06), "y": {}}


def test_a_model_that_knows_nothing_writes_the_tokens_of_each_label(tmp_path):
    model, tokenizer, sizes = chats.llama(), chats.tokenizer(), {"x": 300, "y": 30}
    torch.nn.init.zeros_(model.lm_head.weight)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    units = [("x", "a c")] * 300 + [("y", "b c")] * 30 + [("y", "h")]
    counts = token_counts.release(tokenizer, list(sizes), units, Histograms(1.0, 0, Keys(new_secret(0))))
    assert '"h"' not in json.dumps(counts)
    run = {
        "label_counts": sizes,
        "token_counts": counts,
        "columns": {"text": "t", "label": "l"},
        "max_length": 6,
    }
    rows = list(guidance.text_rows(tmp_path, run, 600, random.Random(0), 600))
    used = Counter((row["l"], word) for row in rows for word in set(row["t"].split()))
    assert used["y", "b"] > 0.6 * sum(row["l"] == "y" for row in rows) > 10 * used["y", "a"]
    assert used["x", "a"] > 10 * used["x", "b"]
    assert used["x", "c"] == pytest.approx(used["x", "a"], rel=0.5)  # both are in all its texts
