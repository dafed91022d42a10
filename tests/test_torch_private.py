"""A change in one of torch's private names shows here, and not as a puzzling failure elsewhere."""

import ast
import pkgutil
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.ranks import environment
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.fx.experimental.proxy_tensor import make_fx

import hushgrad
from hushgrad._torch import names, private


def test_every_private_name_is_listed():
    tables = (
        names.NAMES,
        names.DISTRIBUTED_NAMES,
        names.COMPILER_NAMES,
        names.VMAP_NAMES,
        names.INSTANCE_NAMES,
    )
    text = " ".join(f"{owner} {members}" for table in tables for owner, members in table.items())
    listed = set(text.replace(".", " ").replace(":", " ").split())
    # Our own, one that may be absent, and those of the FSDP2 of versions that can no longer change.
    listed |= {"_hook", "_module", "_timeout", "_get_fsdp_state", "_state_ctx", "_fsdp_param_group"}
    listed |= {"_training_state", "_root_post_backward_final_callback"}
    for file in ("private.py", "compiler.py"):
        tree = ast.parse(Path(private.__file__).with_name(file).read_text("utf-8"))
        used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        assert {name for name in used if name[0] == "_" and name[1] != "_"} <= listed
    for table in tables[:4]:
        names.require_names(table)


@pytest.mark.parametrize("name", ["torch._chunk_cat", "torch._C._has_storage", "torch.nn.Module._apply"])
def test_a_trainer_refuses_by_name_a_torch_that_lacks_one(name, monkeypatch):
    owner, _, member = name.rpartition(".")
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    monkeypatch.delattr(pkgutil.resolve_name(owner), member)
    with pytest.raises(hushgrad.HushgradError, match=f"relies on {name}, which torch"):
        hushgrad.PrivateTrainer(model, optimizer, [1.0], print, batch_size=1, steps=1, epsilon=1)


def test_a_name_that_is_gone_from_the_start_is_refused_too():
    program = "import torch, hushgrad; del torch._foreach_add_; hushgrad.PrivateTrainer"
    failed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert "HushgradError: hushgrad relies on torch._foreach_add_" in failed.stderr


def test_operators_tell_their_name_and_what_they_write():
    assert private.operator_name(torch.ops.aten.add_.Tensor) == "add_"
    assert private.operator_arguments(torch.ops.aten.add_.Tensor)[:2] == [("self", True), ("other", False)]


def test_hooks_are_seen_while_they_are_in_force():
    parameter = nn.Parameter(torch.ones(1))
    with parameter.register_hook(print):
        assert private.has_gradient_hook(parameter) and not private.has_accumulation_hook(parameter)
    with parameter.register_post_accumulate_grad_hook(print):
        assert private.has_accumulation_hook(parameter) and not private.has_gradient_hook(parameter)


def test_a_write_through_any_view_changes_the_version():
    tensor = torch.zeros(2)
    view = tensor.detach()[:1]
    before = private.version(view)
    tensor.add_(1)
    assert private.version(view) != before


def test_the_table_of_buffers_is_live():
    module, zeros = nn.BatchNorm1d(2), torch.zeros(2)
    private.own_buffers(module)["running_var"] = zeros
    assert module.running_var is zeros


def test_the_table_of_parameters_is_live_and_a_cast_can_be_heard():
    module, heard = nn.Sequential(nn.Linear(1, 1)), []
    hook = private.BeforeConversion(module[0], lambda: heard.append(module[0].weight.dtype))
    module.double()
    hook.remove()
    assert module.half()[0].weight.dtype == torch.float16 and heard == [torch.float32]
    private.own_parameters(module[0])["bias"] = zero = torch.zeros(1)
    assert module[0].bias is zero


def test_an_optimizers_twin_shares_its_state_and_skips_its_hooks():
    parameter, heard = nn.Parameter(torch.ones(1)), []
    parameter.grad = torch.ones(1)
    optimizer = torch.optim.Adam([parameter])
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.register_step_pre_hook(lambda *_: heard.append(1))
    optimizer.register_step_post_hook(lambda *_: heard.append(1))
    private.silent_twin(optimizer).step()
    assert optimizer.state[parameter]["step"] == 1 and not heard


def test_wrappers_are_seen_through():
    inner = nn.Sequential(checkpoint_wrapper(nn.Linear(1, 1, bias=False)))
    compiled = torch.compile(inner, backend="eager")
    assert private.is_compiled(compiled) and private.is_compiled(torch.compile(len, backend="eager"))
    assert not private.is_compiled(inner)
    assert private.uncompiled(compiled) is inner
    assert [private.plain_name(name) for name, _ in compiled.named_parameters()] == ["0.weight"]


