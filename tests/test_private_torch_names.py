"""Every private name of torch's that trainkit relies on. On a new torch, these tests say which have gone."""

import ast
import inspect
import pkgutil
import re
import sys

import pytest
import torch

import trainkit as tk
from tests.conftest import ROOT
from trainkit.run.machine import NEWEST_TESTED_TORCH, untested_torch

# Each owner's private members.
TORCH = {
    "torch": "_C _dynamo _log_softmax _prims_common _softmax",
    "torch:Tensor": "_backward_hooks _is_view _make_wrapper_subclass",
    "torch:UntypedStorage": "_cdata",
    "torch:TypedStorage": "_untyped_storage",
    "torch:autocast": "_enabled",
    "torch:_C": """_AutoDispatchBelowAutograd _ExcludeDispatchKeyGuard _ForceDispatchKeyGuard _TorchDispatchModeKey
        _current_autograd_node _current_graph_task_id _disabled_torch_function_impl
        _dispatch_get_registrations_for_dispatch_key _dispatch_tls_is_dispatch_key_excluded
        _dispatch_tls_local_exclude_set _dispatch_tls_local_include_set _distributed_c10d _get_accelerator
        _set_deterministic_algorithms _set_deterministic_fill_uninitialized_memory
        _get_cudnn_enabled _get_dispatch_mode _len_torch_function_stack _swap_tensor_impl""",
    "torch._ops:OpOverload": "_op_dk _schema",
    "torch.autograd.function": "_SingleLevelFunction",
    "torch.autograd.graph:Node": "_input_metadata",
    "torch.cuda": "_exchange_device _lazy_call _maybe_exchange_device",
    "torch.cuda.memory": "_dump_snapshot _record_memory_history _snapshot",
    "torch.distributed:ProcessGroup": "_allgather_base _reduce_scatter_base",
    "torch.distributed.algorithms.join:Join": "_enable _join_config _joinables",
    "torch.distributed.distributed_c10d": "_get_default_store",
    "torch.distributed.fsdp": "_fully_shard",
    "torch.distributed.fsdp._common_utils": "_fsdp_flattened _fsdp_wrapped_module",
    "torch.distributed.fsdp._fully_shard": "_fsdp_param",
    "torch.distributed.tensor:DTensor": "_local_tensor",
    "torch._dynamo:OptimizedModule": "_orig_mod",
    "torch.jit": "_builtins _state",
    "torch.jit._builtins": "_find_builtin _register_builtin",
    "torch.jit._state": "_enabled",
    "torch.library:Library": "_destroy",
    "torch.overrides": "_get_current_function_mode",
    "torch.nn:Module": "_apply _buffers _call_impl _compiled_call_impl _modules _parameters _wrapped_call_impl",
    "torch.nn:UninitializedParameter": "_allowed_methods",
    "torch.nn.modules.batchnorm": "_BatchNorm _NormBase",
    "torch.nn.modules.module": """_global_backward_hooks _global_backward_pre_hooks _global_forward_hooks
        _global_forward_pre_hooks""",
    "torch.nn.parallel:DistributedDataParallel": """_check_reducer_finalized _ddp_params_and_buffers_to_ignore
        _get_ddp_logging_data _passing_sync_batchnorm_handle _set_static_graph _sync_buffers""",
    "torch.nn.parallel.distributed": "_find_tensors",
    "torch.optim.optimizer": "_global_optimizer_post_hooks _global_optimizer_pre_hooks",
    "torch.testing": "_internal",
    "torch.utils": "_device _python_dispatch _pytree",
    "torch.utils._device": "_device_constructors",
    "torch.utils._python_dispatch": "_disable_current_modes",
    "torch.nn.modules.conv": "_ConvNd",
    "torch.utils.data._utils.fetch": "_MapDatasetFetcher",
    "torch.utils.data": "_DatasetKind _utils",
    "torch.utils.data:DataLoader": "_index_sampler _iterator",
    "torch.utils.data._utils.pin_memory": "_pin_memory_loop",
    "torch.utils.data.dataloader": "_BaseDataLoaderIter",
    "torch.utils.data.dataloader:_BaseDataLoaderIter": "_sampler_iter",
    "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter": "_shutdown_workers",
    "torch:ops.aten": """_adaptive_avg_pool2d _addmm_activation _amp_foreach_non_finite_check_and_unscale_
        _cdist_backward _ctc_loss _embedding_bag_backward _embedding_bag_dense_backward _euclidean_dist _fused_rms_norm
        _fused_rms_norm_backward _grouped_mm _index_put_impl_ _local_scalar_dense _log_softmax
        _log_softmax_backward_data _pack_padded_sequence _safe_softmax _scaled_dot_product_attention_math
        _scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward
        _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward _softmax
        _softmax_backward_data _thnn_fused_gru_cell _thnn_fused_gru_cell_backward _thnn_fused_lstm_cell
        _thnn_fused_lstm_cell_backward_impl _to_copy _trilinear _unsafe_view""",
}
ONLY_IN_CUDA_BUILDS = "_cuda_clearCublasWorkspaces _cuda_hasPrimaryContext _cuda_isInBadFork"  # of torch._C
PREFIXES = "_foreach_ _saved_"  # of operators, and of an autograd node's attributes
# Python's, Lightning's, other libraries' and the endings of words.
NOT_TORCHS = """_growth_tracker
    _abc_impl _base_executable _winapi _tracking_service _clear _config _current_frames _exit
    _extra_reducers _feed
    _fields _getframe _initializing _io _replace _ResourceSharer _run_exitfuncs _serve _shutdown _target _thread
    _AcceleratorConnector _batches_ahead _call_children_scripts _Connector _FabricModule _run_stage _save_checkpoint
    _should_check_val_fx _SubprocessScriptLauncher _TrainingEpochLoop _do_sync _pylab_helpers _lru_cache_wrapper
    _bytes _cudnn_enabled _kwargs _like _receive_ _stand_in _trainkit_checkpoint
    _put_in_ddp _FitLoop _inst _rand _file _milestones_met"""
