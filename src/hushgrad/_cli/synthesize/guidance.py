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
from tqdm.auto import trange

from hushgrad._cli.finetune import models
from hushgrad._cli.finetune.chats import encode_prompt
from hushgrad._cli.jobs import local_device
from hushgrad._cli.synthesize.token_counts import log_ratios, spellings

_GUIDANCE = 2.0
_CANDIDATES = 50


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
    model, tokenizer = (
        models.for_inference(str(folder), models.CAUSAL, device),
        models.load_tokenizer(str(folder), True),
    )
    prompts = {label: encode_prompt(tokenizer, prompt) for label, prompt in prompts_for(counts).items()}
    names, places = spellings(tokenizer)
    biases = dict(zip(counts, _GUIDANCE * log_ratios(names, run["token_counts"], counts), strict=True))
    generator = torch.Generator(device).manual_seed(rng.getrandbits(63))
    for start in trange(0, count, batch_size, unit="batch", disable=None):
        labels = rng.choices(list(counts), list(counts.values()), k=min(batch_size, count - start))
        batch = tokenizer.pad(
            {"input_ids": [prompts[label] for label in labels]},
            padding_side="left",
            return_tensors="pt",
            return_attention_mask=True,
        ).to(device)
        texts = _continued(
            model,
            batch["input_ids"],
            batch["attention_mask"],
            torch.stack([biases[label] for label in labels]).to(device),
            torch.tensor(places, device=device),
            tokenizer.eos_token_id,
            run["max_length"],
            generator,
        )
        for label, text in zip(labels, tokenizer.batch_decode(texts, skip_special_tokens=True), strict=True):
            yield {columns["text"]: text.strip(), columns["label"]: label}


@torch.no_grad()
def _continued(
    model: Any,
    ids: Tensor,
    mask: Tensor,
    bias: Tensor,
    places: Tensor,
    end: int,
    max_length: int,
    generator: torch.Generator,
) -> list[list[int]]:
    """The tokens that follow each prompt. Its row of `bias` is added to the logits, each token's from its place."""
    texts: list[list[int]] = [[] for _ in ids]
    unfinished, cache, is_blank = texts, None, torch.ones_like(mask[:, 0], dtype=torch.bool)
    while unfinished and mask.shape[1] < max_length:
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        found = model(
            input_ids=ids,
            attention_mask=mask,
            position_ids=positions,
            cache=cache,
            use_cache=True,
            logits_to_keep=1,
        )
        logits = found.logits[:, -1, : len(places)].float()  # a model may have more outputs than tokens
        logits += bias.index_select(1, places[: logits.shape[1]])
        logits[:, end].masked_fill_(is_blank, -math.inf)
        likely, candidates = logits.topk(min(_CANDIDATES, logits.shape[1] - 1))
        tokens = candidates.gather(1, torch.multinomial(likely.softmax(1), 1, generator=generator))
        # A text counted each token once, so a second use is no more evidence for its label.
        bias = bias.scatter_reduce(1, places[tokens], bias.new_zeros(tokens.shape), "amin")
        for text, token in zip(unfinished, tokens[:, 0].tolist(), strict=True):
            text.append(token)
        unfinished = [text for text in unfinished if text[-1] != end]
        kept, cache = (tokens[:, 0] != end).nonzero()[:, 0], found.cache
        cache.reorder_cache(kept)
        is_blank = (is_blank & (places[tokens[:, 0]] == 0))[kept]
        ids, bias, mask = tokens[kept], bias[kept], torch.cat([mask, torch.ones_like(tokens)], 1)[kept]
    return texts
