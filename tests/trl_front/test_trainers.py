"""hushgrad.trl against a float64 loop over TRL's own loss for each example alone."""

import copy
import json
import random

import datasets
import peft
import pytest
import torch
import trl
from support import chats, oracle
from support.paths import fused_heads, paths

import hushgrad
import hushgrad.trl
from hushgrad.trl import _losses

pytestmark = pytest.mark.usefixtures("offline")
RNG = random.Random(0)
SAID = [[chats.words(RNG) for _ in range(4)] for _ in range(6)]
PEOPLE = ["ann", "bo", "ann", "cy", "ann", "bo"]
FORMS = {
    "text": lambda a, b, c, d: {"text": f"{a} {b}"},
    "chat": lambda a, b, c, d: {"messages": chats.turns(a, b, c, d)},
    "completion": lambda a, b, c, d: {"prompt": a, "completion": f" {b}"},
    "pairs": lambda a, b, c, d: {"prompt": a, "chosen": f" good {b}", "rejected": f" bad {c}"},
    "chat pairs": lambda a, b, c, d: {"chosen": chats.turns(a, f"good {b}"), "rejected": chats.turns(a, c)},
}


@pytest.fixture
def offline(monkeypatch):
    """TRL's own trainers, which are the reference here, would report their use to the Hub."""
    monkeypatch.setattr("trl.trainer.base_trainer.send_telemetry", lambda *_, **__: None)


def data(form):
    return datasets.Dataset.from_list(
        [FORMS[form](*s) | {"who": who} for s, who in zip(SAID, PEOPLE, strict=True)]
    )


def lora():
    return peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules="all-linear", init_lora_weights=False)


def build(library, folder, form, settings=(), adapter=None, rows=None, **options):
    is_dpo, model = "pairs" in form, chats.llama().double()
    usual = {"use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True, "max_steps": 1}
    config = (trl.DPOConfig if is_dpo else trl.SFTConfig)(str(folder), **usual | dict(settings))
    if adapter == "given":
        model = peft.get_peft_model(model, lora())
    elif adapter:
        options["peft_config"] = lora()
    elif is_dpo:
        options["ref_model"] = chats.llama(1).double()
    kind = library.DPOTrainer if is_dpo else library.SFTTrainer
    rows = data(form) if rows is None else rows
    trainer = kind(model, args=config, train_dataset=rows, processing_class=chats.tokenizer(), **options)
    for name, parameter in trainer.model.named_parameters():
        parameter.data = parameter.data.double() * (1.5 if ".default." in name else 1)
    return trainer


def gradients_alone(stock):
    found, model = [], stock.model.train()
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    for row in stock.train_dataset:
        loss = stock.compute_loss(model, stock.data_collator([row]))
        found.append(dict(zip(trained, torch.autograd.grad(loss, list(trained.values())), strict=True)))
    return found


def assert_step(folder, form, gradients, settings, adapter, **options):
    bound, size = oracle.splitting_bound(gradients), len(gradients)
    whole = {
        "per_device_train_batch_size": size,
        "optim": "sgd",
        "learning_rate": size,
        "max_grad_norm": bound,
    }
    trainer = build(hushgrad.trl, folder, form, whole | settings, adapter, noise_multiplier=0.0, **options)
    before = copy.deepcopy(trainer.model.state_dict())
    trainer.train()
    moved = {
        name: before[name] - parameter.detach()
        for name, parameter in trainer.model.named_parameters()
        if parameter.requires_grad
    }
    oracle.assert_close(moved, oracle.clipped_sum(gradients, bound), 2e-5)  # TRL's head works in fp32
    assert paths(trainer).looped == 0
    return trainer


def heavy(*case):
    return pytest.param(*case, marks=pytest.mark.heavy)


@pytest.mark.parametrize(
    ("form", "settings", "adapter"),
    [
        ("chat", {"assistant_only_loss": True}, "new"),
        ("completion", {"loss_type": "dft"}, None),
        ("pairs", {}, None),
        ("chat pairs", {"loss_type": ["ipo", "sft"], "ld_alpha": 0.5, "use_weighting": True}, "new"),
        heavy("text", {}, None),
        heavy("chat", {"label_smoothing_factor": 0.1}, None),
        heavy("pairs", {}, "given"),
        heavy("pairs", {"precompute_ref_log_probs": True}, None),
        heavy("pairs", {"loss_type": list(_losses.PAIR_LOSSES), "label_smoothing": 0.2}, None),
    ],
)
def test_a_step_equals_the_loop_over_trls_loss(tmp_path, form, settings, adapter, monkeypatch):
    gradients, heads = (
        gradients_alone(build(trl, tmp_path, form, settings, adapter)),
        fused_heads(monkeypatch),
    )
    assert paths(assert_step(tmp_path, form, gradients, settings, adapter)).independence == "proved"
    assert bool(heads) != ("use_weighting" in settings)


def test_every_preference_loss_equals_trls(tmp_path):
    stock = build(trl, tmp_path, "pairs", {"label_smoothing": 0.2})
    rows, model = list(stock.train_dataset)[:2], stock.model
    divergences = ["forward_kl", "js_divergence", "alpha_divergence"]
    cases = [(kind, "reverse_kl") for kind in _losses.PAIR_LOSSES] + [
        ("sigmoid", name) for name in divergences
    ]
    for kind, divergence in cases:
        stock.loss_types = stock.args.loss_type = [kind]
        stock.f_divergence_type = stock.args.f_divergence_type = divergence
        found = _losses.preference(
            stock.args,
            _losses.TokenLosses(True),
            stock.ref_model,
            model,
            _losses.paired(stock.data_collator, rows),
        )
        wanted = [stock.compute_loss(model, stock.data_collator([row])).item() for row in rows]
        assert found.tolist() == pytest.approx(wanted, rel=1e-4, abs=1e-6), (kind, divergence)


@pytest.mark.parametrize(("form", "way"), [("completion", "dataset"), ("pairs", "column")])
def test_a_person_is_clipped_once(tmp_path, form, way):
    rows = gradients_alone(build(trl, tmp_path, form))
    groups = [
        [row for row, who in zip(rows, PEOPLE, strict=True) if who == person]
        for person in sorted(set(PEOPLE))
    ]
    people = [
        {name: sum(row[name] for row in rows_of_one) / len(rows_of_one) for name in rows_of_one[0]}
        for rows_of_one in groups
    ]
    if way == "column":
        trainer = assert_step(tmp_path, form, people, {}, None, person_column="who")
    else:
        given = hushgrad.PerPerson(data(form).to_list(), PEOPLE, max_rows=3)
        trainer = assert_step(tmp_path, form, people, {"shuffle_dataset": True}, None, rows=given)
    report = json.loads(trainer.report().json())
    assert (report["unit"], report["dataset_size"]) == ("person", 3)


def test_a_run_logs_nothing_of_its_data_and_resumes(tmp_path):
    settings = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, "logging_steps": 1, "bf16": True}
    settings |= {"per_device_train_batch_size": 3, "learning_rate": 0.1}
    options = {
        "noise_multiplier": 2.0,
        "noise_seed": 1,
        "eval_dataset": datasets.Dataset.from_list([{"messages": chats.turns("good", "bad")}] * 2),
    }
    whole, resumed = (build(hushgrad.trl, tmp_path, "chat", settings, "new", **options) for _ in range(2))
    whole.train()
    whole.predict(whole.train_dataset)
    resumed.train(str(tmp_path / "checkpoint-1"))
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict())
    logged = {name for entry in whole.state.log_history for name in entry}
    assert logged == {"epoch", "step", "epsilon", "delta", "learning_rate", "max_norm", "noise_multiplier"}
    assert whole.evaluate()["eval_entropy"] == pytest.approx(resumed.evaluate()["eval_entropy"])
    assert "# Privacy report" in (tmp_path / "README.md").read_text("utf-8")


