"""Texts are drawn in batches, with a cache, from which the finished ones are dropped."""

import torch
from support import chats

from hushgrad._cli.synthesize import guidance

END, LONGEST = 5, 14


def guided_alone(model, wanted, unwanted, room):
    """The likeliest text, from one prompt at a time, with no padding and no cache."""
    text = []
    while len(text) < room and END not in text:
        likely, other = (model(torch.tensor([prompt + text])).logits[0, -1] for prompt in (wanted, unwanted))
        likely[END] -= 0 if text else torch.inf
        guided = likely + guidance._GUIDANCE * (likely - other)
        text.append(max(likely.topk(3).indices.tolist(), key=guided.__getitem__))
    return text


@torch.no_grad()
def test_a_batch_gives_the_texts_that_each_prompt_gives_alone(monkeypatch):
    torch.manual_seed(0)
    model = chats.llama().double().eval()
    for parameter in model.parameters():
        parameter.normal_(std=0.5)
    monkeypatch.setattr(guidance, "_CANDIDATES", 3)
    monkeypatch.setattr(torch, "multinomial", lambda chances, *_, **__: chances.argmax(1, keepdim=True))
    prompts = [torch.randint(6, len(chats.WORDS), (1 + n % 4,)).tolist() for n in range(18)]
    ids = torch.tensor([[0] * (4 - len(prompt)) + prompt for prompt in prompts])
    texts = guidance._continued(model, ids, (ids > 0).long(), END, LONGEST, None)
    assert texts == [
        guided_alone(model, *pair, LONGEST - 4) for pair in zip(prompts[:9], prompts[9:], strict=True)
    ]
    assert len(set(map(len, texts))) > 2
