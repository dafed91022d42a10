"""`accelerator.prepare` on either side of `make_private` gives the weights and the ledger of a plain loop."""

import os
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration, DistributedType, PartialState
from accelerate.data_loader import prepare_data_loader
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import DistributedDataParallelKwargs
from opacus_front.programs import Custom, class_loss, private, task, weights
from support.paths import paths
from support.ranks import results_of, run_cases, run_ranks
from torch.utils.data import DataLoader

from hushgrad import HushgradError
from hushgrad.opacus import PrivacyEngine
from hushgrad.opacus.utils.batch_memory_manager import wrap_data_loader

ORDERS = "prepare first", "prepare last"
pytestmark = pytest.mark.filterwarnings("error:The optimizer('s state does not say| has a state but)")
HISTORY = [(1.0, 1 / 3, 6)]


@pytest.fixture(autouse=True)
def _forgotten():
    forget()
    yield
    forget()


def forget():
    AcceleratorState._reset_state(True)
    GradientState._reset_state()


class Run:
    """The expected batch size is 4 over all processes."""

    def __init__(self, order, is_slow=False, batch_size=4, loading=None, **options):
        forget()
        self.accelerator = Accelerator(
            cpu=True, dataloader_config=DataLoaderConfiguration(**loading or {}), **options
        )
        self.engine, (self.model, items) = PrivacyEngine(), task("mlp")
        model = (
            Custom(lambda layers, x: layers["all"](torch.from_numpy(x.numpy())), all=self.model).float()
            if is_slow
            else self.model
        )
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
        parts = model, optimizer, DataLoader(items, batch_size, shuffle=True)
        model, optimizer, loader = self.accelerator.prepare(*parts) if order == "prepare first" else parts
        self.parts = private(
            model,
            optimizer=optimizer,
            loader=loader,
            engine=self.engine,
            noise_multiplier=1.0,
            noise_generator=torch.Generator().manual_seed(3),
        )
        self.optimizer = self.parts[1]
        if order == "prepare last":
            self.parts = self.accelerator.prepare(*self.parts)

    def train(self, epochs=2, loader=None):
        model, optimizer, private_loader = self.parts
        for batch in (batch for _ in range(epochs) for batch in loader or private_loader):
            with self.accelerator.accumulate(model):
                self.accelerator.backward(class_loss(model, batch))
                optimizer.step()
                optimizer.zero_grad()
        return weights(self.model), self.engine.accountant.history, paths(self.optimizer).cause is not None


def resumed(order, folder, **options):
    (first := Run(order, **options)).train(1)
    first.accelerator.save_state(folder)
    first.accelerator.wait_for_everyone()
    (second := Run(order, **options)).accelerator.load_state(folder)
    return second.train(1)


def in_parts(order):
    run = Run(order)
    return run.train(
        loader=wrap_data_loader(data_loader=run.parts[2], max_batch_size=1, optimizer=run.parts[1])
    )


@pytest.mark.parametrize("order", ORDERS)
def test_one_process(order, tmp_path):
    expected = Run(None).train()[0]
    for found, *rest in (Run(order).train(), resumed(order, tmp_path), in_parts(order)):
        torch.testing.assert_close(found, expected)
        assert rest == [HISTORY, False]
    found, *rest = Run(order, mixed_precision="bf16").train()
    assert 0 < (found - expected).abs().max() < 0.01 and rest == [HISTORY, False]


@pytest.mark.parametrize("order", ORDERS)
def test_a_prepared_loader_moves_its_batches(order):
    run = Run(order)
    PartialState().device = torch.device("meta")
    with torch.no_grad():
        assert next(iter(run.parts[2]))[0].is_meta


def test_only_prepare_makes_a_loader_a_prepared_one():
    run = Run(None)
    loader = run.accelerator.prepare_data_loader(run.parts[2])
    PartialState().device = torch.device("meta")
    with torch.no_grad():
        assert loader is run.parts[2] and not next(iter(loader))[0].is_meta
        assert next(iter(run.accelerator.prepare(loader)))[0].is_meta


@pytest.mark.parametrize("order", ORDERS)
def test_accumulation_is_refused(order):
    with pytest.raises(HushgradError, match=r"gradient_accumulation_steps=2.*BatchMemoryManager"):
        Run(order, gradient_accumulation_steps=2).train()


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("kind", ["DEEPSPEED", "FSDP", "MEGATRON_LM", "XLA"])
def test_a_backend_that_takes_over_the_gradients_is_refused(order, kind):
    """None of them starts on a CPU, so only the Accelerator's state is set."""
    run = Run(order)
    PartialState().distributed_type = DistributedType[kind]
    with pytest.raises(HushgradError, match=f"Under {kind}, Accelerate takes over"):
        next(iter(run.parts[2]))


@pytest.mark.parametrize("how", ["skipped", "resharded"])
def test_a_loader_that_accelerate_has_rebuilt_is_never_charged(how):
    run = Run("prepare last")
    before, loader = weights(run.model), run.parts[2]
    resharded = partial(prepare_data_loader, num_processes=2, process_index=0, even_batches=False)
    with pytest.raises(HushgradError, match=r"no new batch.*rebuilt from it"):
        run.train(
            loader=run.accelerator.skip_first_batches(loader, 1) if how == "skipped" else resharded(loader)
        )
    assert run.engine.accountant.history == [] and torch.equal(weights(run.model), before)


def on_each_rank(folder):
    rank = str(dist.get_rank())
    os.environ.update(
        RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1"
    )
    warnings.filterwarnings("error", ".*trains alone")

    def slow():
        with pytest.warns(UserWarning, match="one at a time"):
            return Run("prepare last", is_slow=True).train()

    def without_the_loader():
        run = Run(None)
        run.parts = *run.accelerator.prepare(*run.parts[:2]), run.parts[2]
        with (
            pytest.warns(UserWarning, match="trains alone"),
            pytest.raises(HushgradError, match="the loader too"),
        ):
            run.train()

    def without_reducing():
        with pytest.raises(HushgradError, match="static_graph=True"):
            Run("prepare last", kwargs_handlers=[DistributedDataParallelKwargs(static_graph=True)]).train()

    first = partial(Run, "prepare first", batch_size=2)
    return run_cases(
        {
            "first": lambda: first().train(),
            "split": lambda: first(batch_size=4, loading={"split_batches": True}).train(),
            "dispatched": lambda: first(
                loading={"dispatch_batches": True, "use_seedable_sampler": True}
            ).train(),
            "last": lambda: Run("prepare last").train(),
            "in parts": lambda: in_parts("prepare last"),
            "slow": slow,
            "resumed first": lambda: resumed("prepare first", folder / "first", batch_size=2),
            "resumed last": lambda: resumed("prepare last", folder / "last"),
            "without the loader": without_the_loader,
            "without reducing": without_reducing,
        }
    )


@pytest.mark.heavy
def test_two_processes_give_the_weights_of_one(tmp_path):
    outcomes, expected = run_ranks(on_each_rank, 2, tmp_path, timeout=200), Run(None).train()[0]
    for name in outcomes[0]:
        first, second = results_of(outcomes, name)
        if not name.startswith("without"):
            torch.testing.assert_close(first[0], expected, msg=name)
            assert torch.equal(first[0], second[0]) and first[1:] == second[1:] == (HISTORY, name == "slow")