def test_a_reference_that_follows_the_model_resumes_too(tmp_path):
    settings = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, "per_device_train_batch_size": 6}
    settings |= {"sync_ref_model": True, "ref_model_sync_steps": 1, "learning_rate": 0.1}
    whole, resumed = (
        build(hushgrad.trl, tmp_path, "pairs", settings, noise_multiplier=0.0, noise_seed=1) for _ in range(2)
    )
    whole.train()
    resumed.train(str(tmp_path / "checkpoint-1"))
    for name in ("model", "ref_model"):
        torch.testing.assert_close(getattr(resumed, name).state_dict(), getattr(whole, name).state_dict())


@pytest.mark.parametrize(
    ("form", "settings", "cause"),
    [
        ("text", {"packing": True}, "packing=True.*shifts the others between packs"),
        ("text", {"padding_free": True}, "padding_free=True.*one sequence"),
        ("pairs", {"padding_free": True}, "padding_free=True"),
        ("pairs", {"loss_type": "aot"}, "'aot' sorts the batch"),
        ("pairs", {"activation_offloading": True}, "activation_offloading"),
        ("text", {"neftune_noise_alpha": 5.0}, "neftune_noise_alpha"),
    ],
)
def test_settings_that_break_the_guarantee_are_refused(tmp_path, form, settings, cause):
    with pytest.raises(hushgrad.HushgradError, match=cause):
        build(hushgrad.trl, tmp_path, form, settings, epsilon=1.0)


def test_what_trl_would_hide_is_refused_or_named(tmp_path):
    rows = data("completion")
    with pytest.raises(hushgrad.HushgradError, match="eval_dataset is train_dataset"):
        build(hushgrad.trl, tmp_path, "completion", rows=rows, eval_dataset=rows, epsilon=1.0)
    with pytest.warns(UserWarning, match=r"TRL dropped \d of 6 rows"):
        build(hushgrad.trl, tmp_path, "completion", {"max_length": 4}, epsilon=1.0)

    class Own(hushgrad.trl.DPOTrainer):
        def _compute_loss(self, *given):
            return 2 * super()._compute_loss(*given)

    with pytest.raises(hushgrad.HushgradError, match="_compute_loss is overridden"):
        build(type("Library", (), {"DPOTrainer": Own}), tmp_path, "pairs", epsilon=1.0)
