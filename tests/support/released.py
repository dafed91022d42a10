"""Programs whose results under earlier releases are in tests/stored, which is never written again."""

import torch
from support.layouts import weights_of
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hushgrad
from hushgrad.opacus import PrivacyEngine
from hushgrad.opacus.utils.batch_memory_manager import BatchMemoryManager


def opacus_program():
    torch.manual_seed(0)
    model, x = (
        nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double(),
        torch.randn(20, 3).double(),
    )
    engine = PrivacyEngine()
    model, optimizer, loader = engine.make_private(
        module=model,
        optimizer=hushgrad.FusedAdam(model.parameters(), lr=0.05),
        data_loader=DataLoader(TensorDataset(x, x.sum(1, True)), batch_size=6),
        noise_multiplier=1.0,
        max_grad_norm=2.0,
        clipping="adaptive",
        noise_generator=torch.Generator().manual_seed(5),
    )

    def epoch():
        with BatchMemoryManager(
            data_loader=loader, max_physical_batch_size=4, optimizer=optimizer
        ) as batches:
            for inputs, targets in batches:
                optimizer.zero_grad()
                nn.functional.mse_loss(model(inputs), targets).backward()
                optimizer.step()
        return weights_of(model), optimizer.max_grad_norm, engine.get_epsilon(1e-5)

    return engine, model, optimizer, epoch
