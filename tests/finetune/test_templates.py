"""Every chat template that TRL ships learns what a chat says, or refuses it and names what it would lose."""

import importlib.util
import itertools
import json
import random
import re
from pathlib import Path

import pytest
import tokenizers
import transformers
from support import chats

from hushgrad._cli.files import InputError
from hushgrad._cli.files.turns import tools_of, turns_of
from hushgrad._cli.finetune.chats import encode_chat, encode_prompt
from hushgrad._cli.finetune.templates import template_of

FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja"))
# These mention tool calls, but write none for a turn whose content is "".
WITHOUT_CALLS = {"deepseek_r1_distill", "deepseek_r1_distill_v2", "deepseekv3_v3", "mistral_v2"}
WORD = "(?:Learn|Skip)[A-Z]"
TOOLS = [
    {
        "name": "lookup",
        "description": "Finds a town.",
        "parameters": {"type": "object", "properties": {"town": {"type": "string", "description": "Which."}}},
    }
]


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, town, identity="a1b2c3d4e"):
    function = {"name": name, "arguments": json.dumps({"town": town})}
    return {"id": identity, "type": "function", "function": function}


def result(content, identity="a1b2c3d4e"):
    return turn("tool", content, tool_call_id=identity)


# Each word that begins with Learn must carry loss, and each that begins with Skip must be there without it.
ASK, AGAIN = turn("user", "SkipA"), turn("user", "SkipB")
CHATS = {
    "plain": [ASK, turn("assistant", "LearnA"), AGAIN, turn("assistant", "LearnB")],
    "system": [turn("system", "SkipS"), ASK, turn("assistant", "LearnA"), AGAIN, turn("assistant", "LearnB")],
    "weight": [ASK, turn("assistant", "SkipW", weight=0), AGAIN, turn("assistant", "LearnB", weight=1)],
    "last word": [ASK, turn("assistant", "LearnA"), AGAIN],
    "greeting": [turn("assistant", "LearnA"), ASK, turn("assistant", "LearnB")],
    "two answers": [ASK, turn("assistant", "SkipW", weight=0), turn("assistant", "LearnB")],
    "odd role": [ASK, turn("narrator", "SkipN"), turn("assistant", "LearnA")],
    "think": [
        ASK,
        turn("assistant", "<think>\nLearnR\n</think>\n\nLearnA"),
        AGAIN,
        turn("assistant", "<think>\nLearnS\n</think>\n\nLearnB"),
    ],
    "reasoning": [
        ASK,
        turn("assistant", "LearnA", reasoning_content="LearnR"),
        AGAIN,
        turn("assistant", "LearnB", thinking="LearnS"),
    ],
    "call": [ASK, turn("assistant", None, tool_calls=[call("LearnF", "LearnT")])],
    "result": [
        ASK,
        turn("assistant", None, tool_calls=[call("Find", "LearnT")]),
        result("SkipR"),
        turn("assistant", "LearnA"),
        AGAIN,
        turn("assistant", "LearnB"),
    ],
    "two calls": [
        ASK,
        turn("assistant", "LearnC", tool_calls=[call("Find", "LearnT"), call("Find", "LearnU", "f5g6h7i8j")]),
        result("SkipR"),
        result("SkipQ", "f5g6h7i8j"),
        turn("assistant", "LearnA"),
    ],
}


