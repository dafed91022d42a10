"""The wheel, unpacked outside the checkout and run with no extra in reach."""

import json
import os
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

from hushgrad._core import extras

ROOT = Path(__file__).parents[1]
PROGRAM = """
import json, sys

for name in ("transformers", "accelerate", "peft", "datasets", "matplotlib", "triton", "sklearn", "pandas", "opacus"):
    sys.modules[name] = None
import hushgrad

found = {"file": hushgrad.__file__, "eager": sorted({"torch", "numpy", "numba", "dp_accounting"} & set(sys.modules))}
import torch

model, points = torch.nn.Linear(2, 1, bias=False), torch.randn(2000, 2)
trainer = hushgrad.PrivateTrainer(
    model,
    hushgrad.FusedAdam(model.parameters(), lr=0.1, betas=(0.5, 0.99)),
    torch.utils.data.TensorDataset(points, points @ torch.tensor([1.0, -1.0])),
    lambda model, batch: (model(batch[0])[:, 0] - batch[1]).square(),
    batch_size=500,
    steps=40,
    noise_multiplier=2.0,
    seed=0,
)
trainer.fit()
trainer.save("run")
trainer.load("run")
found |= {"weights": model.weight[0].tolist(), "epsilon": trainer.report().epsilon, "hints": []}
for feature in (lambda: hushgrad.hf, lambda: trainer.report().plot("run.png")):
    try:
        feature()
    except hushgrad.HushgradError as error:
        found["hints"].append(str(error))
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


@pytest.fixture(scope="module")
def found(site, tmp_path_factory):
    # Root may write to any folder, so a file stands wherever a cache folder would go.
    for package in site.rglob("__init__.py"):
        (package.parent / "__pycache__").touch()
    home = str(site / "hushgrad/py.typed")
    unwritable = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), home)
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM],
        cwd=tmp_path_factory.mktemp("elsewhere"),
        env=os.environ | unwritable | {"PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_wheel_holds_the_package_its_licence_and_the_command(site):
    def files(folder):
        return {
            path.relative_to(folder) for pattern in ("*.py", "py.typed") for path in folder.rglob(pattern)
        }

    assert files(site) == files(ROOT / "src")
    [about] = site.glob("*.dist-info")
    assert (about / "licenses/LICENSE").exists()
    assert "hushgrad = hushgrad._cli:main" in (about / "entry_points.txt").read_text()


def test_the_core_trains_from_a_read_only_install_without_extras(site, found):
    assert Path(found["file"]).is_relative_to(site) and not list(site.rglob("*.nb[ci]"))
    assert found["weights"] == pytest.approx([1, -1], abs=0.2) and 0 < found["epsilon"] < 5


@pytest.mark.heavy
def test_the_commands_run_from_the_wheel(site, tmp_path):
    from support import chats, people

    for part in (chats.llama(), chats.tokenizer()):
        part.save_pretrained(tmp_path / "model")
    (tmp_path / "chats.jsonl").write_text(20 * (json.dumps({"messages": chats.turns("a", "b")}) + "\n"))
    people.write_csv(tmp_path / "table.csv", people.patients(800))
    program = """
import hushgrad._cli as cli
assert cli.main("synthesize --data table.csv --epsilon 8 --epochs 1 --output copy".split()) == 0
assert cli.main("finetune --model model --data chats.jsonl --epsilon 8 --output tuned".split()) == 0
assert cli.main("generate --model tuned --output samples.jsonl".split()) == 0
print(cli.__file__)
"""
    environment = os.environ | {"PYTHONPATH": str(site)}
    out = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=environment, text=True)
    assert Path(out.splitlines()[-1]).is_relative_to(site)
    assert len((tmp_path / "samples.jsonl").read_text("utf-8").splitlines()) == 100


def test_importing_the_package_imports_nothing_heavy(found):
    assert found["eager"] == []


def test_a_missing_extra_names_the_packages_that_it_declares(found):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for extra, packages in extras.PACKAGES.items():
        assert list(packages) == [requirement.partition(";")[0] for requirement in declared[extra]]
    for hint, extra in zip(found["hints"], ("hf", "plot"), strict=True):
        assert hint.endswith("pip install " + " ".join(f'"{package}"' for package in declared[extra]))
