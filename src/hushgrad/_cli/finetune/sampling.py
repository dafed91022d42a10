"""`hushgrad generate`. Sampling reads only the weights, so it spends no ε."""

import itertools
import math
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from hushgrad._cli.files import Examples, InputError, check_output, write_rows
from hushgrad._cli.finetune import models, output
from hushgrad._cli.finetune.chats import Turns, as_turns
from hushgrad._cli.finetune.prompts import other_columns, require_public
from hushgrad._cli.finetune.sampler import Prompt, Sampler
from hushgrad._cli.jobs import local_device
from hushgrad._core.errors import SettingError, check_number
from hushgrad._storage.report import REPORT_FILE
from hushgrad._torch.randomness import seeded

_UNPROMPTED = 100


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


@dataclass(frozen=True)
class _Request:
    """One prompt: as it was given, as the model gets it, and the cells that are copied to its samples."""

    given: str | Turns
    prompt: Prompt
    copied: dict[str, Any]


def generate(options: Sampling, prompts: Examples | None) -> None:
    check_number("--temperature", options.temperature, closed=True)
    check_number("--top-p", options.top_p, high=1.0, closed=True)
    check_output(options.output)
    run = _finished_run(options.model)
    if prompts and Path(options.model, REPORT_FILE).exists():
        require_public(prompts, Path(options.model))
    device = local_device()
    tokenizer = models.load_tokenizer(options.model, causal=True)
    model = models.for_inference(options.model, models.CAUSAL, device)
    sampler = Sampler(model, tokenizer, options.max_new_tokens, options.temperature, options.top_p)
    is_chat = run["chat_template"] if run else bool(tokenizer.chat_template)
    # Samples travel without the model's report, and may repeat the data.
    mark = {"privacy": "NOT PRIVATE"} if run and math.isinf(float(run["epsilon"])) else {}
    if prompts:
        columns = ["messages"] if is_chat or prompts.has_chats else ["prompt", "completion"]
        requests = list(_requests(sampler, prompts, is_chat, [*columns, *mark]))
    else:
        columns = ["messages" if is_chat else "text"]
        requests = [
            _Request([], sampler.user_prompt(), {}) if is_chat else _Request("", sampler.prompt(""), {})
        ]
        if run and run["task"] != "text" and not run["learn_prompts"]:
            print("The prompts were not learnt. Give --prompts, or train with --learn-prompts.")
    each = options.samples or (1 if prompts else _UNPROMPTED)
    waiting = (request for request in requests for _ in range(each))

    def samples() -> Iterator[dict[str, Any]]:
        with tqdm(total=each * len(requests), unit="sample") as bar:
            while batch := list(itertools.islice(waiting, options.batch_size)):
                yield from (sample | mark for sample in _samples(sampler, batch))
                bar.update(len(batch))

    with seeded(secrets.randbits(63) if options.seed is None else options.seed % 2**63, device):
        count = write_rows(options.output, [*requests[0].copied, *columns, *mark], samples())
    print(f"wrote {count:,} samples to {options.output}")
    if mark:
        print("They are NOT PRIVATE: the model was trained with --epsilon inf.")


def _finished_run(model: str) -> dict[str, Any] | None:
    """The settings of the run that made the language model, if `hushgrad finetune` did."""
    if (run := output.finished_run(model)) and run["labels"]:
        raise SettingError(f"--model {model} is a classifier, and writes no text. Use hushgrad predict.")
    if models.load_config(model).is_encoder_decoder:
        raise SettingError(
            f"--model {model} is an encoder-decoder, which needs source texts. Use hushgrad predict."
        )
    return run


def _requests(sampler: Sampler, prompts: Examples, is_chat: bool, columns: list[str]) -> Iterator[_Request]:
    others = other_columns(prompts)
    names = {name: name for name in others[0]}
    for name in names.keys() & columns:  # such as a reference answer, which the sample must not replace
        while names[name] in (*columns, *others[0]):
            names[name] = f"given_{names[name]}"
    for place, row, cells in zip(prompts.places, prompts.rows, others, strict=True):
        given = next(row[role] for role in ("messages", "prompt", "text") if role in row)
        given = as_turns(given, "user") if is_chat else given
        try:
            prompt = sampler.prompt(given, row.get("tools"))
        except InputError as error:
            raise InputError(f"{prompts.path}: {place} {error}") from None
        yield _Request(given, prompt, {names[name]: cell for name, cell in cells.items()})


def _samples(sampler: Sampler, requests: Sequence[_Request]) -> Iterator[dict[str, Any]]:
    """A sample for each request, in the form that the model was trained on."""
    texts = sampler.answers([request.prompt for request in requests])
    if requests[0].given == []:  # those were the users' turns
        chats = [[{"role": "user", "content": text.strip()}] for text in texts]
        requests = [_Request(chat, sampler.prompt(chat, truncate=True), {}) for chat in chats]
        texts = sampler.answers([request.prompt for request in requests])
    for request, text in zip(requests, texts, strict=True):
        if isinstance(request.given, list):
            yield request.copied | {
                "messages": [*request.given, {"role": "assistant", "content": text.strip()}]
            }
        elif request.given:
            yield request.copied | {"prompt": request.given, "completion": text}
        else:
            yield {"text": text}
