"""A small program for each of Opacus 1.6's examples and tutorials, which uses what that one uses.

`test_lightning.py` has the one for Lightning, `test_ranks.py` those for DDP and FSDP2, and `test_paths.py` the loader
and the accountant that the tutorial on advanced features builds by hand.
"""

import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hushgrad.opacus.grad_sample.functorch import make_functional
from hushgrad.opacus.validators.errors import ShouldReplaceModuleError
from hushgrad.opacus.validators.utils import register_module_fixer
from opacus_front.programs import Custom, assert_exact, double_task, epoch, private, task, weights
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset, random_split
from tqdm import tqdm

from hushgrad import FallbackWarning, HushgradError
from hushgrad.opacus import GradSampleModule, PrivacyEngine
from hushgrad.opacus.grad_sample import register_grad_sampler
from hushgrad.opacus.layers import DPGRU, DPLSTM, DPRNN
from hushgrad.opacus.optimizers import DPOptimizer
from hushgrad.opacus.utils.batch_memory_manager import BatchMemoryManager
from hushgrad.opacus.validators import ModuleValidator, register_module_validator


@pytest.mark.parametrize("clipping", ["flat", "per_layer"])
def test_mnist_and_cifar10(clipping, tmp_path):
    (model, images), engine = task("cnn"), PrivacyEngine(secure_mode=True)
    count, before = len(list(model.parameters())), weights(model)
    model, optimizer, loader = engine.make_private(
        module=model,
        optimizer=torch.optim.RMSprop(model.parameters(), lr=0.01),
        data_loader=DataLoader(images, batch_size=6, generator=None),
        noise_multiplier=1.0,
        max_grad_norm=[1 / np.sqrt(count)] * count if clipping == "per_layer" else 1.0,
        clipping=clipping,
        grad_sample_mode="hooks",
    )
    accuracies = []
    for number in range(2):
        optimizer.param_groups[0]["lr"] = 0.005 * (1 + np.cos(number))
        for x, y in tqdm(loader, disable=True):
            logits = model.train()(x.to("cpu"))
            loss = nn.CrossEntropyLoss()(logits, y.to("cpu"))
            accuracies.append((logits.detach().numpy().argmax(1) == y.numpy()).mean())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            assert model.eval()(images.tensors[0]).isfinite().all()
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "run.tar")
    assert engine.accountant.history == [(1.0, 0.5, 4)] and len(accuracies) == 4
    assert model.fallback_reason is None and (weights(model) != before).all()


def test_cifar10_with_gradients_of_its_own_is_refused():
    for attempt in (lambda: private(grad_sample_mode="no_op"), lambda: make_functional(nn.Linear(1, 1))):
        with pytest.raises(HushgradError, match="could not prove that each holds one example alone"):
            attempt()


def test_imdb_the_vision_benchmark_and_llama_on_fixed_batches_are_refused():
    with pytest.raises(HushgradError, match="ε holds for Poisson samples"):
        private(poisson_sampling=False)


def padded(items):
    return pad_sequence([ids for ids, _ in items], batch_first=True), torch.tensor([y for _, y in items])


def classify(model, batch):
    return F.cross_entropy(model(batch[0]).reshape(-1, 2), batch[1])


NAMES = [(torch.arange(1, 1 + length), length % 2) for length in (2, 7, 3, 5, 4)]


def test_imdb_on_poisson_samples():
    def forward(layers, ids):
        return layers["head"](layers["pool"](layers["embed"](ids).transpose(1, 2)).squeeze())

    model = Custom(forward, embed=nn.Embedding(8, 3), pool=nn.AdaptiveAvgPool1d(1), head=nn.Linear(3, 2))
    with pytest.warns(FallbackWarning):  # its mean reads the padding
        assert_exact(model, NAMES, classify, collate_fn=padded)


@pytest.mark.parametrize("kind", [DPLSTM, DPGRU, DPRNN])
def test_the_classifier_of_names(kind):
    def forward(layers, ids, hidden=None):
        return layers["head"](layers["rnn"](layers["embed"](ids), hidden)[0][:, -1])

    rnn = kind(3, 2, num_layers=1, bidirectional=True, batch_first=True)
    model = Custom(forward, embed=nn.Embedding(8, 3), rnn=rnn, head=nn.Linear(4, 2))
    with pytest.warns(FallbackWarning):  # its last position is padding
        assert_exact(model, random_split(NAMES, [4, 1])[0], classify, collate_fn=padded)


def test_dcgan():
    layers = nn.Conv2d(1, 4, 2), nn.GroupNorm(2, 4), nn.LeakyReLU(0.2, inplace=True), nn.Conv2d(4, 1, 3)
    critic, maker = nn.Sequential(*layers, nn.Sigmoid(), nn.Flatten(0)), nn.ConvTranspose2d(3, 1, 4)
    twins, real, codes = copy.deepcopy((critic, maker)), torch.randn(6, 1, 4, 4), torch.randn(2, 6, 3, 1, 1)
    front = private(critic, TensorDataset(real), max_grad_norm=1e3, engine=(engine := PrivacyEngine()))
    plain = twins[0], torch.optim.SGD(twins[0].parameters(), lr=0.1), [[real]]
    for (judge, optimizer, loader), artist in ((front, maker), (plain, twins[1])):
        other, criterion = torch.optim.SGD(artist.parameters(), lr=0.1), nn.BCELoss()
        for code in codes:
            for (x,) in loader:
                optimizer.zero_grad(set_to_none=True)
                ones, fake = torch.full((x.size(0),), 1.0), artist(code[: x.size(0)])
                on_real = judge(x)
                (criterion(on_real, ones) + criterion(judge(fake.detach()), 1 - ones)).backward()
                optimizer.step()
                assert 0 < on_real.mean().item() < 1
                other.zero_grad()
                criterion(judge(fake), ones).backward()
                other.step()
    torch.testing.assert_close([weights(critic), weights(maker)], list(map(weights, twins)))
    assert engine.accountant.history == [(0.0, 1.0, 2)] and front[0].fallback_reason is None


