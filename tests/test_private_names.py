"""The private names of torch and Hydra that the package uses: why each is needed, and what it must do."""

import ast
import ctypes
import inspect
import re
import sys
import warnings
import weakref
from copy import copy
from pathlib import Path

import pytest
import torch
from torch import nn

import shardtrain

CHECKS = {}


def relies_on(*names):
    def register(test):
        CHECKS.update(dict.fromkeys(names, test))
        return test

    return register


def private_names():
    """Those that the source imports or reads, and does not define itself."""
    files = Path(shardtrain.__file__).parent.rglob("*.py")
    # These are Python's own.
    used, defined = set(), {"_asdict", "_fields", "_replace", "_thread", "_current_frames", "_run_exitfuncs"}
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_bytes()))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            used.update(".".join([getattr(node, "module", ""), *(a.name for a in node.names)]).split("."))
        elif isinstance(node, ast.Attribute):
            is_ours = isinstance(node.ctx, ast.Store) and getattr(node.value, "id", None) == "self"
            (defined if is_ours else used).add(node.attr)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
    return {name for name in used - defined if re.match(r"_[^_]", name)}


def test_every_private_name_has_a_reason_and_a_check_here():
    assert private_names() - CHECKS.keys() == set()
    assert all(check.__doc__ for check in CHECKS.values())


@relies_on("_pytree")
def test_trees_of_tensors():
    """Batches and blocks' outputs nest tensors in any container, and transformers registers its own here."""
    from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

    doubled = tree_map_only(torch.Tensor, lambda x: 2 * x, {"a": [torch.ones(())], "b": ("text",)})
    assert tree_leaves(doubled) == [2, "text"] and tree_map(str, (1, 2)) == ("1", "2")


@relies_on("_non_persistent_buffers_set")
def test_which_buffers_are_saved():
    """`state_dict` would say so too, but it touches every parameter, which ZeRO-3 has freed."""
    module = nn.Module()
    module.register_buffer("saved", torch.ones(1))
    module.register_buffer("passing", torch.ones(1), persistent=False)
    assert module._non_persistent_buffers_set == {"passing"}


@relies_on("_modules")
def test_a_shallow_copy_of_a_module_can_have_other_children():
    """A stage replaces children in a copy. `add_module` would write into the table that both share."""
    module = nn.Sequential(nn.ReLU())
    twin = copy(module)
    twin._modules = {"0": nn.Tanh()}
    assert [type(each[0]) for each in (module, twin)] == [nn.ReLU, nn.Tanh]


@relies_on("_forward_pre_hooks", "_forward_hooks")
def test_a_modules_hooks_can_be_counted():
    """The planner traces one of several like blocks, and a block with another hook is not like them."""
    module = nn.Module()
    module.register_forward_hook(print)
    assert (len(module._forward_pre_hooks), len(module._forward_hooks)) == (0, 1)


@relies_on("_apply_gate")
def test_transformers_experts_gate_in_a_method_of_their_own():
    """It is the only step between their two grouped products that the fused SwiGLU can replace."""
    from transformers.integrations import moe

    assert "self._apply_gate(" in inspect.getsource(moe.grouped_mm_experts_forward)


@relies_on("_DropoutNd", "_BatchNorm")
def test_families_of_layers():
    """`verify` must find every kind of dropout and batch norm, and these are their only common bases."""
    assert issubclass(nn.FeatureAlphaDropout, nn.modules.dropout._DropoutNd)
    assert issubclass(nn.SyncBatchNorm, nn.modules.batchnorm._BatchNorm)


@relies_on("_version")
def test_in_place_edits_are_counted():
    """Nothing else shows, without reading it, that a tensor has been edited."""
    x = torch.ones(1)
    before = x._version
    assert x.view(1).add_(1)._version == x._version == before + 1


@relies_on("_execution_engine")
def test_a_callback_runs_when_backward_ends():
    """A user's own `loss.backward()` gives no other sign that it is over. DDP and FSDP use the same."""
    x, seen = torch.ones((), requires_grad=True), []
    engine = torch.autograd.Variable._execution_engine
    x.register_hook(lambda _: engine.queue_callback(lambda: seen.append(x.grad.item())))
    (3 * x).backward()
    assert seen == [3]


