"""The manual's recipe for TorchRec. No build of that installs beside every torch, so it is no part of `dev`."""

import re
from pathlib import Path

import pytest
import torch
from support import oracle
from support.paths import pass_sizes


@pytest.mark.parametrize("is_jagged", [False, True])
def test_the_recipe_is_exact(is_jagged, monkeypatch):
    torchrec = pytest.importorskip("torchrec")
    page, names = (Path(__file__).parents[2] / "docs/recipes.md").read_text("utf-8"), {}
    exec(re.search(r"<!-- not run -->\n```python\n(.*?)```", page, re.DOTALL)[1], names)
    model, loss_fn, items, collate_fn = map(names.get, ("model", "loss_fn", "items", "collate_fn"))

    def jagged(model, ids, lengths):
        features = torchrec.KeyedJaggedTensor.from_lengths_sync(
            names["FEATURES"], torch.cat(ids), torch.cat(lengths)
        )
        return model.head(model.bags(features).values())[:, 0]

    gradients = oracle.example_gradients(model, loss_fn, items[:36], collate_fn)
    if is_jagged:
        monkeypatch.setattr(type(model), "forward", jagged)
    bound, sizes = oracle.splitting_bound(gradients), pass_sizes(monkeypatch)
    found = oracle.private_sum(model, loss_fn, items[:36], bound, collate_fn=collate_fn)
    oracle.assert_close(found, oracle.clipped_sum(gradients, bound), 1e-5)
    assert sizes == ([3] * 12 if is_jagged else [36])