def test_interception_can_be_switched_off():
    class Loud(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return "intercepted"

    tensor = torch.ones(1).as_subclass(Loud)
    assert tensor.neg() == "intercepted"
    with private.without_interception():
        assert float(tensor.neg()) == -1


def test_lists_of_tensors_are_copied_added_and_dealt_to_ranks():
    outs, ones = [torch.empty(3), torch.empty(1, 2)], [torch.ones(3), torch.ones(1, 2)]
    private.copy_each(outs, ones)
    private.add_each(outs, ones)
    assert private.rows_by_rank(outs, 2).tolist() == [[2, 2, 2, 2], [2, 0, 0, 0]]


def test_views_and_saved_tensor_hooks_are_seen():
    tensor = torch.ones(4)
    assert private.viewed(tensor.view(2, 2)) is private.viewed(tensor) is tensor
    with torch.autograd.graph.save_on_cpu():
        assert private.has_saved_tensor_hooks()
    assert not private.has_saved_tensor_hooks()


def test_a_modules_members_are_its_parameters_and_children():
    inner = nn.Linear(1, 1, bias=False)
    found = private.members([nn.Sequential(inner), inner])
    assert found == ["0", "weight", "bias", inner, inner.weight, None]


def test_torch_function_can_be_turned_off_for_modes_too():
    class Refusing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, *_):
            raise AssertionError

    with Refusing(), private.without_torch_function():
        assert torch.ones(2).sum() == 2


def test_a_modules_tables_are_known():
    module = nn.Sequential(nn.Linear(1, 1))
    assert {"_parameters", "_buffers", "_forward_hooks"} <= private.MODULE_INTERNALS
    assert private.member_tables([module]) == [{}, {"0": module[0]}]


def test_a_trace_is_noticed_and_its_sizes_have_values():
    def look(x):
        seen.extend([private.is_tracing(), type(x.shape[0]), private.present_value(x.shape[0])])
        return x

    seen = []
    make_fx(look, tracing_mode="symbolic")(torch.ones(5))
    assert seen == [True, torch.SymInt, 5] and not private.is_tracing()


def test_a_process_group_counts_its_collectives_and_tells_its_time_out(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", environment()["GLOO_SOCKET_IFNAME"])
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        group = dist.new_group(timeout=timedelta(hours=3))
        before = private.collectives_issued(group)
        dist.all_reduce(torch.ones(1), group=group)
        assert private.collectives_issued(group) == before + 1
        assert private.chosen_timeout(group) == timedelta(hours=3)
        assert private.chosen_timeout(dist.group.WORLD) is None
    finally:
        dist.destroy_process_group()


def test_a_scalers_pending_scale_and_the_active_ddp():
    parameter, scaler = torch.nn.Parameter(torch.ones(1)), torch.amp.GradScaler("cpu", 8.0)
    optimizer = torch.optim.SGD([parameter])
    scaler.scale(parameter.sum()).backward()
    assert private.pending_scale(scaler, optimizer) == 8
    scaler.unscale_(optimizer)
    assert private.pending_scale(scaler, optimizer) == 1 and private.active_ddp() is None


def test_a_callback_runs_once_the_backward_pass_has_ended():
    leaf, seen = torch.ones((), requires_grad=True), []
    (loss := 3 * leaf).register_hook(
        lambda _: private.after_this_backward_pass(lambda: seen.append(leaf.grad))
    )
    loss.backward()
    assert seen == [3]


def test_a_backward_pass_and_a_functions_forward_are_noticed():
    class Looking(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            heard.append((private.is_in_function(), private.is_in_backward()))
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            heard.append(private.is_in_backward())
            return gradient

    heard = []
    Looking.apply(torch.ones((), requires_grad=True)).backward()
    with torch.no_grad():
        assert heard == [(True, False), True] and not private.is_in_function()


def test_a_subclass_can_be_passed_by():
    class Refusing(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *_):
            raise AssertionError

    x = torch.ones(2)
    with private.without_subclasses():
        twin = private.as_subclass(x, Refusing)
        assert type(twin + 1) is torch.Tensor and not private.is_intercepting()
        assert private.storage_of(twin) is private.storage_of(x) and private.storage_of(x.to_sparse()) is None
    with pytest.raises(AssertionError):
        twin + 1
