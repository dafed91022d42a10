"""Draws labelled texts from a tuned language model. It reads only what was published, and so spends no ε."""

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
from hushgrad._cli.synthesize.guidance import ENOUGH, Guidance
from hushgrad._cli.synthesize.token_counts import Vocabulary

_CANDIDATES = 50  # tokens, after the bias
_WARM_UP = 3  # rounds, whose texts only fit the guidance
_LEAST_ROUND = 128


def prompts_for(counts: dict[str, int]) -> dict[str, str]:
    """Each label's prompt. A language model knows "lost card" better than "lost_card"."""
    words = {label: label.replace("_", " ") for label in counts}
    is_clear = len(set(words.values())) == len(words)
    return {label: f"Topic: {words[label] if is_clear else label}\nText:" for label in counts}


def text_rows(
    folder: Path, run: dict[str, Any], count: int, rng: random.Random, batch_size: int
) -> Iterator[dict[str, str]]:
    """Draw `count` labels by their noised counts, and a text for each from the model in `folder`."""
    device, counts, columns = local_device(), run["label_counts"], run["columns"]
    model = models.for_inference(str(folder), models.CAUSAL, device)
    tokenizer = models.load_tokenizer(str(folder), True)
    prompts = [encode_prompt(tokenizer, prompt) for prompt in prompts_for(counts).values()]
    vocabulary, generator = Vocabulary.of(tokenizer), torch.Generator(device).manual_seed(rng.getrandbits(63))
    guidance, places = Guidance(run, vocabulary), torch.tensor(vocabulary.places, device=device)

    def one_round(labels: list[int]) -> dict[int, str]:
        texts: dict[int, str] = {}
        for rows in _batches([len(prompts[label]) for label in labels], batch_size):
            batch = [labels[row] for row in rows]
            ids, bias = (
                places.new_tensor([prompts[label] for label in batch]),
                guidance.bias(batch).to(device),
            )
            room, end = run["max_length"] - ids.shape[1], tokenizer.eos_token_id
            tokens, used, chances = _continued(model, ids, bias, places, end, room, generator)
            guidance.observe(batch, used.cpu(), chances.cpu())
            texts.update(zip(rows, tokenizer.batch_decode(tokens, skip_special_tokens=True), strict=True))
            progress.update(len(rows))
        guidance.step()
        return texts

    names, every = list(counts), range(len(counts))
    evenly = list(every) * max(ENOUGH, _LEAST_ROUND // len(counts))
    with tqdm(total=_WARM_UP * len(evenly) + count, unit="text", disable=None) as progress:
        for _ in range(_WARM_UP):
            one_round(evenly)
        for start in range(0, count, size := 2 * len(evenly)):
            labels = rng.choices(every, list(counts.values()), k=min(size, count - start))
            for row, text in sorted(one_round(labels).items()):
                yield {columns["text"]: text.strip(), columns["label"]: names[labels[row]]}


def try_drawing(model: Any, tokenizer: Any) -> None:
    """Draw two tokens, so that a model which cannot, as for want of a cache, fails before it is trained."""
    ids, places = torch.tensor([[3, 4]], device=model.device), torch.ones(len(tokenizer), dtype=torch.long)
    bias, generator = torch.zeros(1, 2, device=model.device), torch.Generator(model.device)
    _continued(model, ids, bias, places.to(model.device), tokenizer.eos_token_id, 2, generator)


def _batches(lengths: list[int], size: int) -> Iterator[list[int]]:
    """The rows, in batches whose prompts have one length, so that none is padded."""
    for length in sorted(set(lengths)):
        rows = [row for row, other in enumerate(lengths) if other == length]
        yield from (rows[start : start + size] for start in range(0, len(rows), size))


@torch.no_grad()
def _continued(
    model: Any, ids: Tensor, bias: Tensor, places: Tensor, end: int, room: int, generator: torch.Generator
) -> tuple[list[list[int]], Tensor, Tensor]:
    """Continue each prompt, with its row of `bias` on the logits. `places` has each token's column in that row.

    Returns:
        The tokens; and, in the shape of `bias`, which names were used, and the summed chances of their first use.
    """
    texts: list[list[int]] = [[] for _ in ids]
    bias, chances, used = bias.clone(), torch.zeros_like(bias), torch.zeros_like(bias, dtype=torch.bool)
    rows, cache = torch.arange(len(ids), device=ids.device), None  # those that have not ended
    while len(rows) and (room := room - 1) >= 0:
        found = model(input_ids=ids, cache=cache, use_cache=True, logits_to_keep=1)
        logits = found.logits[:, -1, : len(places)].float()  # a model may have more outputs than tokens
        logits += bias[rows].index_select(1, places[: logits.shape[1]])
        logits[:, end].masked_fill_(~used[rows, 1:].any(1), -math.inf)  # no text is blank
        likely, candidates = logits.topk(min(_CANDIDATES, logits.shape[1] - 1))
        offered, likely = (rows[:, None], places[candidates]), likely.softmax(1)
        chances.index_put_(offered, likely * ~used[offered], accumulate=True)
        tokens = candidates.gather(1, torch.multinomial(likely, 1, generator=generator))[:, 0]
        drawn = rows, places[tokens]
        used[drawn], bias[drawn] = True, bias[drawn].clamp(max=0)  # a second use does not count
        for row, token in zip(rows.tolist(), tokens.tolist(), strict=True):
            texts[row].append(token)
        kept, cache = (tokens != end).nonzero()[:, 0], found.cache
        cache.reorder_cache(kept)
        ids, rows = tokens[kept, None], rows[kept]
    return texts, used, chances
