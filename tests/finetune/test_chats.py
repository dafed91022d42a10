"""Which tokens of a chat, or of a prompt and its answer, are learnt."""

import json

import pytest
import torch
from support import chats

from hushgrad._cli.files import read_examples
from hushgrad._cli.finetune.tasks import Chat

REASONING = (
    "{% for m in messages %}{{ m.role }}: {% if loop.last and m.role == 'assistant' %}h {% endif %}"
    "{{ m.content }} [END] {% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)


@pytest.mark.parametrize(
    ("template", "row", "learnt"),
    [
        (chats.TEMPLATE, {"messages": chats.turns("a", "b c", "d", "e")}, "b c [END] e [END]"),
        (REASONING, {"messages": chats.turns("b", "b c", "d", "e")}, "b c [END] h e [END]"),
        (chats.TEMPLATE, {"prompt": chats.turns("a", "b", "c"), "completion": "d"}, "d [END]"),
        (
            "{{ tools or '' }} " + chats.TEMPLATE,
            {"messages": chats.turns("a", "b", "c"), "tools": [{"name": "d"}]},
            "b [END]",
        ),
        (None, {"prompt": "a b", "completion": " c"}, "c [END]"),
        (None, {"text": "a b"}, "a b [END]"),
    ],
)
def test_only_answers_are_learnt(tmp_path, template, row, learnt):
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    tokenizer, examples = chats.tokenizer(template), read_examples(tmp_path / "a.jsonl")
    [item], [whole] = (Chat(tokenizer, 32, (), every).encode(examples).items for every in (False, True))
    assert tokenizer.decode(item["labels"][item["labels"] >= 0]) == learnt
    assert torch.equal(whole["labels"], item["input_ids"])
