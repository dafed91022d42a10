"""`hushgrad generate`, on tiny models that are built here."""

import json

import peft
from support import chats
from support.command import CHAT, QUICK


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
        wanted = tokenizer.decode(written, skip_special_tokens=True)
        assert sample["messages"][0] == chats.turns(prompt)[0] and sample["messages"][1][
            "content"
        ].startswith(wanted)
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
