"""Random small graphs, with random sharing, freezing and shapes, against the loop."""

import random

import torch
import torch.nn.functional as F
from support.mixers import HONEST, MIXERS
from support.modules import wavy_loss
from support.oracle import assert_step_is_exact
from support.seeds import for_seeds
from torch import nn
from torch.utils.checkpoint import checkpoint

VOCABULARY = 5
# Each takes x [batch, tokens, d], a matrix [d, d], a vector [d] and a kernel [d, d, 3], and keeps x's shape.
OPERATIONS = [
    lambda x, m, v, k: F.linear(x, m, v),
    lambda x, m, v, k: x @ m.T + v,
    lambda x, m, v, k: torch.addmm(v, x.flatten(0, 1), m).view_as(x),
    lambda x, m, v, k: torch.einsum("btd,de->bte", x, m * 2 + 1),
    lambda x, m, v, k: F.linear(x.transpose(0, 1), m).transpose(0, 1),
    lambda x, m, v, k: (
        F.linear(x.transpose(0, 1).flatten(0, 1), m, v).unflatten(0, (-1, len(x))).transpose(0, 1)
    ),
    lambda x, m, v, k: F.linear(x, m / m.norm(dim=1, keepdim=True) * v[:, None]),
    lambda x, m, v, k: x + F.layer_norm(x, v.shape, v, m[0], eps=0.1),
    lambda x, m, v, k: F.rms_norm(x, v.shape, 1 + v, eps=0.1),
    lambda x, m, v, k: x * v + m.sum(0),
    lambda x, m, v, k: F.conv1d(x.mT, k, v, padding=1).mT,
    lambda x, m, v, k: F.conv1d(x.mT, k[:, :1], padding=2, dilation=2, groups=len(v)).mT,
    lambda x, m, v, k: F.conv_transpose1d(x.mT, k, v, padding=1).mT,
    lambda x, m, v, k: torch.cat([v.expand(len(x), 1, -1), x], 1).cumsum(1)[:, 1:],
    lambda x, m, v, k: x + F.embedding(torch.arange(x.shape[1]) % len(m), m),
    lambda x, m, v, k: F.scaled_dot_product_attention(x @ m, x, x) + v,
    lambda x, m, v, k: checkpoint(lambda h: F.linear(h, m, v).sin(), x, use_reentrant=False),
]


class Graph(nn.Module):
    def __init__(self, chance, width):
        super().__init__()
        shapes = [(width, width), (width,), (width, width, 3)]
        self.pools = nn.ModuleList(nn.ParameterList(torch.randn(shape) for _ in range(2)) for shape in shapes)
        self.table = nn.Embedding(VOCABULARY, width, padding_idx=chance.choice([None, 1]))
        self.shift = nn.Parameter(torch.randn(width))
        # Each node: an operation, the earlier values that it adds up, and its choice from each pool.
        self.nodes = [
            (chance.choice(OPERATIONS), {node, chance.randint(0, node)}, chance.choices([0, 1], k=3))
            for node in range(chance.randint(1, 5))
        ]
        self.planted = {}  # by node, a further operation on its result
        self.tied = chance.random() < 0.5
        for parameter in [*self.pools.parameters(), self.table.weight]:
            parameter.requires_grad_(chance.random() < 0.75)

    def forward(self, batch):
        tokens, scale = batch
        values = [(self.table(tokens) + self.shift) * scale[:, None, None]]
        for node, (operation, inputs, choices) in enumerate(self.nodes):
            operands = (pool[choice] for pool, choice in zip(self.pools, choices, strict=True))
            values.append(operation(sum(values[i] for i in inputs), *operands).tanh() + values[-1] / 4)
            values[-1] = self.planted.get(node, nn.Identity())(values[-1])
        return F.linear(values[-1], self.table.weight) if self.tied else values[-1]


@for_seeds(range(50), range(50, 120))
def test_equals_the_loop(seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    batch, tokens, width = chance.choice([3, 4]), chance.choice([1, 2, 3, 4]), chance.choice([1, 2, 3, 4])
    items = [
        (torch.randint(VOCABULARY, (tokens,)), torch.rand((), dtype=torch.float64) + 0.5)
        for _ in range(batch)
    ]
    assert_step_is_exact(
        Graph(chance, width).double(),
        lambda model, batch: wavy_loss(lambda _: model(batch), batch[0]),
        items,
        method=chance.choice(["auto", "ghost", "fast"]),
        micro_batch_size=chance.choice([None, None, 1, 2]),
    )


@for_seeds(range(len(MIXERS)), range(100, 400))
def test_a_planted_mixer_moves_no_other_examples_norm(seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    batch, tokens, width = chance.randint(3, 6), chance.randint(2, 4), chance.randint(2, 4)
    model = Graph(chance, width).double()
    items = [(torch.randint(VOCABULARY, (tokens,)), torch.rand(()).double() + 0.5) for _ in range(batch)]
    planted = [*MIXERS.values(), *HONEST.values()][seed % (len(MIXERS) + len(HONEST))]
    model.planted = {chance.randrange(len(model.nodes)): planted}
    assert_step_is_exact(model, lambda m, rows: wavy_loss(lambda _: m(rows), rows[0]), items, any_path=True)
