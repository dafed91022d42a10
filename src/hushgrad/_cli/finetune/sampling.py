"""`hushgrad generate`. Sampling reads only the weights, so it spends no ε."""

import itertools
import json
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from tqdm.auto import tqdm

from hushgrad._cli.files import Examples, InputError
from hushgrad._cli.finetune import models, output
from hushgrad._cli.finetune.chats import Turns, as_turns, render, start_token
from hushgrad._cli.finetune.processes import has_bf16, local_device
from hushgrad._cli.finetune.prompts import require_public
from hushgrad._core.errors import SettingError, check_number
from hushgrad._storage.report import REPORT_FILE
from hushgrad._torch.randomness import seeded

_UNPROMPTED = 100
_MARK = "\ue000"  # stands for a turn's words, to show what a template writes around them


@dataclass(frozen=True)
class Sampling:
    """The command's options, which its `--help` explains."""

    model: str
    output: Path
    samples: int | None
    max_new_tokens: int
    temperature: float
    top_p: float
    batch_size: int
    seed: int | None


def generate(options: Sampling, prompts: Examples | None) -> None:
    check_number("--temperature", options.temperature, closed=True)
    check_number("--top-p", options.top_p, high=1.0, closed=True)
    if options.output.exists():
        raise SettingError(f"--output {options.output} exists. Give a new file, or remove it.")
    run = output.stored_run(Path(options.model))
    if run and run["task"] == "classification":
        raise SettingError(
            f"--model {options.model} is a classifier, and writes no text. Give a language model."
        )
    if run and not Path(options.model, "README.md").exists():
        raise SettingError(
            f"--model {options.model} holds an unfinished run. Give its finetune command again."
        )
    if prompts and Path(options.model, REPORT_FILE).exists():
        require_public(prompts, Path(options.model))
    sampler = _Sampler(options, run)
    given = list(sampler.checked(prompts)) if prompts else [""]
    each = options.samples or (1 if prompts else _UNPROMPTED)
    waiting = (prompt for prompt in given for _ in range(each))
    try:
        options.output.parent.mkdir(parents=True, exist_ok=True)
        file = options.output.open("x", encoding="utf-8")
    except OSError as error:
        raise SettingError(
            f"--output {options.output} cannot be written ({error.strerror}). Give another."
        ) from None
    if sampler.is_chat and not prompts and run and not run["learn_prompts"]:
        print("The users' turns were not learnt. Give --prompts, or train with --learn-prompts.")
    seed = secrets.randbits(63) if options.seed is None else options.seed % 2**63
    with file, seeded(seed, sampler.model.device), tqdm(total=each * len(given), unit="sample") as bar:
        while batch := list(itertools.islice(waiting, options.batch_size)):
            file.writelines(
                json.dumps(sample, ensure_ascii=False) + "\n" for sample in sampler.samples(batch)
            )
            bar.update(len(batch))
    print(f"wrote {each * len(given):,} samples to {options.output}")


class _Sampler:
    """Writes samples in the form that the model was trained on. A prompt is a string or a list of turns."""

    def __init__(self, options: Sampling, run: dict[str, Any] | None) -> None:
        self._options, device = options, local_device()
        self._tokenizer = tokenizer = models.load_tokenizer(options.model, causal=True)
        model = models.load_language_model(options.model, dtype=torch.float32)
        self.model = model.to(device, torch.bfloat16 if device.type == "cuda" and has_bf16(device) else None)
        self.is_chat = run["chat_template"] if run else bool(tokenizer.chat_template)
        self._limit = models.limit_of(model, tokenizer)
        ends = model.generation_config.eos_token_id
        self._ends = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None}
        # Otherwise the base model's own settings, such as a penalty on repeats, would bend the samples.
        model.generation_config = transformers.GenerationConfig()

    def checked(self, prompts: Examples) -> Iterator[str | Turns]:
        for place, row in zip(prompts.places, prompts.rows, strict=True):
            [prompt] = row.values()
            prompt = as_turns(prompt, "user") if self.is_chat else prompt
            try:
                if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
                    raise InputError(
                        "ends with the assistant's turn, so there is nothing to answer. Remove that."
                    )
                if (length := len(self._ids(prompt))) >= self._limit:
                    raise InputError(
                        f"has {length:,} tokens, and the model takes {self._limit:,}. Shorten it."
                    )
            except InputError as error:
                raise InputError(f"{prompts.path}: {place} {error}") from None
            yield prompt

    def samples(self, prompts: Sequence[str | Turns]) -> Iterator[dict[str, Any]]:
        if self.is_chat and not prompts[0]:
            opening = render(self._tokenizer, as_turns(_MARK, "user")).partition(_MARK)[0]
            asked = self._continued([self._tokens(opening)] * len(prompts))
            prompts = [[{"role": "user", "content": text.strip()}] for text in asked]
        for prompt, text in zip(prompts, self._continued(list(map(self._ids, prompts))), strict=True):
            if isinstance(prompt, list):
                yield {"messages": [*prompt, {"role": "assistant", "content": text.strip()}]}
            else:
                yield {"prompt": prompt, "completion": text} if prompt else {"text": text}

    def _ids(self, prompt: str | Turns) -> list[int]:
        if isinstance(prompt, list):
            return self._tokens(render(self._tokenizer, prompt, to_answer=True))
        return [start_token(self._tokenizer), *self._tokens(prompt)]

    def _tokens(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False)["input_ids"])

    def _continued(self, starts: list[list[int]]) -> list[str]:
        options, tokenizer = self._options, self._tokenizer
        starts = [ids[1 - self._limit :] for ids in starts]  # a sampled question may have filled the context
        batch = tokenizer.pad(
            {"input_ids": starts}, padding_side="left", return_tensors="pt", return_attention_mask=True
        )
        width = batch["input_ids"].shape[1]
        drawn = (
            {"temperature": options.temperature, "top_p": options.top_p, "top_k": 0}
            if options.temperature
            else {}
        )
        ids = self.model.generate(
            **batch.to(self.model.device),
            max_new_tokens=min(options.max_new_tokens, self._limit - width),
            eos_token_id=sorted(self._ends),
            pad_token_id=tokenizer.pad_token_id,
            do_sample=bool(drawn),
            **drawn,
        )
        rows = (
            list(itertools.takewhile(lambda token: token not in self._ends, row))
            for row in ids[:, width:].tolist()
        )
        # A tokenizer may drop the space before a first word, so the prompt is decoded with it.
        return [
            self._text(start + row)[len(self._text(start)) :] for start, row in zip(starts, rows, strict=True)
        ]

    def _text(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))
