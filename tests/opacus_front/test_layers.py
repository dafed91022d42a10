"""The layers that Opacus replaces: their checkpoints in both libraries, and what `fix` makes of BatchNorm."""

import json
import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import hushgrad
from hushgrad.opacus.layers import DPLSTM
from hushgrad.opacus.validators import ModuleValidator

from .programs import OURS, THEIRS, assert_exact, epoch, part

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:opacus", "ignore:Full backward hook")

LAYERS = {
    "lstm": ("LSTM", (4, 4), {"num_layers": 2, "bidirectional": True}),
    "gru": ("GRU", (4, 4), {}),
    "rnn": ("RNN", (4, 4), {}),
    "attention": ("MultiheadAttention", (4, 2), {"add_bias_kv": True}),
    "narrow keys": ("MultiheadAttention", (4, 2), {"kdim": 2, "bias": False}),
}


class Sequences(nn.Module):
    def __init__(self, library, name, fixed=False):
        super().__init__()
        kind, args, options = LAYERS[name]
        kind = getattr(nn, kind) if fixed else part(library, f"layers.DP{kind}")
        self.first, self.layer = nn.Linear(4, 4), kind(*args, **options)
        self.keys = options.get("kdim", 4) if "Attention" in kind.__name__ else None
        self.last = nn.Linear(4, 1)

    def forward(self, x):
        x = self.first(x)
        return self.last((self.layer(x, x[..., : self.keys], x) if self.keys else self.layer(x))[0][..., -4:])


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("libraries", [(OURS, THEIRS), (THEIRS, OURS), (OURS, OURS)])
def test_a_models_state_loads_in_the_other_library(name, libraries):
    (saved, loaded), x = (Sequences(library, name) for library in libraries), torch.randn(3, 5, 4)
    loaded.load_state_dict(saved.state_dict())
    torch.testing.assert_close(loaded(x), saved(x))
    saved.last.reset_parameters()
    if libraries[1] == OURS:  # and so does one of torch's own layers
        loaded.load_state_dict((plain := Sequences(None, name, fixed=True)).state_dict())
        torch.testing.assert_close(loaded(x), plain(x))


@pytest.mark.parametrize(("name", "fixed"), [("lstm", False), ("attention", False), ("gru", True)])
@pytest.mark.parametrize("libraries", [(OURS, THEIRS), (THEIRS, OURS), (OURS, OURS)])
def test_a_run_goes_on_from_the_other_librarys_checkpoint(name, fixed, libraries, tmp_path):
    data, runs = torch.randn(4, 3, 4), []
    for library in libraries:
        model, engine = Sequences(library, name, fixed), part(library, "PrivacyEngine")()
        model = part(library, "validators.ModuleValidator").fix(model) if fixed else model
        model, optimizer, loader = engine.make_private(
            module=model,
            optimizer=torch.optim.Adam(model.parameters(), lr=0.1, eps=1e-3),
            data_loader=DataLoader(data, 4),
            noise_multiplier=0.0,
            max_grad_norm=0.5,
            batch_first=False,
        )
        parts = {"path": tmp_path / "run.pt", "module": model, "optimizer": optimizer}
        if runs:
            engine.load_checkpoint(**parts)
        else:
            epoch(model, optimizer, loader, lambda model, x: (model(x.transpose(0, 1)) - 1).square().mean())
            engine.save_checkpoint(**parts)
        epoch(model, optimizer, loader, lambda model, x: (model(x.transpose(0, 1)) + 1).square().mean())
        runs.append(model(data).detach())
    torch.testing.assert_close(*runs, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:Training uses each")
@pytest.mark.parametrize("name", ["lstm", "attention"])
@pytest.mark.parametrize("saves_torchs_layers", [True, False])
def test_the_trainers_checkpoints_are_those_of_torchs_layers(name, saves_torchs_layers, tmp_path):
    def trainer(plain):
        model = Sequences(OURS, name, plain)
        optimizer = torch.optim.Adam(model.parameters())
        plan = {"batch_size": 2, "steps": 2, "noise_multiplier": 1.0, "method": "loop"}
        return hushgrad.PrivateTrainer(
            model, optimizer, torch.ones(4, 3, 4), lambda m, x: m(x).sum((1, 2)), **plan
        )

    saved, loaded = trainer(saves_torchs_layers), trainer(not saves_torchs_layers)
    saved.step()
    saved.save(tmp_path / "run")
    loaded.load(tmp_path / "run")
    first, second = (json.loads(run.report().json())["weights_sha256"] for run in (saved, loaded))
    assert first == second is not None


def test_torchs_keys_remain_where_no_checkpoint_of_opacus_has_others():
    assert list(DPLSTM(2, 2).state_dict()) == list(nn.LSTM(2, 2).state_dict())
    model = Sequences(None, "attention", fixed=True)
    assert list(ModuleValidator.fix(model).state_dict()) == list(model.state_dict())


@pytest.mark.parametrize(
    ("norm", "shape"),
    [(nn.BatchNorm1d, (4,)), (nn.BatchNorm1d, (32,)), (nn.SyncBatchNorm, (16,)), (nn.BatchNorm2d, (8, 1, 1))],
)
def test_a_fixed_batch_norm_passes_its_input_on(norm, shape):
    width = shape[0]
    layers = nn.Linear(3, width), nn.Unflatten(1, shape), norm(width), nn.Flatten(), nn.Linear(width, 1)
    model, items = ModuleValidator.fix(nn.Sequential(*layers).double()), torch.randn(6, 3).double()
    hidden = model[0](items)
    torch.testing.assert_close(model[:4](items), nn.functional.layer_norm(hidden, [width]))
    assert_exact(model, list(items), lambda model, x: model(x).square().mean())


def test_a_fixed_batch_norm_over_positions_is_opacuss():
    x, layer = torch.randn(2, 8, 5), nn.BatchNorm1d(8)
    theirs = part(THEIRS, "validators.ModuleValidator").fix(layer)
    assert torch.equal(torch.jit.script(ModuleValidator.fix(layer))(x), theirs(x))
    with pytest.warns(UserWarning, match="Give num_groups=1"):
        ModuleValidator.fix(nn.BatchNorm1d(64))


def test_heads_that_opacus_joins_in_another_order_are_warned_of():
    ours, theirs = (
        nn.Sequential(part(library, "layers.DPMultiheadAttention")(4, 2, batch_first=True))
        for library in (OURS, THEIRS)
    )
    with warnings.catch_warnings(action="error"):
        ours.load_state_dict(ours.state_dict())
    with pytest.warns(UserWarning, match="joins the heads of '0' in another order"):
        ours.load_state_dict(theirs.state_dict())
    x = torch.randn(3, 5, 4)
    assert not torch.allclose(ours[0](x, x, x)[0], theirs[0](x, x, x)[0], atol=1e-3)
