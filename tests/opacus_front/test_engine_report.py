"""`PrivacyEngine.report`."""

import json
import pickle

import pytest
import torch
from support.regression import regression_data, regression_model, regression_trainer
from torch.utils.data import DataLoader

from hushgrad import HushgradError
from hushgrad._training import hash_of_model
from hushgrad.opacus import PrivacyEngine


def one_epoch(engine, **budget):
    plain = regression_model()
    model, optimizer, loader = (
        engine.make_private_with_epsilon if "epochs" in budget else engine.make_private
    )(
        module=plain,
        optimizer=torch.optim.SGD(plain.parameters(), lr=0.1),
        data_loader=DataLoader(regression_data(), batch_size=20),
        max_grad_norm=1.5,
        **budget,
    )
    for x, y in loader:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x)[:, 0], y).backward()
        optimizer.step()
    return plain, model


@pytest.mark.parametrize("accountant", ["prv", "rdp"])
def test_it_states_the_engines_epsilon_and_counts_in_a_later_run(accountant, tmp_path):
    engine = PrivacyEngine(accountant=accountant)
    with pytest.raises(HushgradError, match="make_private"):
        engine.report()
    plain, model = one_epoch(engine, target_epsilon=3.0, target_delta=1e-4, epochs=2)
    report = engine.report(module=model)
    content = json.loads(report.json())
    assert report.epsilon == engine.get_epsilon(1e-4) and engine.report(1e-6).epsilon == engine.get_epsilon(
        1e-6
    )
    assert (content["steps"], content["planned_steps"], content["target_epsilon"]) == (2, 4, 3)
    assert content["weights_sha256"] == hash_of_model(plain) and content["bounds"][0]["bound"] == 1.5
    assert pickle.loads(pickle.dumps(engine)).report().epsilon == report.epsilon
    (tmp_path / "report.json").write_text(report.json())
    assert 0 < regression_trainer(earlier=tmp_path / "report.json").epsilon(1e-4) <= report.epsilon
