"""`ModuleValidator`'s tables hold its own checks and replacements, and `fix` logs what it replaces."""

import logging

import pytest
import torch
from torch import nn

from hushgrad import HushgradError
from hushgrad.opacus import layers
from hushgrad.opacus.validators import (
    IllegalModuleConfigurationError,
    ModuleValidator,
    ShouldReplaceModuleError,
    register_module_fixer,
    register_module_validator,
)

from .programs import THEIRS, part, weights

BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm


def test_the_tables_have_the_classes_that_opacus_has():
    theirs = part(THEIRS, "validators.ModuleValidator")
    assert ModuleValidator.VALIDATORS.keys() == theirs.VALIDATORS.keys()
    assert ModuleValidator.FIXERS.keys() == theirs.FIXERS.keys()


@pytest.mark.parametrize("kind", BATCH_NORMS)
def test_the_entries_for_a_batch_norm(kind):
    validate, fix = ModuleValidator.VALIDATORS[kind], ModuleValidator.FIXERS[kind]
    assert list(map(type, validate(kind(8)))) == [ShouldReplaceModuleError]
    assert len(ModuleValidator.validate(kind(8))) == 1 and validate(kind(8).eval()) == []
    assert isinstance(fix(kind(8)), nn.GroupNorm) and fix(kind(8), num_groups=2).num_groups == 2
    with pytest.raises(HushgradError, match="Give one of them"):
        fix(kind(8), num_groups=2, replace_bn_with_in=True)


@pytest.mark.parametrize("kind", [nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d])
def test_the_entries_for_an_instance_norm(kind):
    validate, fix = ModuleValidator.VALIDATORS[kind], ModuleValidator.FIXERS[kind]
    fixed = fix(layer := kind(4, affine=True, track_running_stats=True))
    assert list(map(type, validate(layer))) == [IllegalModuleConfigurationError]
    assert validate(fixed) == [] and not list(fixed.buffers()) and fix(fixed) is fixed


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.MultiheadAttention])
def test_the_entries_for_a_layer_that_trains_as_it_is(kind):
    fixed = ModuleValidator.FIXERS[kind](layer := kind(4, 2))
    assert type(layer) is kind and ModuleValidator.VALIDATORS[kind](layer) == []
    assert type(fixed) is getattr(layers, f"DP{kind.__name__}") and torch.equal(
        weights(fixed), weights(layer)
    )


def test_your_entries_build_on_the_built_in_ones():
    class Own(ModuleValidator):
        VALIDATORS, FIXERS = dict(ModuleValidator.VALIDATORS), dict(ModuleValidator.FIXERS)

    built_in = Own.FIXERS[nn.BatchNorm2d]
    register_module_validator(nn.BatchNorm2d, Own)(lambda layer: [])
    register_module_fixer(nn.BatchNorm2d, Own)(lambda layer, groups: built_in(layer, num_groups=groups))
    assert not Own.is_valid(nn.BatchNorm2d(8)) and Own.fix(nn.BatchNorm2d(8), groups=2).num_groups == 2


def test_fix_logs_each_replacement_once(caplog):
    shared, tracking = nn.BatchNorm2d(64), nn.InstanceNorm2d(4, track_running_stats=True)
    model = nn.Sequential(
        nn.Sequential(nn.GRU(2, 2)), tracking, nn.InstanceNorm2d(4), nn.Tanh(), shared, shared
    )
    with caplog.at_level(logging.INFO, "hushgrad"):
        fixed = ModuleValidator.fix(ModuleValidator.fix(model))
    assert fixed[4] is fixed[5] and [record.levelno for record in caplog.records] == [logging.INFO] * 3
    norm, statistics, recurrent = caplog.messages
    assert "'5', a BatchNorm2d(64" in norm and "with a GroupNorm(32, 64" in norm
    assert statistics.index("'1'") < statistics.index("stats=True") < statistics.index("stats=False")
    assert recurrent == "Replaced sub_module '0.0', a GRU(2, 2), with a DPGRU(2, 2)."
