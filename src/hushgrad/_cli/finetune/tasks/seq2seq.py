"""From one text to another, with an encoder-decoder: summaries, or the completions of prompts."""

import statistics
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from hushgrad._cli.files import InputError
from hushgrad._cli.finetune.tasks.language import loss_scores
from hushgrad._cli.finetune.tasks.metrics import rouge
from hushgrad._cli.finetune.tasks.task import IGNORE, Encoded, Infer, Item, Row, Task

_MOST_NEW_TOKENS = 128


class Seq2Seq(Task):
    """Items have the source's `input_ids` and `attention_mask`, and the target's ids as `labels`."""

    title: ClassVar[str] = "completion of prompts, by an encoder-decoder"
    auto_model = "AutoModelForSeq2SeqLM"
    peft_type = "SEQ_2_SEQ_LM"
    pipeline = None  # transformers has none for these models
    roles: ClassVar[tuple[str, str]] = "prompt", "completion"

    @property
    def prefix(self) -> str:
        return ""

    def item(self, row: Row) -> tuple[Item, int]:
        source, target = (row.get(role, "") for role in self.roles)
        if not (isinstance(source, str) and isinstance(target, str)):
            raise InputError("has a list of turns, and an encoder-decoder takes plain text. Give strings.")
        sides = self.tokenized(self.prefix + source.strip()), self.tokenized(text_target=target.strip())
        ids, labels = (torch.tensor(found["input_ids"]).long() for found, _ in sides)
        item = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}
        return item, max(length for _, length in sides)

    def made_up(self, length: int) -> Item:
        return super().made_up(length) | {"attention_mask": torch.ones(length, dtype=torch.long)}

    def loss(self, model: Any, batch: Item) -> Tensor:
        return self.token_losses.mean(model, self._inputs(model, batch), batch["labels"], shift=False)

    def _inputs(self, model: Any, batch: Item) -> Item:
        sources = {name: batch[name] for name in ("input_ids", "attention_mask")}
        return sources | {"decoder_input_ids": self._shifted(model, batch["labels"]), "use_cache": False}

    def _shifted(self, model: Any, labels: Tensor) -> Tensor:
        if prepare := getattr(model, "prepare_decoder_input_ids_from_labels", None):
            shifted: Tensor = prepare(labels=labels)
            return shifted
        earlier = labels[:, :-1].where(labels[:, :-1] != IGNORE, self.tokenizer.pad_token_id)
        return torch.cat([torch.full_like(labels[:, :1], self.config.decoder_start_token_id), earlier], 1)

    def scores(self, encoded: Encoded, infer: Infer) -> Iterator[tuple[str, str]]:
        def summed(model: Any, batch: Item) -> Tensor:
            tokens = (batch["labels"] != IGNORE).sum(1)
            return torch.stack([self.loss(model, batch) * tokens, tokens], 1)

        yield from loss_scores(infer(summed))
        pairs = zip(self.predictions(encoded, infer), encoded.rows, strict=True)
        found = [rouge(written["prediction"], row[self.roles[1]]) for written, row in pairs]
        for name in found[0]:
            yield name, f"{statistics.fmean(scores[name] for scores in found):.1%}"

    def predictions(self, encoded: Encoded, infer: Infer) -> list[Row]:
        def written(model: Any, batch: Item) -> Tensor:
            ids: Tensor = model.generate(
                input_ids=batch["input_ids"],
                attention_mask=batch["attention_mask"],
                max_new_tokens=min(_MOST_NEW_TOKENS, self.max_length - 1),
                do_sample=False,
            )
            return ids

        return [
            {"prediction": self.tokenizer.decode(ids, skip_special_tokens=True)} for ids in infer(written)
        ]


class Summarization(Seq2Seq):
    """A text gets the prefix that the model was trained with, such as T5's "summarize: "."""

    title = "summarization"
    roles = "text", "summary"

    @property
    def prefix(self) -> str:
        settings = getattr(self.config, "task_specific_params", None) or {}
        return str(settings.get("summarization", {}).get("prefix", ""))