def test_tensor_parallelism_is_refused():
    with pytest.raises(ImportError, match=r"tensor parallelism.*FSDP2Wrapper"):
        from hushgrad.opacus.grad_sample import GradSampleModuleFastGradientClippingTP  # noqa: F401
    with pytest.raises(HushgradError, match="cannot bound its norm"):
        private(grad_sample_mode="ghost_tp")


def test_the_image_classifier():
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(36, 3))
    assert list(map(type, ModuleValidator.validate(model, strict=False))) == [ShouldReplaceModuleError]
    model, engine = ModuleValidator.fix(model), PrivacyEngine()
    model, optimizer, loader = engine.make_private_with_epsilon(
        module=model,
        optimizer=torch.optim.RMSprop(model.parameters()),
        data_loader=DataLoader(task("cnn")[1], batch_size=12),
        epochs=2,
        target_epsilon=5.0,
        target_delta=1e-3,
        max_grad_norm=1.2,
    )
    for _ in range(2):
        with BatchMemoryManager(data_loader=loader, max_physical_batch_size=5, optimizer=optimizer) as parts:
            epoch(model, optimizer, parts)
    assert 4.9 < engine.get_epsilon(1e-3) <= 5 and model.fallback_reason is None


@pytest.mark.parametrize("mode", ["hooks", "ghost", pytest.param("lora", marks=pytest.mark.heavy)])
def test_the_text_classifier(mode):
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = BertConfig(vocab_size=8, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)
    model = BertForSequenceClassification(config).double()
    model.bert.embeddings.requires_grad_(False)
    if mode == "lora":
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False))

    def loss_fn(model, batch, criterion=None):
        loss, logits = model(batch[0], attention_mask=batch[0] > 0, labels=batch[1])[:2]
        return criterion(logits, batch[1]) if criterion else loss

    items = [(F.pad(ids, (0, 7 - len(ids))), label) for ids, label in NAMES]
    assert_exact(
        model, items, loss_fn, tolerance=1e-6, grad_sample_mode="ghost" if mode == "ghost" else "hooks"
    )


def test_the_guide_to_samplers():
    with pytest.warns(UserWarning, match="sampler for Linear is never called"):
        assert register_grad_sampler(nn.Linear)(math.nan) is math.nan
    model, items = double_task("mlp")
    wrapped = GradSampleModule(model, strict=False)
    with pytest.warns(UserWarning, match="sets no grad_sample.*could not prove"):
        assert_exact(wrapped, items, lambda model, batch: model(batch[0]).square().mean())


def test_the_guide_to_validators(monkeypatch):
    for table in ("VALIDATORS", "FIXERS"):
        monkeypatch.setattr(ModuleValidator, table, {})
    register_module_validator(nn.PReLU)(lambda layer: [ShouldReplaceModuleError("No slopes here.")])
    register_module_fixer([nn.PReLU, nn.BatchNorm1d])(lambda layer, slope: nn.LeakyReLU(slope))
    model = nn.Sequential(nn.Linear(4, 3), nn.PReLU(), nn.BatchNorm1d(3))
    with pytest.raises(HushgradError, match="No slopes here"):
        private(model, task("mlp")[1])
    fixed = ModuleValidator.fix_and_validate(model, slope=0.3)
    assert [layer.negative_slope for layer in fixed[1:]] == [0.3, 0.3] and not ModuleValidator.is_valid(model)


def test_an_optimizer_by_hand_as_in_the_advanced_features_is_refused():
    class OtherNoise(DPOptimizer):
        def add_noise(self):
            pass

    plain = torch.optim.SGD(nn.Linear(1, 1).parameters())
    for kind in (DPOptimizer, OtherNoise):
        with pytest.raises(HushgradError, match=r"one fresh Poisson sample.*make_private"):
            kind(optimizer=plain, noise_multiplier=1.0, max_grad_norm=1.0, expected_batch_size=4)


def test_the_mode_without_a_wrapper():
    (model, items), engine = task("mlp"), PrivacyEngine()
    keys, before = list(model.state_dict()), weights(model)
    hooks, optimizer, loader = private(model, items, engine=engine, wrap_model=False, noise_multiplier=1.0)
    epoch(model.to("cpu"), optimizer, loader)
    assert isinstance(model, nn.Sequential) and list(model.state_dict()) == keys
    hooks.cleanup()
    assert type(model) is nn.Sequential and (weights(model) != before).all()
    assert engine.accountant.history == [(1.0, 1.0, 1)]
