"""Dropout and augmentation follow the secret key, and the global generators tell nothing of the data."""

import random

import numpy as np
import pytest
import torch
from torch import nn

import hushgrad
from hushgrad._torch.randomness import seeded
from hushgrad.opacus import PrivacyEngine


def draws():
    return float(torch.rand(())), np.random.rand(), random.random()


def seed_everything():
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)


class Augmented:
    """Each item is one draw from each generator."""

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.tensor(draws())


def by_trainer(model, workers):
    optimizer, options = torch.optim.SGD(model.parameters(), lr=1.0), {"steps": 1, "noise_multiplier": 0.0}
    clipping = hushgrad.FixedClipping(1e6)
    hushgrad.PrivateTrainer(
        model,
        optimizer,
        Augmented(),
        lambda m, x: m(x).sum(1),
        batch_size=4,
        clipping=clipping,
        num_workers=workers,
        **options,
    ).step()


def by_opacus(model, workers):
    model, optimizer, loader = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=1.0),
        data_loader=torch.utils.data.DataLoader(
            Augmented(), 4, num_workers=workers, generator=torch.Generator()
        ),
        noise_multiplier=0.0,
        max_grad_norm=1e6,
    )
    for x in loader:
        model(x).sum(1).mean().backward()
        optimizer.step()


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("train", [by_trainer, by_opacus])
def test_a_public_seed_fixes_no_draw_and_its_generators_stay_where_they_were(train, workers):
    def run():
        seed_everything()
        model = nn.Sequential(nn.Linear(3, 64), nn.Dropout(0.5))
        model[0].bias.data.zero_()
        train(model, workers)
        return model[0].bias.detach(), draws()

    def augmentation():
        seed_everything()
        nn.init.zeros_((model := nn.Linear(3, 1)).weight)
        train(model, workers)
        return model.weight.detach()

    (first, after), (second, _) = run(), run()
    assert not torch.equal(first, second) and (augmentation() != augmentation()).all()
    seed_everything()
    nn.Linear(3, 64)
    assert after == draws()


def test_all_of_a_secret_seed_counts():
    def first_draws(seed):
        with seeded(seed, torch.device("cpu")):
            return torch.get_rng_state(), draws()

    (state, one), (_, same), (_, other) = map(first_draws, (bytes(32), bytes(32), bytes(31) + b"\1"))
    assert one == same and all(map(float.__ne__, one, other))
    # After `manual_seed`, each word of the state follows from the one before.
    first, second = state[24:40].view(torch.int64).tolist()
    assert second != (1812433253 * (first ^ first >> 30) + 1) % 2**32
