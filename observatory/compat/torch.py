"""Every private name of torch that Observatory uses, and every difference between torch's releases."""

import contextlib
import inspect
import json
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules import module as _module_globals
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import Optimizer, _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _foreach_utils, _python_dispatch, _pytree

from observatory.core.patching import temporarily

Hooks = dict[int, Callable[..., Any]]  # by their handles' ids, in the order in which they run

pytree = _pytree
TorchDispatchMode = _python_dispatch.TorchDispatchMode

# Tensors

# Counts in-place writes, except those through `.data`. Unlike `getattr`, it runs no `__getattr__` of a subclass.
version_of: Callable[[torch.Tensor], int] = vars(torch._C.TensorBase)["_version"].__get__

CAST_OPERATOR = torch.ops.aten._to_copy.default  # as a dispatch mode sees `to()`, and autocast's casts


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    """The values of a sparse COO tensor, which need not be coalesced."""
    return tensor._values()


def local_shard(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a DTensor, outside autograd. Any other tensor is returned as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def shares_storage(tensor: torch.Tensor) -> bool:
    """Whether another live tensor views the same memory."""
    own_uses = 2  # the tensor's, and that of the storage object through which we ask
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > own_uses


def without_subclass_overrides() -> contextlib.AbstractContextManager[object]:
    """Turns off the `__torch_function__` of tensor subclasses."""
    disabled: contextlib.AbstractContextManager[object] = torch._C.DisableTorchFunctionSubclass()
    return disabled


def foreach_norm(
    tensors: Sequence[torch.Tensor], order: float = 2, dtype: torch.dtype | None = None
) -> list[torch.Tensor]:
    """The norm of each tensor, by the kernel that `clip_grad_norm_` uses."""
    return list(torch._foreach_norm(list(tensors), order, dtype=dtype))


def foreach_copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def foreach_order(tensors: list[torch.Tensor]) -> list[int]:
    """The indices of the tensors in the order in which torch visits them, grouped by device and dtype."""
    lists: Any = [tensors]
    groups = _foreach_utils._group_tensors_by_device_and_dtype(lists, with_indices=True)
    return [index for _, indices in groups.values() for index in indices]


def has_foreach_kernels(device: torch.device) -> bool:
    """Whether an optimizer on this device updates all weights at once by default."""
    return device.type in _foreach_utils._get_foreach_kernels_supported_devices()


def parse_to(*args: Any, **kwargs: Any) -> tuple[torch.device | None, torch.dtype | None, torch.memory_format | None]:
    """The device, dtype and memory format that `Module.to(*args, **kwargs)` asks for."""
    device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    return device, dtype, memory_format


# Modules

# Methods of a module that can be hooked on the instance.
MODULE_CALL = "_call_impl"  # runs the module's hooks and `forward`
MODULE_COMPILED_CALL = "_compiled_call_impl"  # takes its place after `module.compile()`
MODULE_APPLY = "_apply"  # under `to()`, `cpu()`, `half()` and their like
# Before, torch.compile traces the instance's hook but guards on the class's method, and raises.
CAN_COMPILE_HOOKED_CALL = torch.__version__ >= "2.12"

BatchNorm = nn.modules.batchnorm._BatchNorm
Convolution = nn.modules.conv._ConvNd


def buffer_table(module: nn.Module) -> dict[str, torch.Tensor | None]:
    """The module's own buffers. A write to it runs no hook. TorchScript's has only `[]`, `in` and `items()`."""
    return module._buffers


def parameter_table(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """As `buffer_table`, for its own parameters."""
    return module._parameters


def child_table(module: nn.Module) -> dict[str, nn.Module | None]:
    """As `buffer_table`, for its direct submodules."""
    return module._modules


def is_persistent(module: nn.Module, buffer_name: str) -> bool:
    """Whether that buffer is in the module's `state_dict()`."""
    return buffer_name not in module._non_persistent_buffers_set


def forward_hooks(module: nn.Module) -> Hooks:
    return module._forward_hooks


def backward_hooks(module: nn.Module) -> tuple[Hooks, Hooks]:
    """Those that run before the module's backward pass, and those after it."""
    return module._backward_pre_hooks, module._backward_hooks


def comm_hooks(module: nn.Module) -> list[object]:
    """Those from DDP's `register_comm_hook`. Any other module has none."""
    return [hook for hook, _ in vars(module).get("_comm_hooks", ())]


def global_backward_hooks() -> tuple[Hooks, Hooks]:
    """As `backward_hooks`, for those that are registered for all modules."""
    return _module_globals._global_backward_pre_hooks, _module_globals._global_backward_hooks


# torch.compile


def uncompiled(model: Any) -> Any:
    """The module inside `torch.compile(module)`. Anything else is returned as it is."""
    return getattr(model, "_orig_mod", model)


def is_compiled_in_place(module: nn.Module) -> bool:
    """Whether `module.compile()` was called."""
    return module._compiled_call_impl is not None


def is_compiled(model: nn.Module) -> bool:
    """Whether the model or any module in it is compiled, in either way."""
    return any(uncompiled(module) is not module or is_compiled_in_place(module) for module in model.modules())


def is_graph_break(error: BaseException) -> bool:
    """Whether `torch.compile(fullgraph=True)` raised this for code that it cannot trace."""
    errors = sys.modules.get("torch._dynamo.exc")  # importing it takes seconds
    return errors is not None and isinstance(error, errors.Unsupported)


# Autograd

DDP_SINK_NODE = "_DDPSinkBackward"  # the name of the node through which DDP passes all of a model's outputs


def gradient_hooks(tensor: torch.Tensor) -> Hooks:
    """Those from `register_hook`."""
    return tensor._backward_hooks or {}


def post_accumulate_hooks(tensor: torch.Tensor) -> Hooks:
    """Those from `register_post_accumulate_grad_hook`."""
    return tensor._post_accumulate_grad_hooks or {}


def saved_value(node: Any, name: str, default: Any = None) -> Any:
    """What a node of the graph has saved for backward, such as "alpha", "reduction" or "self_sym_sizes"."""
    return getattr(node, f"_saved_{name}", default)


def is_saved_by_hook(node: Any, name: str) -> bool:
    """Whether a saved-tensor hook has packed that value. Reading it would then run the unpack hook."""
    raw = getattr(node, f"_raw_saved_{name}", None)
    return raw is not None and bool(raw.unpack_hook)


def output_shape(node: Any, index: int) -> Sequence[int]:
    """The shape of one output of the forward operation that this node stands for."""
    shape: Sequence[int] = node._input_metadata[index].shape
    return shape


def active_saved_tensors_hooks() -> tuple[Any, Any] | None:
    """The innermost pair of pack and unpack hooks, which is the only one that runs."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def is_in_backward() -> bool:
    """Whether this thread is running a backward pass."""
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass: runs the callback when that has computed all gradients."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


# Optimizers

# In the traceback of an error from `clip_grad_norm_`, these show that no gradient has been scaled yet.
TOTAL_NORM_FUNCTIONS = frozenset(("_get_total_norm", "get_total_norm"))


def step_hooks(optimizer: object) -> tuple[Hooks, Hooks]:
    """The optimizer's own hooks: those before its step, and those after it. A wrapper may have none."""
    return getattr(optimizer, "_optimizer_step_pre_hooks", {}), getattr(optimizer, "_optimizer_step_post_hooks", {})


def global_step_hooks() -> tuple[Hooks, Hooks]:
    """As `step_hooks`, for those that are registered for all optimizers."""
    return _global_optimizer_pre_hooks, _global_optimizer_post_hooks


def without_step_hooks(optimizer: Optimizer) -> contextlib.AbstractContextManager[None]:
    return temporarily(optimizer, _optimizer_step_pre_hooks={}, _optimizer_step_post_hooks={})


def init_state(optimizer: Optimizer) -> None:
    """Allocates the state of each weight that has a gradient, as one of torch's optimizers would in its step."""
    if init_group := getattr(optimizer, "_init_group", None):
        lists = len(inspect.signature(init_group).parameters) - 1  # which it fills for the step
        with torch.no_grad():
            for group in optimizer.param_groups:
                init_group(group, *([] for _ in range(lists)))


def forget_unscaling(scaler: Any) -> None:
    """Lets a `GradScaler` unscale again in the same step, after the gradients were dropped."""
    scaler._per_optimizer_states.clear()


# Devices


def custom_backend_name() -> str:
    """The device type of an out-of-tree back end, such as "npu"."""
    return torch._C._get_privateuse1_backend_name()


def allocator_stats(index: int) -> dict[str, Any]:
    """The accelerator's nested memory statistics. The public calls flatten and sort some hundred of them."""
    return torch._C._accelerator_getDeviceStats(index) if torch._C._accelerator_isAllocatorInitialized() else {}


def empty_cache(device: torch.device) -> None:
    if device.type == "mps":  # torch.accelerator's call raises there in torch 2.11 and 2.12
        torch.get_device_module(device).empty_cache()
        return
    with torch.accelerator.device_index(device.index):  # or CUDA creates a context on the current device
        torch.accelerator.empty_cache()


# Data

DATALOADER_ITERATOR = "_get_iterator"  # the method that makes the iterator, draws its seed and starts the workers

# torch.distributed

# Methods of DistributedDataParallel that can be hooked on the instance.
DDP_PRE_FORWARD = "_pre_forward"
DDP_SYNC_BUFFERS = "_sync_buffers"


def has_rebuilt_buckets(wrapper: DistributedDataParallel) -> bool:
    return wrapper._has_rebuilt_buckets


def reset_reducer(wrapper: DistributedDataParallel) -> None:
    """Makes DDP forget a backward pass that did not finish. It then builds its buckets anew."""
    wrapper.reducer._reset_state()


def default_store() -> Any:
    """The key-value store of the default process group."""
    return dist.distributed_c10d._get_default_store()


def collectives_begun() -> int:
    """By this rank, in the default process group."""
    group: Any = dist.group.WORLD
    return int(group._get_sequence_number_for_group())


def collectives_in_flight() -> int:
    """By torch's flight recorder. With that turned off, there seem to be none."""
    try:
        entries = json.loads(vars(torch._C._distributed_c10d)["_dump_fr_trace_json"]())["entries"]
    except (KeyError, RuntimeError, ValueError):
        return 0
    return sum(entry.get("retired") is False for entry in entries)
