"""`hushgrad generate`, on tiny models that are built here."""

import json
from unittest.mock import ANY

import peft
import pytest
import tokenizers
import torch
import transformers
from support import chats
from support.command import CHAT, QUICK

from hushgrad._cli.finetune.chats import encode_answer, encode_prompt
from hushgrad._cli.finetune.sampler import Sampler


def lines(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def test_a_chat_model_answers(hushgrad, tmp_path):
    assert hushgrad(f"{CHAT} {QUICK}")[0] == 0
    (tmp_path / "prompts.txt").write_text("bad\nbad c d e\n")
    assert hushgrad("generate --model out --prompts prompts.txt --output a.jsonl --temperature 0")[0] == 0
    model, tokenizer = peft.AutoPeftModelForCausalLM.from_pretrained("out"), chats.tokenizer()
    for prompt, sample in zip(["bad", "bad c d e"], lines(tmp_path / "a.jsonl"), strict=True):
        ids = tokenizer.apply_chat_template(
            chats.turns(prompt), add_generation_prompt=True, return_tensors="pt"
        )
        written = model.generate(**ids, max_length=25, do_sample=False)[0, ids["input_ids"].shape[1] :]
        wanted = " ".join(
            tokenizer.decode(written).partition("[END]")[0].replace("[PAD]", "").replace("[BOS]", "").split()
        )
        asked, answer = sample["messages"]
        assert asked == chats.turns(prompt)[0] and " ".join(answer["content"].split()).startswith(wanted)
    for name in "bc":
        assert (
            hushgrad(f"generate --model out --output {name}.jsonl --samples 5 --seed 1 --max-new-tokens 4")[0]
            == 0
        )
    assert (
        lines(tmp_path / "b.jsonl") == lines(tmp_path / "c.jsonl") and len(lines(tmp_path / "b.jsonl")) == 5
    )
    assert "exists" in hushgrad("generate --model out --output b.jsonl")[2]


def test_a_text_model_writes_texts(hushgrad, tmp_path):
    assert hushgrad(f"{CHAT} {QUICK} --data text.jsonl")[0] == 0
    assert hushgrad("generate --model out --output a.jsonl --samples 3")[0] == 0
    assert [list(sample) for sample in lines(tmp_path / "a.jsonl")] == [["text"]] * 3


def test_each_sample_of_a_model_without_privacy_says_so(hushgrad, tmp_path):
    assert hushgrad(f"{CHAT} {QUICK} --data text.jsonl --epsilon inf")[0] == 0
    (tmp_path / "asked.csv").write_text("prompt,privacy\nh h h h h h h,mine\n")
    out = hushgrad("generate --model out --prompts asked.csv --output a.jsonl --max-new-tokens 2")[1]
    [sample] = lines(tmp_path / "a.jsonl")
    assert "NOT PRIVATE" in out and (sample["given_privacy"], sample["privacy"]) == ("mine", "NOT PRIVATE")


def test_the_prompts_other_columns_are_kept_unless_they_are_private(hushgrad, tmp_path):
    rows = [{"prompt": "a", "completion": " b", "note": f"note {n}", "pin": 900 + n} for n in range(40)]
    (tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert hushgrad(f"{CHAT} {QUICK} --data train.jsonl --batch-size 20")[0] == 0
    (tmp_path / "asked.csv").write_text("id,prompt,completion\n007,c d,=1+1\n")
    line = "generate --model out --prompts asked.csv --max-new-tokens 2 --output"
    assert hushgrad(f"{line} a.jsonl --samples 2")[0] == hushgrad(f"{line} a.csv")[0] == 0
    kept = {"id": "007", "given_completion": "=1+1", "prompt": "c d", "completion": ANY}
    assert lines(tmp_path / "a.jsonl") == [kept, kept]
    assert (tmp_path / "a.csv").read_text().startswith(f"{','.join(kept)}\n007,'=1+1,c d,")
    (tmp_path / "asked.csv").write_text("prompt,note\nc d,note 3\n")
    assert "1 of its 1 cells of 'note' from" in hushgrad(f"{line} b.csv")[2]
    (tmp_path / "asked.csv").write_text("prompt,pin\na,903\nc d,904\n")
    assert "1 of its 2 rows from" in hushgrad(f"{line} b.csv")[2]


@pytest.fixture(scope="module")
def subword_tokenizer():
    """It joins a space to the word after it, and two line breaks to each other, as GPT-2's does."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer, core.decoder = (
        tokenizers.pre_tokenizers.ByteLevel(False),
        tokenizers.decoders.ByteLevel(),
    )
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(show_progress=False, initial_alphabet=alphabet)
    core.train_from_iterator(["Team: food a coat\n\n"], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>", pad_token="<end>")


def scripted(tokenizer, text):
    """A sampler whose model writes `text`, whatever it is asked."""
    sizes = chats.SIZE | {"vocab_size": len(tokenizer), "eos_token_id": None}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    script = iter(tokenizer(text)["input_ids"])
    model.lm_head.register_forward_hook(
        lambda *call: torch.zeros_like(call[2]).index_fill(2, torch.tensor(next(script)), 1)
    )
    return Sampler(model, tokenizer, max_new_tokens=100, temperature=0, top_p=1), script


@pytest.mark.parametrize(
    ("prompt", "answer"), [("Team: ", "food"), ("Team:", " food"), ("Team:\n\n", "food")]
)
def test_a_prompt_is_fed_as_in_training(subword_tokenizer, prompt, answer):
    ids, learnt = encode_answer(subword_tokenizer, prompt, answer, 100)
    start = learnt.index(True)
    assert encode_prompt(subword_tokenizer, prompt) == ids[:start]
    sampler, _ = scripted(subword_tokenizer, subword_tokenizer.decode(ids[start:]))
    assert sampler.answers([sampler.prompt(prompt)]) == [answer]


@pytest.mark.parametrize(
    ("turn", "written"),
    [
        ("<{{ m.role }}>{{ m.content }}<end>", "food<end>"),
        ("<{{ m.role }}>{{ m.content }}", "food<user>"),
        ("{{ m.role }}: {{ m.content }}\n", " food\nuser:"),
    ],
)
def test_an_answer_stops_where_its_turn_ends(subword_tokenizer, turn, written):
    opening = turn.partition("{{ m.content")[0].replace("{{ m.role }}", "assistant")
    subword_tokenizer.chat_template = (
        "{% for m in messages %}"
        + turn
        + "{% endfor %}{% if add_generation_prompt %}"
        + opening
        + "{% endif %}"
    )
    sampler, rest = scripted(subword_tokenizer, f"{written} coat<eos>")
    assert sampler.answers([sampler.prompt(chats.turns("Team?"))]) == ["food"]
    assert subword_tokenizer.decode(list(rest)) == " coat<eos>"
