"""Has a language model continue prompts, each fed as training fed it."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from hushgrad._cli.files import InputError
from hushgrad._cli.finetune import models
from hushgrad._cli.finetune.chats import Tools, Turns, encode_prompt
from hushgrad._cli.finetune.templates import template_of


@dataclass(frozen=True)
class Prompt:
    """What the model is given, and what of its continuation is not the answer."""

    ids: list[int]
    lead: str = ""  # the prompt's last space, or what a chat template puts before an answer
    ends: Sequence[str] = ()  # the texts that end the answer, beside the model's own end tokens


class Sampler:
    """Encodes prompts for a model, and continues them. At a temperature of 0 it takes the likeliest token."""

    def __init__(
        self, model: Any, tokenizer: Any, max_new_tokens: int, temperature: float, top_p: float
    ) -> None:
        self._model, self._tokenizer, self._max_new_tokens = model, tokenizer, max_new_tokens
        self._drawing = {"temperature": temperature, "top_p": top_p, "top_k": 0} if temperature else {}
        self._limit = models.limit_of(model, tokenizer)
        ends = model.generation_config.eos_token_id
        self._end_ids = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None}
        # Otherwise the base model's own settings, such as a penalty on repeats, would bend the samples.
        model.generation_config = transformers.GenerationConfig()

    def prompt(self, given: str | Turns, tools: Tools = None, *, truncate: bool = False) -> Prompt:
        """A text to continue, or a chat to answer. One that fills the context is refused, or loses its start."""
        if isinstance(given, list) and given[-1]["role"] == "assistant":
            raise InputError("ends with the assistant's turn, so there is nothing to answer. Remove that.")
        ids = encode_prompt(self._tokenizer, given, tools)
        if len(ids) >= self._limit and not truncate:
            raise InputError(f"has {len(ids):,} tokens, and the model takes {self._limit:,}. Shorten it.")
        if isinstance(given, list):
            template = template_of(self._tokenizer, tools)
            return Prompt(ids[1 - self._limit :], template.lead, template.ends["assistant"])
        fed = self._text(ids[1:])
        return Prompt(ids[1 - self._limit :], given[len(given.rstrip()) + len(fed) - len(fed.rstrip()) :])

    def user_prompt(self) -> Prompt:
        """The start of a chat, from which the model writes the user's turn."""
        template = template_of(self._tokenizer)
        ids = self._tokenizer(template.opening, add_special_tokens=False)["input_ids"]
        return Prompt(ids or encode_prompt(self._tokenizer, ""), ends=template.ends["user"])

    def answers(self, prompts: Sequence[Prompt]) -> list[str]:
        # A batch ends where its longest prompt fills the context, so such a prompt goes apart from the others.
        rooms = [min(self._max_new_tokens, self._limit - len(prompt.ids)) for prompt in prompts]
        found: dict[int, str] = {}
        for room in sorted(set(rooms)):
            places = [at for at in range(len(prompts)) if rooms[at] == room]
            found.update(zip(places, self._continued([prompts[at] for at in places], room), strict=True))
        return [found[at] for at in range(len(prompts))]

    def _continued(self, prompts: Sequence[Prompt], room: int) -> list[str]:
        batch = self._tokenizer.pad(
            {"input_ids": [prompt.ids for prompt in prompts]},
            padding_side="left",
            return_tensors="pt",
            return_attention_mask=True,
        )
        width = batch["input_ids"].shape[1]

        def have_ended(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            rows = zip(prompts, ids[:, width:].tolist(), strict=True)
            return torch.tensor([self._has_ended(*row) for row in rows], device=ids.device)

        ids = self._model.generate(
            **batch.to(self._model.device),
            max_new_tokens=room,
            eos_token_id=sorted(self._end_ids),
            pad_token_id=self._tokenizer.pad_token_id,
            stopping_criteria=[have_ended],
            do_sample=bool(self._drawing),
            **self._drawing,
        )
        return list(map(self._answer, prompts, ids[:, width:].tolist()))

    def _has_ended(self, prompt: Prompt, written: list[int]) -> bool:
        return any(end in self._text(written[-len(end.encode()) :]) for end in prompt.ends if end)

    def _answer(self, prompt: Prompt, written: list[int]) -> str:
        written = list(itertools.takewhile(lambda token: token not in self._end_ids, written))
        # A tokenizer may drop the space before a first word, so the prompt is decoded with it.
        text = self._text(prompt.ids + written)[len(self._text(prompt.ids)) :]
        end = min((text.index(end) for end in prompt.ends if end and end in text), default=None)
        text = text[:end].removeprefix(prompt.lead)
        # Other special tokens stay, as they may set off the model's reasoning or its tool calls.
        return text.replace(self._tokenizer.pad_token, "").replace(self._tokenizer.bos_token or "", "")

    def _text(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))