@pytest.fixture(scope="module")
def byte_tokenizer():
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    core.pre_tokenizer, core.decoder = (
        tokenizers.pre_tokenizers.ByteLevel(False),
        tokenizers.decoders.ByteLevel(),
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<bos>", eos_token="<eos>")


def with_template(tokenizer, name):
    tokenizer.chat_template = (FOLDER / f"{name}.jinja").read_text("utf-8")
    return tokenizer


def shown(tokenizer, chat, tools=None, **options):
    """The text, with each learnt stretch between ⟦ and ⟧."""
    ids, learnt = encode_chat(tokenizer, turns_of(chat), 10**5, tools_of(tools), **options)
    stretches = itertools.groupby(zip(ids, learnt, strict=True), key=lambda pair: pair[1])
    texts = [(is_learnt, tokenizer.decode([token for token, _ in pairs])) for is_learnt, pairs in stretches]
    return "".join(f"⟦{text}⟧" if is_learnt else text for is_learnt, text in texts)


def learnt_in(text):
    return re.findall("⟦(.*?)⟧", text, re.DOTALL)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.heavy] * name.endswith("_training")) for name in NAMES]
)
def test_a_template_learns_what_a_chat_says_or_refuses_it(byte_tokenizer, name):
    tokenizer, refused = with_template(byte_tokenizer, name), set()
    for form, chat in (CHATS | {"tools": CHATS["result"]}).items():
        try:
            text = shown(tokenizer, chat, TOOLS if form == "tools" else None)
        except InputError as error:
            assert re.search("leaves out|does not fit|mixes with other turns", str(error))
            refused.add(form)
            continue
        words, learnt = set(re.findall(WORD, json.dumps(chat))), learnt_in(text)
        assert set(re.findall(WORD, text)) == words and (form != "tools" or "Finds a town." in text)
        assert set(re.findall(WORD, "".join(learnt))) == {word for word in words if word.startswith("Learn")}
        assert '\\"' not in "".join(learnt) and not re.search(r"\d{13}", text)
        if (
            form == "plain"
        ):  # each answer teaches the model to stop, and `generate` knows how the first one does
            assert all(answer.endswith(">") for answer in learnt)
            assert any(
                end and end in text.partition("LearnA")[2].replace("⟧", "")
                for end in template_of(tokenizer).ends["assistant"]
            )
            prompt = tokenizer.decode(encode_prompt(tokenizer, chat[:3]))
            assert prompt == re.sub("[⟦⟧]", "", text.rpartition("⟦")[0])
    assert not refused & {"plain", "weight", "last word", "think"}
    if "tool_calls" in tokenizer.chat_template and name.removesuffix("_training") not in WITHOUT_CALLS:
        assert not refused & {"call", "result"}


def test_the_text_is_the_templates_own(byte_tokenizer):
    tokenizer, chat = with_template(byte_tokenizer, "qwen2_5"), CHATS["two calls"]
    text = shown(tokenizer, chat, TOOLS)
    plain = tokenizer.apply_chat_template(turns_of(chat), tools=tools_of(TOOLS), tokenize=False)
    assert re.sub("[⟦⟧]", "", text) == plain
    written = '\n<tool_call>\n{{"name": "Find", "arguments": {{"town": "Learn{}"}}}}\n</tool_call>'
    assert learnt_in(text) == [
        f"LearnC{written.format('T')}{written.format('U')}<|im_end|>",
        "LearnA<|im_end|>",
    ]


@pytest.mark.parametrize(
    ("name", "form", "cause"),
    [
        ("smollm2", "call", "a tool call in turn 2 .* leaves out"),
        ("qwen3", "odd role", r"text in turn 2 \('narrator'\) .* leaves out"),
        ("llama3", "reasoning", "reasoning in turn 2 .* leaves out"),
        ("gemma", "system", "System role not supported"),
        ("gemma4", "two calls", "answer in turn 2 .* mixes with other turns"),
    ],
)
def test_a_refusal_names_what_would_be_lost(byte_tokenizer, name, form, cause):
    with pytest.raises(InputError, match=cause):
        shown(with_template(byte_tokenizer, name), CHATS[form])


def test_a_turn_of_weight_zero_is_not_learnt_with_the_prompts(byte_tokenizer):
    text = shown(with_template(byte_tokenizer, "qwen3"), CHATS["weight"], learn_prompts=True)
    assert re.findall(WORD, "".join(learnt_in(text))) == ["SkipA", "SkipB", "LearnB"] and "SkipW" in text


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gemma3", "mistral", "glm4moe"])
def test_an_answer_is_found_whatever_it_says(byte_tokenizer, name):
    tokenizer, rng = with_template(byte_tokenizer, name), random.Random(0)
    pieces = [
        "a",
        "assistant",
        "user",
        " ",
        "\n",
        "<b>",
        "[INST]",
        "7",
        "é",
        '"',
        "\\",
        "{{",
        "/help",
        "<",
        ">",
    ]
    for _ in range(20):
        said = ["".join(rng.choices(pieces, k=rng.randint(1, 4))) for _ in range(4)]
        learnt = learnt_in(shown(tokenizer, chats.turns(*said)))
        wanted = learnt_in(shown(tokenizer, chats.turns("x", "@", "x", "@")))
        assert ["".join(text.split()) for text in learnt] == [
            "".join(text.replace("@", answer).split())
            for text, answer in zip(wanted, said[1::2], strict=True)
        ], said
