import gc
import itertools
import os
import random
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
import torch

os.environ.setdefault("HF_HUB_OFFLINE", "1")  # importing bitsandbytes would ask the Hub for a kernel
# Without a GPU, Triton's interpreter runs the kernels. It is chosen when Triton is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime.interpreter import interpreter_builder

    # Half its time would go into checks for overflow, whose results only its debug mode reads.
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)


def pytest_addoption(parser):
    parser.addoption("--heavy", action="store_true", help="also run the tests marked heavy")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Deselect, so that a skip in the summary always means something."""
    cases = defaultdict(itertools.count)
    for item in items:
        mark = not item.get_closest_marker("cuda") and item.get_closest_marker("quick_every")
        if mark and next(cases[item.path, item.originalname]) % mark.args[0]:
            item.add_marker(pytest.mark.heavy)
    wanted = {"heavy": config.getoption("--heavy"), "cuda": torch.cuda.is_available()}
    left_out = {
        item for item in items if not all(wanted.get(mark.name, True) for mark in item.iter_markers())
    }
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(autouse=True, scope="module")
def _no_notes_at_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True, scope="module")
def _small_heap():
    """Hide the imported libraries' millions of objects from the collector. Each Opacus loop would scan them."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)


@pytest.fixture
def without_inductor(monkeypatch):
    """Graphs are traced as ever, and then run as they are."""
    monkeypatch.setattr("hushgrad._per_example.compiled.capture.inductor", lambda graph, *_: graph)


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.cuda)])
def triton_backend(request):
    """Norms and sums go through the Triton kernels. It gives their device, and the count of their launches."""
    if request.param == "interpreter" and torch.cuda.is_available():
        pytest.skip("the kernels run on the GPU")
    from support.triton_backend import triton_backend

    with triton_backend("cuda" if request.param == "cuda" else "cpu") as backend:
        yield backend
