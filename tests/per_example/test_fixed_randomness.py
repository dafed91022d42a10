"""What is held fixed on a GPU. The operators are the GPU's own, and a recorder stands in for their kernels."""

import subprocess
import sys

import pytest
import torch
from support.modules import Net, floats, wavy_loss
from support.oracle import assert_step_is_exact, full_batch_trainer
from support.paths import paths
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from hushgrad._per_example.guards.fixed_randomness import FixedRandomness, probing
from hushgrad._torch.precision import allows_tf32
from hushgrad._torch.private import fp32_precision

aten = torch.ops.aten


class Recorder:
    """Looks like `operator`, and notes what it is called with."""

    def __init__(self, operator):
        self._schema, self.tags = operator._schema, operator.tags

    def __call__(self, *args, **given):
        self.given = given
        self.precisions = {fp32_precision("cuda", operation) for operation in ("matmul", "conv", "rnn")}


def seen_by_the_kernel(operator, **given):
    recorder = Recorder(operator)
    FixedRandomness().__torch_dispatch__(recorder, (), (), given)
    return recorder


ATTENTION = [
    f"_scaled_dot_product_{kind}_attention{half}"
    for kind in ("flash", "efficient", "cudnn")
    for half in ("", "_backward")
]


@pytest.mark.parametrize(
    ("name", "rate"),
    [
        *((name, "dropout_p") for name in ATTENTION),
        ("_cudnn_rnn", "dropout"),
        ("_cudnn_rnn_backward", "dropout"),
    ],
)
def test_dropout_is_held_in_both_directions(name, rate):
    assert seen_by_the_kernel(getattr(aten, name).default, **{rate: 0.3}).given[rate] == 0


def test_cudnns_dropout_state_is_still_made_at_a_rate_above_zero():
    assert seen_by_the_kernel(aten._cudnn_init_dropout_state.default, dropout=0.3).given["dropout"] == 0.3


@pytest.mark.parametrize("name", ["mm", "baddbmm", "convolution", "convolution_backward", "_cudnn_rnn"])
def test_tf32_is_off(name):
    with torch.backends.flags(fp32_precision="tf32"):
        assert seen_by_the_kernel(getattr(aten, name).default).precisions == {"ieee"}
        with probing(nn.Linear(1, 1)):
            assert not allows_tf32("conv")
        assert allows_tf32("conv") and allows_tf32("matmul")


def test_a_model_may_read_the_older_flags_while_it_is_probed():
    model = Net(lambda m, x: m.a(x) * torch.backends.cudnn.allow_tf32, a=nn.Linear(3, 3)).double()
    assert_step_is_exact(model, wavy_loss, floats(3))


SETTINGS = """
import itertools, os, torch
from hushgrad._torch.precision import _SETTINGS, exact_fp32
from hushgrad._torch.private import fp32_precision, set_fp32_precision

def behaviour():
    seen = [[fp32_precision(*setting) for setting in _SETTINGS]]
    for parent, value in itertools.product([_SETTINGS[0], _SETTINGS[1], _SETTINGS[5]], ["ieee", "tf32", "none"]):
        set_fp32_precision(*parent, value)
        seen.append([fp32_precision(*setting) for setting in _SETTINGS])
    return seen

for chosen in itertools.product([None, "tf32"], repeat=4):
    for visited in (False, True):
        if os.fork() == 0:  # a default cannot be set again, so each case gets fresh flags
            for setting, value in zip([*_SETTINGS[:3], _SETTINGS[6]], chosen):
                if value:
                    set_fp32_precision(*setting, value)
            if visited:
                with exact_fp32():
                    assert {fp32_precision(*setting) for setting in _SETTINGS} == {"ieee"}
            print(behaviour(), flush=True)
            os._exit(0)
        os.wait()
"""


def test_an_inherited_precision_stays_inherited_and_an_explicit_one_explicit():
    lines = subprocess.run(
        [sys.executable, "-c", SETTINGS], capture_output=True, check=True
    ).stdout.splitlines()
    assert len(lines) == 32 and lines[::2] == lines[1::2] and len(set(lines)) > 4


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["flash attention", "lstm"])
def test_dropout_on_a_gpu_raises_no_false_alarm(kind):
    def attend(m, x):
        heads = m.a(x)[:, None]
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return nn.functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.3)

    if kind == "lstm":
        model, dtype = (
            Net(lambda m, x: m.a(x)[0], a=nn.LSTM(16, 16, 2, batch_first=True, dropout=0.3)),
            torch.float32,
        )
    else:
        model, dtype = Net(attend, a=nn.Linear(16, 16)), torch.bfloat16
    trainer = full_batch_trainer(model.to("cuda", dtype), wavy_loss, floats(8, 16, dtype=dtype))
    trainer.step()
    assert paths(trainer).looped == 0