@relies_on("_clip_grads_with_norm_")
def test_torchs_clip_ends_in_a_function_that_can_be_replaced(monkeypatch):
    """It is the only way to notice a `clip_grad_norm_` that was imported by name before our optimizer."""
    seen, parameter = [], nn.Parameter(torch.ones(1))
    monkeypatch.setattr(nn.utils.clip_grad, "_clip_grads_with_norm_", lambda given, *_: seen.extend(given))
    nn.utils.clip_grad_norm_([parameter], 1.0)
    assert seen == [parameter]


@relies_on("_opt_called")
@pytest.mark.filterwarnings("error")
def test_schedulers_learn_of_a_fused_update():
    """The fused update does not call `step`, and torch's schedulers would warn of the wrong order."""
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer._opt_called = True
    schedule.step()


@relies_on("_optimizer_step_pre_hooks", "_global_optimizer_pre_hooks")
@relies_on("_optimizer_step_post_hooks", "_global_optimizer_post_hooks")
@pytest.mark.parametrize("when", ["pre", "post"])
def test_step_hooks_can_be_seen(when):
    """An optimizer with hooks must run its own `step`, and torch has no way to ask whether it has any."""
    module, optimizer = sys.modules["torch.optim.optimizer"], torch.optim.SGD([nn.Parameter(torch.ones(1))])
    with getattr(optimizer, f"register_step_{when}_hook")(print):
        assert print in getattr(optimizer, f"_optimizer_step_{when}_hooks").values()
    with getattr(module, f"register_optimizer_step_{when}_hook")(print):
        assert print in getattr(module, f"_global_optimizer_{when}_hooks").values()


@relies_on("_swap_data_ptr_")
@pytest.mark.skipif(torch.__version__ < "2.13", reason="older releases resize the storage instead")
def test_a_storage_can_take_other_memory():
    """Gathered weights reuse pooled memory while autograd's saved views keep their storage."""
    x, other = torch.zeros(2), torch.ones(2)
    view = x[1:]
    x.untyped_storage()._swap_data_ptr_(other.untyped_storage())
    assert view == 1


@relies_on("_swap_tensor_impl")
def test_a_parameter_can_leave_the_meta_device_as_itself():
    """`torch.utils.swap_tensors` refuses a tensor with a weak reference, as each weight of an RNN has."""
    parameter = nn.Parameter(torch.empty(2, device="meta"))
    parameter.note, reference = "kept", weakref.ref(parameter)
    torch._C._swap_tensor_impl(parameter, nn.Parameter(torch.ones(2)))
    parameter.sum().backward()
    assert reference() is parameter and parameter.note == "kept" and parameter.grad.tolist() == [1, 1]


@relies_on("_scoped_library")
def test_kernels_can_be_replaced_for_a_while():
    """A public Library is undone only when it is collected, and ours must end with the block."""
    with warnings.catch_warnings(action="ignore"), torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("cosh", torch.neg, "CPU")
        assert torch.zeros(1).cosh() == 0
    assert torch.zeros(1).cosh() == 1


@relies_on("_python_dispatch", "_local_scalar_dense")
def test_a_dispatch_mode_sees_reads_of_values():
    """The planner counts every allocation, those of backward too, and answers reads of meta tensors."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Answering(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func is torch.ops.aten._local_scalar_dense.default

    flag = torch.empty((), dtype=torch.bool, device="meta")
    with Answering():
        assert flag.item() is True


@relies_on("_scaled_dot_product_attention_math", "_scaled_dot_product_flash_attention_for_cpu")
def test_attention_kernels_can_be_named():
    """On the meta device torch never picks the fused kernel, whose memory the planner must count."""
    q, aten = torch.randn(1, 1, 3, 4), torch.ops.aten
    expected = nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)
    torch.testing.assert_close(aten._scaled_dot_product_attention_math(q, q, q, None, 0.0, True)[0], expected)
    fused = aten._scaled_dot_product_flash_attention_for_cpu(q, q, q, 0.0, True, attn_mask=None)
    torch.testing.assert_close(fused[0], expected)


@relies_on("_autograd", "_profiler_enabled")
def test_the_profiler_says_whether_it_runs():
    """`record_function` costs microseconds even when nothing records, and a step has many phases."""
    with torch.autograd.profiler.profile():
        assert torch._C._autograd._profiler_enabled()
    assert not torch._C._autograd._profiler_enabled()


@relies_on("_C")
def test_the_thread_pool_and_the_subclass_switch():
    """The C++ kernels run on torch's own threads, and a guarded parameter must be able to read itself."""

    class Guarded(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_):
            raise AssertionError

    assert hasattr(ctypes.CDLL(torch._C.__file__), "torch_parallel_for")
    guarded = torch.ones(2).as_subclass(Guarded)
    with torch._C.DisableTorchFunctionSubclass():
        assert guarded.sum() == 2


