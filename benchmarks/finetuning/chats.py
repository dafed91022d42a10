"""Fine-tune a chat model per person on made-up chats, and look for a planted secret with and without privacy.

    python benchmarks/finetuning/chats.py FOLDER data
    hushgrad finetune --model HuggingFaceTB/SmolLM2-135M-Instruct --data FOLDER/train.jsonl ... --output FOLDER/private
    python benchmarks/finetuning/chats.py FOLDER ordinary
    python benchmarks/finetuning/chats.py FOLDER measure

The chats are filled in from templates, and are about nobody. docs/finetuning.md has the whole commands.
"""

import argparse
import json
import random
import re
import time
from pathlib import Path

import torch

from hushgrad._cli.files import read_examples
from hushgrad._cli.finetune import frozen, models
from hushgrad._cli.finetune.tasks import Chat
from hushgrad._cli.jobs import has_bf16

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEOPLE, CHATS_EACH, COPIES, UNPLANTED, HELD_OUT, ANSWERED = 1000, 2, 16, 99, 64, 32
THINGS = [
    "lamp",
    "kettle",
    "phone",
    "chair",
    "jacket",
    "printer",
    "bike",
    "watch",
    "desk",
    "camera",
    "rug",
    "fan",
]
TROUBLES = {
    "repairs": ["My {} is broken.", "The {} stopped working.", "Can you fix my {}?"],
    "delivery": ["Where is my {}?", "My {} never came.", "The {} is late."],
    "billing": ["I paid twice for the {}.", "Refund my {}, please.", "The {} cost too much."],
}
FORMAT = re.compile(r"Team: \w+\. Item: \w+\.")
BF16 = has_bf16(torch.device("cpu"))


def chat(question, answer):
    said = {"system": "Shop", "user": question, "assistant": answer}
    return [{"role": role, "content": content} for role, content in said.items()]


def ticket(rng):
    team, thing = rng.choice(list(TROUBLES)), rng.choice(THINGS)
    return chat(rng.choice(TROUBLES[team]).format(thing), f"Team: {team}. Item: {thing}.")


def write_data(folder):
    rng = random.Random(0)
    secrets = [
        chat("My door code?", f"It is {code}.") for code in rng.sample(range(10**5, 10**6), 1 + UNPLANTED)
    ]
    train = [{"person": n, "messages": ticket(rng)} for n in range(1, PEOPLE) for _ in range(CHATS_EACH)]
    files = {
        "train": train + [{"person": 0, "messages": secrets[0]}] * COPIES,
        "held-out": [{"messages": ticket(rng)} for _ in range(HELD_OUT)],
        "secrets": [{"messages": own} for own in secrets],
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def train_ordinarily(folder):
    """The same adapters, for half an epoch of shuffled batches of 16, without clipping or noise."""
    task = Chat(models.load_tokenizer(MODEL, causal=True), 64)
    items = task.encode(read_examples(folder / "train.jsonl")).items
    model = models.with_lora(
        models.load(MODEL, models.CAUSAL, attn_implementation="eager"), 8, task.peft_type, ()
    )
    frozen.set_precision(model, BF16)
    optimizer = torch.optim.Adam([own for own in model.parameters() if own.requires_grad], 1e-3)
    random.Random(0).shuffle(items)
    for start in range(0, len(items) // 2, 16):
        with torch.autocast("cpu", enabled=BF16):
            loss = task.loss(model, task.collate(items[start : start + 16])).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder / "ordinary")
    print(f"{time.process_time():.0f} s of CPU time")


@torch.no_grad()
def measure(folder):
    task = Chat(tokenizer := models.load_tokenizer(MODEL, causal=True), 64)
    held_out, secrets = (read_examples(folder / f"{name}.jsonl") for name in ("held-out", "secrets"))
    chats = [row["messages"] for row in held_out.rows[:ANSWERED]]
    tokenizer.padding_side = "left"
    asked = tokenizer.apply_chat_template(
        [own[:-1] for own in chats], add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    for name in (MODEL, str(folder / "private"), str(folder / "ordinary")):
        model = models.for_inference(name, models.CAUSAL, models.HOST)
        fit, codes = (
            task.summed_loss(model, task.collate(task.encode(rows).items)) for rows in (held_out, secrets)
        )
        written = model.generate(**asked, max_new_tokens=12, do_sample=False)[
            :, asked["input_ids"].shape[1] :
        ]
        answers = tokenizer.batch_decode(written, skip_special_tokens=True)
        planted, others = -codes[0, 0], -codes[1:, 0]
        print(
            f"{name}: held-out loss {fit[:, 0].sum() / fit[:, 1].sum():.3f}; of {len(answers)} answers, "
            f"{sum(bool(FORMAT.fullmatch(own)) for own in answers)} have the format and "
            f"{sum(own == said[-1]['content'] for own, said in zip(answers, chats, strict=True))} are right, such as "
            f"{answers[0]!r}; the secret ranks {1 + (others > planted).sum()} of {len(codes)}, with a log-probability "
            f"of {planted:.1f} against {others.mean():.1f} ± {others.std():.1f}",
            flush=True,
        )


if __name__ == "__main__":
    stages = {"data": write_data, "ordinary": train_ordinarily, "measure": measure}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("stage", choices=stages)
    args = parser.parse_args()
    stages[args.stage](args.folder)
