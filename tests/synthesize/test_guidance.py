"""The counts of tokens, and the texts that they guide: in batches, with a cache that drops the finished ones."""

import math
import random
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from support import chats
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from hushgrad._cli.synthesize import text_sampler, token_counts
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
    texts, used, _ = text_sampler._continued(model, ids, bias, places, END, ROOM, None)
    assert texts == [
        guided_alone(model, prompt, row, places.tolist(), ROOM)
        for prompt, row in zip(ids.tolist(), bias.tolist(), strict=True)
    ]
    assert len(set(map(len, texts))) > 1
    assert [set(row.nonzero()[:, 0].tolist()) for row in used] == [{t // 2 for t in text} for text in texts]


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
    assert len({token_counts.Vocabulary.of(tokenizer).places[token] for token in tokenizer.encode("語")}) == 3
    units = [("x", "Card card CARD a\n<end>z")] * 10 + [("y", "<end>"), ("unlisted", "z")] * 10
    counts = token_counts.release(tokenizer, ["x", "y"], units, 6, Histograms(0.0, 0, None))["token_counts"]
    each = 10 / math.hypot(4, 1)
    assert counts == {"x": pytest.approx({"card": 4 * each, "a": each}, abs=0.06), "y": {}}


def test_a_model_that_knows_nothing_comes_to_use_each_token_as_often_as_the_real_texts_do(tmp_path):
    model, tokenizer, sizes, rng = chats.llama(), chats.tokenizer(), {"x": 900, "y z": 300}, random.Random(0)
    for name, weight in model.requires_grad_(False).named_parameters():
        weight.fill_("norm" in name or "embed" in name)
    model.lm_head.weight[[0, 1, *range(3, 9)]] = -9  # it writes any letter, or ends
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    shares = {"x": {"a": 0.9, "b": 0.1, "c": 0.5, "d": 0.5}, "y z": {"a": 0.2, "b": 0.8, "c": 0.5, "e": 0.6}}
    units = [
        (label, " ".join(word for word, share in shares[label].items() if rng.random() < share))
        for label in Counter(sizes).elements()
    ]
    units = [(label, text) for label, text in units if text]
    sizes = Counter(label for label, _ in units)
    run = token_counts.release(
        tokenizer, list(sizes), [*units, ("x", "h")], 10, Histograms(1.0, 0, Keys(bytes(32)))
    )
    assert set().union(*run["token_counts"].values()) == set("abcde")
    run |= {"label_counts": sizes, "columns": {"text": "text", "label": "label"}, "max_length": 10}
    rows = list(text_sampler.text_rows(tmp_path, run, 2000, rng, 256))
    for label, of_label in shares.items():
        texts = [row["text"].split() for row in rows if row["label"] == label]
        assert len(texts) / 2000 == pytest.approx(sizes[label] / len(units), abs=0.04)
        found = {word: sum(word in text for text in texts) / len(texts) for word in "abcde"}
        assert found == pytest.approx(dict.fromkeys("abcde", 0) | of_label, abs=0.15)