@relies_on("_flash_attention_forward", "_efficient_attention_forward")
def test_variable_length_attention():
    """The public `varlen_attn` has no dropout and no fp32, and nested tensors read their lengths back."""
    extent = ["Optional[Tensor]", "Optional[Tensor]"]
    flash = torch.ops.aten._flash_attention_forward.default._schema.arguments
    assert [str(a.type) for a in flash[3:10]] == [*extent, "int", "int", "float", "bool", "bool"]
    assert {"scale", "window_size_left", "window_size_right"} <= {a.name for a in flash}
    efficient = torch.ops.aten._efficient_attention_forward.default._schema.arguments
    assert " ".join(a.name for a in efficient[3:12]) == (
        "bias cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k dropout_p custom_mask_type "
        "compute_log_sumexp scale"
    )


@relies_on("_attn_implementation")
def test_the_name_of_a_transformers_models_attention():
    """Nothing public says which one a model chose. Ours must not reach an exported config.json."""
    from transformers import Qwen2Config

    config = Qwen2Config()
    config._attn_implementation = "ours"
    assert config._attn_implementation == "ours" and "ours" not in config.to_json_string()


@relies_on("_weight_conversions")
def test_transformers_reverses_only_the_conversions_that_it_is_given():
    """An export must undo just the renamings that its original needed, and no argument can name them."""
    from transformers.core_model_loading import WeightRenaming, revert_weight_conversion

    model = nn.Module()
    model.config, model._weight_conversions = None, [WeightRenaming("stored", "held")]
    assert list(revert_weight_conversion(model, {"held.weight": torch.ones(1)})) == ["stored.weight"]


@relies_on("_internal")
def test_hydras_callbacks():
    """Only this class builds the context that Hydra's jobs and sweepers take. See cli/test_hydra.py too.

    Every test that composes a config also checks the private call that starts Hydra.
    """
    from hydra._internal.callbacks import Callbacks

    events = "run_start", "run_end", "multirun_start", "multirun_end", "job_start", "job_end"
    assert all(callable(getattr(Callbacks(None), f"on_{event}")) for event in events)


@relies_on("_registry")
def test_the_list_of_finalizers():
    """Python has no other way to those that torch has registered for its operators."""
    library = torch.library.Library("shardtrain_test", "DEF")
    assert any(finalizer.peek()[0] is library for finalizer in list(weakref.finalize._registry))


def test_the_methods_of_a_pipeline_stage_that_ours_overrides():
    """torch offers no hook between a schedule and a stage's passes, and does not document these."""
    from torch.distributed.pipelining import PipelineStage

    for name, first in {
        "forward_one_chunk": ["fwd_chunk_id"],
        "backward_one_chunk": ["bwd_chunk_id"],
        "forward_maybe_with_nosync": ["args"],
        "backward_maybe_with_nosync": ["backward_type", "bwd_kwargs"],
    }.items():
        assert list(inspect.signature(getattr(PipelineStage, name)).parameters)[1 : 1 + len(first)] == first


@relies_on("_init_weights", "_keys_to_ignore_on_load_missing", "_keys_to_ignore_on_load_unexpected")
def test_transformers_rules_for_first_weights():
    """Its public ways to draw or load weights all need the whole model in memory."""
    from transformers import PreTrainedModel

    assert list(inspect.signature(PreTrainedModel._init_weights).parameters) == ["self", "module"]
    assert not PreTrainedModel._keys_to_ignore_on_load_missing
    assert not PreTrainedModel._keys_to_ignore_on_load_unexpected
