"""Draws labelled texts from a tuned language model. It reads only what was published, and so spends no ε.

Under noise, a model learns how the texts sound long before it learns what sets the labels apart. So each token is
drawn with classifier-free guidance: its logits are pushed away from those that another label's prompt gives.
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

_GUIDANCE = 1.0
_CANDIDATES = 50  # among all tokens, guidance would favour some that neither prompt makes likely


def prompts_for(counts: dict[str, int]) -> dict[str, str]:
    """Each label's prompt. A language model knows "lost card" better than "lost_card"."""
    words = {label: label.replace("_", " ") for label in counts}
    is_clear = len(set(words.values())) == len(words)
    return {label: f"Topic: {words[label] if is_clear else label}\nText:" for label in counts}


def text_rows(
    folder: Path, run: dict[str, Any], count: int, rng: random.Random, batch_size: int = 32
) -> Iterator[dict[str, str]]:
    """Draw `count` labels by their noised counts, and a text for each from the model in `folder`."""
    device, counts, names = local_device(), run["label_counts"], run["columns"]
    model, tokenizer = (
        models.for_inference(str(folder), models.CAUSAL, device),
        models.load_tokenizer(str(folder), True),
    )
    prompts = {label: encode_prompt(tokenizer, prompt) for label, prompt in prompts_for(counts).items()}
    generator = torch.Generator(device).manual_seed(rng.getrandbits(63))
    for start in trange(0, count, batch_size, unit="batch", disable=None):
        labels = rng.choices(list(counts), list(counts.values()), k=min(batch_size, count - start))
        others = [rng.choice([other for other in counts if other != label]) for label in labels]
        batch = tokenizer.pad(
            {"input_ids": [prompts[label] for label in labels + others]},
            padding_side="left",
            return_tensors="pt",
            return_attention_mask=True,
        ).to(device)
        ids, mask = batch["input_ids"], batch["attention_mask"]
        texts = _continued(model, ids, mask, tokenizer.eos_token_id, run["max_length"], generator)
        for label, text in zip(labels, tokenizer.batch_decode(texts, skip_special_tokens=True), strict=True):
            yield {names["text"]: text.strip(), names["label"]: label}


@torch.no_grad()
def _continued(
    model: Any, ids: Tensor, mask: Tensor, end: int, max_length: int, generator: torch.Generator
) -> list[list[int]]:
    """The tokens that follow each prompt in the first half of `ids`, guided away from its partner in the second."""
    texts: list[list[int]] = [[] for _ in range(len(ids) // 2)]
    unfinished, cache = texts, None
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
        wanted, unwanted = found.logits[:, -1].float().chunk(2)
        if cache is None:  # no text is empty
            wanted[:, end] = -math.inf
        likely, candidates = wanted.topk(min(_CANDIDATES, wanted.shape[1] - 1))
        guided = likely + _GUIDANCE * (likely - unwanted.gather(1, candidates))
        tokens = candidates.gather(1, torch.multinomial(guided.softmax(1), 1, generator=generator))
        for text, token in zip(unfinished, tokens[:, 0].tolist(), strict=True):
            text.append(token)
        unfinished, ids = [text for text in unfinished if text[-1] != end], tokens.repeat(2, 1)
        kept, cache = (ids[:, 0] != end).nonzero()[:, 0], found.cache
        cache.reorder_cache(kept)
        ids, mask = ids[kept], torch.cat([mask, torch.ones_like(ids)], 1)[kept]
    return texts
