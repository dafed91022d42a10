"""Draws labelled texts from a tuned language model. It reads only what was published, and so spends no ε.

This is classifier guidance, with naive Bayes on the noised token counts as the classifier.
"""

import math
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from hushgrad._cli.finetune import models
from hushgrad._cli.finetune.chats import encode_prompt
from hushgrad._cli.jobs import local_device
from hushgrad._cli.synthesize.token_counts import log_ratios, spellings

_GUIDANCE = 2.0
_CANDIDATES = 50
_AT_A_TIME = 4096
_USED = "amin"


def prompts_for(counts: dict[str, int]) -> dict[str, str]:
    """Each label's prompt. A language model knows "lost card" better than "lost_card"."""
    words = {label: label.replace("_", " ") for label in counts}
    is_clear = len(set(words.values())) == len(words)
    return {label: f"Topic: {words[label] if is_clear else label}\nText:" for label in counts}


def text_rows(
    folder: Path, run: dict[str, Any], count: int, rng: random.Random, batch_size: int = 64
) -> Iterator[dict[str, str]]:
    """Draw `count` labels by their noised counts, and a text for each from the model in `folder`."""
    device, counts, columns = local_device(), run["label_counts"], run["columns"]
    model = models.for_inference(str(folder), models.CAUSAL, device)
    tokenizer = models.load_tokenizer(str(folder), True)
    prompts = {label: encode_prompt(tokenizer, prompt) for label, prompt in prompts_for(counts).items()}
    names, places = spellings(tokenizer)
    ratios, generator = log_ratios(names, run["token_counts"]), torch.Generator(device)
    generator.manual_seed(rng.getrandbits(63))

    def texts_for(labels: list[str]) -> list[str]:
        ids = torch.tensor([prompts[label] for label in labels], device=device)
        bias = _GUIDANCE * torch.stack([ratios[label] for label in labels]).to(device)
        room, end = run["max_length"] - ids.shape[1], tokenizer.eos_token_id
        tokens = _continued(model, ids, bias, ids.new_tensor(places), end, room, generator)
        return [text.strip() for text in tokenizer.batch_decode(tokens, skip_special_tokens=True)]

    with tqdm(total=count, unit="text", disable=None) as progress:
        for start in range(0, count, _AT_A_TIME):
            labels = rng.choices(list(counts), list(counts.values()), k=min(_AT_A_TIME, count - start))
            texts: dict[int, str] = {}
            for batch in _batches([len(prompts[label]) for label in labels], batch_size):
                texts.update(zip(batch, texts_for([labels[row] for row in batch]), strict=True))
                progress.update(len(batch))
            for row, label in enumerate(labels):
                yield {columns["text"]: texts[row], columns["label"]: label}


def _batches(lengths: list[int], size: int) -> Iterator[list[int]]:
    """The rows, in batches whose prompts have one length, so that none is padded."""
    for length in sorted(set(lengths)):
        rows = [row for row, other in enumerate(lengths) if other == length]
        yield from (rows[start : start + size] for start in range(0, len(rows), size))


@torch.no_grad()
def _continued(
    model: Any, ids: Tensor, bias: Tensor, places: Tensor, end: int, room: int, generator: torch.Generator
) -> list[list[int]]:
    """The tokens that follow each prompt. Its row of `bias` is added to the logits, each token's from its place."""
    texts: list[list[int]] = [[] for _ in ids]
    unfinished, cache, is_blank = texts, None, torch.ones_like(ids[:, 0], dtype=torch.bool)
    while unfinished and len(unfinished[0]) < room:
        found = model(input_ids=ids, cache=cache, use_cache=True, logits_to_keep=1)
        logits = found.logits[:, -1, : len(places)].float()  # a model may have more outputs than tokens
        logits += bias.index_select(1, places[: logits.shape[1]])
        logits[:, end].masked_fill_(is_blank, -math.inf)
        likely, candidates = logits.topk(min(_CANDIDATES, logits.shape[1] - 1))
        tokens = candidates.gather(1, torch.multinomial(likely.softmax(1), 1, generator=generator))
        # A text counted each token once, so a second use is no more evidence.
        if _USED == "zero":
            bias = bias.scatter(1, places[tokens], 0.0)
        else:
            bias = bias.scatter_reduce(
                1, places[tokens], bias.new_full(tokens.shape, 0 if _USED == "amin" else _USED), "amin"
            )
        is_blank &= places[tokens[:, 0]] == 0
        for text, token in zip(unfinished, tokens[:, 0].tolist(), strict=True):
            text.append(token)
        unfinished = [text for text in unfinished if text[-1] != end]
        kept, cache = (tokens[:, 0] != end).nonzero()[:, 0], found.cache
        cache.reorder_cache(kept)
        ids, bias, is_blank = tokens[kept], bias[kept], is_blank[kept]
    return texts