TOUCH_TORCH = ("inject", "run", "gradients", "gpu_memory", "host_memory")


def words_in(node):
    if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls", "super()"):
        return [node.attr]
    if isinstance(node, ast.Import | ast.ImportFrom):
        return re.findall(r"\w+", ast.unparse(node))
    if isinstance(node, ast.Constant) and isinstance(node.value, str) and re.fullmatch(r"[\w.]+", node.value):
        return node.value.split(".")
    return []


def private_names_in(source):
    """Attributes, imports and strings that name something private."""
    return {word for node in ast.walk(ast.parse(source)) for word in words_in(node) if re.match("_[a-zA-Z]", word)}


def is_there(owner, name):
    """An instance's attribute shows only in the source, and a submodule only once it is imported."""
    if hasattr(owner, name) or name in (found.name for found in pkgutil.iter_modules(vars(owner).get("__path__", []))):
        return True
    try:
        return re.search(rf"[.\"]{name}\b", inspect.getsource(owner)) is not None
    except (OSError, TypeError):
        return False


@pytest.mark.quick
def test_the_list_is_what_the_package_uses():
    assert private_names_in("from a._b import _c; x._d(self._own); wrap(x, 'y._e')") == {"_b", "_c", "_d", "_e"}
    sources = [file.read_text("utf-8") for name in TOUCH_TORCH for file in (ROOT / "trainkit" / name).rglob("*.py")]
    used = set().union(*map(private_names_in, sources))
    own = set(re.findall(r"^(?:def |class )?(_\w+)", "\n".join(sources), re.MULTILINE))
    listed = set(" ".join([*TORCH.values(), ONLY_IN_CUDA_BUILDS, PREFIXES]).split())
    assert used - own - listed - set(NOT_TORCHS.split()) == set(), "add these to TORCH or NOT_TORCHS"
    assert listed - used == set(), "these are no longer used"


@pytest.mark.skipif(torch.__version__ < "2.13", reason="the package does without those that an older torch lacks")
def test_this_torch_has_them_all():
    members = [(owner, name) for owner, names in TORCH.items() for name in names.split()]
    members += [("torch:_C", name) for name in ONLY_IN_CUDA_BUILDS.split() if torch.version.cuda]
    assert not is_there(torch.nn.Module, "_never_there")
    assert [(owner, name) for owner, name in members if not is_there(pkgutil.resolve_name(owner), name)] == []


@pytest.mark.quick
def test_only_a_later_minor_release_counts_as_untested():
    major, minor = NEWEST_TESTED_TORCH
    assert not any(map(untested_torch, ["", "2.2.0", "2.9.1+cpu", f"{major}.{minor}.9+cu130"]))
    assert all(map(untested_torch, [f"{major}.{minor + 1}.0a0+git1f2e", f"{major + 1}.0.0"]))
    assert f"torch=={major}.{minor}." in (ROOT / ".ci" / "run").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("verb", ["check", "fit", "watch"])
def test_a_report_says_that_the_jobs_torch_is_newer_than_any_tested(verb, tmp_path, monkeypatch):
    monkeypatch.setattr("trainkit.run.machine.NEWEST_TESTED_TORCH", (2, 1))
    (tmp_path / "train.py").write_text("import torch\nraise KeyError('lr')\n")
    # With a flag of Python's own, it runs as a command, in which only the observer sees the version.
    report = getattr(tk, verb)(command=[sys.executable, "-B", str(tmp_path / "train.py")]).wait()
    assert f"torch {torch.__version__} is newer than" in " ".join(str(report).split())
