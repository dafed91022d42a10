"""Causal language modelling: of whole texts, of chats, and of the completions of prompts."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from hushgrad._cli.finetune.chats import Tokens, encode_answer, encode_chat
from hushgrad._cli.finetune.tasks.task import IGNORE, Encoded, Infer, Item, Row, Task


def loss_scores(sums: list[Tensor]) -> Iterator[tuple[str, str]]:
    """The loss for each token and the perplexity, from each item's summed loss and number of tokens."""
    total, tokens = torch.stack(sums).double().sum(0).tolist()
    yield "loss", f"{total / tokens:.4f}"
    yield "perplexity", f"{math.exp(min(total / tokens, 700)):.2f}"


class LanguageModel(Task):
    """Items have `input_ids` and `labels`, [tokens]."""

    title: ClassVar[str] = "language modelling of whole texts"
    auto_model = "AutoModelForCausalLM"
    peft_type = "CAUSAL_LM"
    pipeline = "text-generation"

    def item(self, row: Row) -> tuple[Item, int]:
        if "messages" in row:
            tokens = encode_chat(
                self.tokenizer,
                row["messages"],
                self.max_length,
                row.get("tools"),
                learn_prompts=self.learn_prompts,
            )
        else:
            tokens = self.answered(row, row["text"] if "text" in row else row["completion"])
        return self.tensors(tokens), len(tokens[0])

    def answered(self, row: Row, answer: Any) -> Tokens:
        prompt, tools = row.get("prompt", ""), row.get("tools")
        return encode_answer(
            self.tokenizer, prompt, answer, self.max_length, tools, learn_prompts=self.learn_prompts
        )

    def tensors(self, tokens: Tokens) -> Item:
        ids, learnt = (torch.tensor(part[: self.max_length]) for part in tokens)
        return {"input_ids": ids, "labels": ids.where(learnt, IGNORE)}

    def teaches(self, item: Item) -> bool:
        return bool((item["labels"][1:] != IGNORE).any())

    def loss(self, model: Any, batch: Item) -> Tensor:
        total, tokens = self.summed_loss(model, batch).unbind(1)
        return total / tokens.clamp(min=1)

    def summed_loss(self, model: Any, batch: Item) -> Tensor:
        """Each sequence's summed loss and its number of learnt tokens, [batch, 2]."""
        # No token of a causal model sees the padding after it, so that needs no mask.
        inputs = {"input_ids": batch["input_ids"], "use_cache": False}
        losses, learnt = self.token_losses(model, inputs, batch["labels"])
        return torch.stack([losses.sum(1), learnt.sum(1)], 1)

    def scores(self, encoded: Encoded, infer: Infer) -> Iterator[tuple[str, str]]:
        return loss_scores(infer(self.summed_loss))


class Chat(LanguageModel):
    """The assistant's turns are learnt."""

    title = "chat"


class Completion(LanguageModel):
    """What follows the prompt is learnt."""

    title = "completion of prompts"
