"""Sends a thread's operators through a Python function, below autograd, without a dispatch mode.

Under any `TorchDispatchMode`, torch takes its paths for tensor subclasses, and some of those round differently: the
gradients of `prod` and `cumprod`, or `svdvals`. A mode also lives on a stack, which the script's `with` blocks share.
Kernels on idle dispatch keys have neither fault. They are switched by a thread-local flag, which autograd passes
on to its own threads.
"""

import atexit
import contextlib
import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch

from observatory.core.isolation import log_fault
from observatory.core.patching import Patches

_C: Any = torch._C
# Keys that torch reserves for extensions. The first lies just above the devices' own kernels. A factory, which takes no
# tensor, goes from `BackendSelect` straight to its device, so the second takes it before that.
_NAMES = "FPGA", "DeferredInit"
_KEYS = [key for name in _NAMES if (key := _C._parse_dispatch_key(name)) is not None]
_KEY_SET = functools.reduce(_C.DispatchKeySet.add, _KEYS, _C.DispatchKeySet(_C.DispatchKey.Undefined))
_PASSED = ("aten::record_stream", "aten::set_", "aten::_local_scalar_dense")  # they allocate nothing
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}

Operator = Any  # an OpOverload


class _Libraries(dict[str, torch.library.Library]):
    def __missing__(self, namespace: str) -> torch.library.Library:
        return self.setdefault(namespace, torch.library.Library(namespace, "IMPL"))


_libraries = _Libraries()
_known: set[str] = set()


def install(kernel: Callable[..., Any]) -> bool:
    """Registers `kernel(name, keys, *args, **kwargs)` for the operators that are new. False if a key is another's.

    It gets torch's own operators and collectives. Any other passes, and what that calls is intercepted in turn.
    It stays, since a thread whose flag is set could run no operator without it. Other threads never reach it.
    """
    if not _libraries:
        if len(_KEYS) < len(_NAMES) or any(map(_is_taken, _KEYS, _NAMES)):
            return False
        from torch._dynamo.eval_frame import skip_code  # slow, but each optimizer has imported it

        skip_code(kernel.__code__)
        for name in _NAMES:  # the kernel is not the fallback: one that is written in Python fails beside fake tensors
            _libraries["_"].fallback(torch.library.fallthrough_kernel, name)
        atexit.register(set_intercepting, False)  # before torch unregisters them
        for_good = Patches(functools.partial(log_fault, "Following a new operator"))
        for_good.wrap_function(torch._ops, "_get_packet", functools.partial(_look_up, kernel))
    for name in set(_C._dispatch_get_all_op_names()) - _known:
        _register(name, kernel)
    for operator, key in itertools.product(torch._ops._higher_order_ops.values(), _KEYS):
        operator.fallthrough(key)  # these are dispatched in Python, which has no fallbacks
    return True


def _is_taken(key: Any, name: str) -> bool:
    return bool(_C._dispatch_has_backend_fallback(key) or _C._dispatch_get_registrations_for_dispatch_key(name))


def _look_up(kernel: Callable[..., Any], call: Callable[..., Any], name: str, *args: Any) -> Any:
    """Python's first use of an operator, which may have been defined in the middle of a step."""
    packet, overloads = call(name, *args)
    for each in {f"{name}.{overload}".rstrip(".") for overload in overloads or ()} - _known:
        _register(each, kernel)
    return packet, overloads


def _register(name: str, kernel: Callable[..., Any]) -> None:
    base, _, overload = name.partition(".")
    try:
        schema = _C._dispatch_find_schema_or_throw(base, overload).schema()
    except RuntimeError:  # a kernel that was registered for no operator
        return
    _known.add(name)
    library: Any = _libraries[name.partition("::")[0]]
    if _is_intercepted(name, schema):
        library.m.impl(name, _key_of(name, schema), functools.partial(kernel, name), True)
    elif not _only_calls_others(name) or _C._dispatch_has_kernel_for_any_dispatch_key(name, _below(_KEYS[0])):
        # Its generic kernel would otherwise serve our key, and hide one for the device, which may yet be added.
        library.m.impl(name, _KEYS[0], torch.library.fallthrough_kernel, False)


def _is_intercepted(name: str, schema: Any) -> bool:
    """No view: a result that Python has seen as a Tensor cannot become a Parameter, as that of `detach` must."""
    if not name.startswith("aten::"):
        return is_collective(name)
    is_view = any(each.alias_info and not each.alias_info.is_write for each in schema.returns)
    return not (schema.name in _PASSED or _only_calls_others(name) or is_view)


def _only_calls_others(name: str) -> bool:
    has_kernel = functools.partial(_C._dispatch_has_kernel_for_dispatch_key, name)
    return bool(has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU"))


def _key_of(name: str, schema: Any) -> Any:
    takes_tensor = any("Tensor" in str(each.type) for each in schema.arguments)
    is_factory = not takes_tensor and _C._dispatch_has_kernel_for_dispatch_key(name, "BackendSelect")
    return _KEYS[is_factory]


def _below(key: Any) -> Any:
    return _C._dispatch_keyset_full_after(key) - _KEY_SET


def is_collective(name: str) -> bool:
    return name.startswith("c10d::")


def operator_named(name: str) -> Operator:
    """As "aten::add.Tensor"."""
    namespace, _, rest = name.partition("::")
    base, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), base), overload or "default")


def set_intercepting(is_on: bool) -> None:
    for key in _KEYS:
        _C._dispatch_tls_set_dispatch_key_included(key, is_on)


def is_intercepting() -> bool:
    return any(map(_C._dispatch_tls_is_dispatch_key_included, _KEYS))


unintercepted: Callable[[], contextlib.AbstractContextManager[None]] = functools.partial(
    _C._ExcludeDispatchKeyGuard, _KEY_SET
)


def tracking_versions() -> contextlib.AbstractContextManager[None]:
    """Within an operator: makes `detach()` share its tensor's version again."""
    guard: contextlib.AbstractContextManager[None] = _C._SetExcludeDispatchKeyGuard(
        _C.DispatchKey.ADInplaceOrView, False
    )
    return guard


def kernel_of(operator: Operator) -> Callable[[Any, Any, Any], Any]:
    """A function of `keys, args, kwargs` that goes on with the operator from below our key."""
    redispatch, takes_numbers = (
        operator._handle.redispatch_boxed,
        _C._should_allow_numbers_as_tensors(name_of(operator)),
    )
    below = _below(_key_of(operator.name(), operator._schema))
    positional = (each.type for each in operator._schema.arguments if not each.kwarg_only)
    tensors = [index for index, kind in enumerate(positional) if isinstance(kind, torch.TensorType)]

    def kernel(keys: Any, args: Any, kwargs: Any) -> Any:
        # The 2 of `x * 2` is a tensor to the dispatcher, and a number again here.
        if numbers := [index for index in tensors if type(args[index]) in _NUMBERS]:
            with unintercepted(), _C.DisableTorchFunction():
                if takes_numbers:  # but only by this way
                    return operator(*args, **kwargs)
                args = list(args)
                for index in numbers:
                    args[index] = torch.tensor(args[index], dtype=_NUMBERS[type(args[index])], device="cpu")
        return redispatch(keys & below, *args, **kwargs)

    return kernel


def around_storage_resizing(around: Callable[[Callable[[], Any]], Any]) -> Callable[[], None]:
    """FSDP allocates each gathered weight by `storage.resize_`, which is no operator. Returns what undoes it."""
    kind: Any = torch.UntypedStorage
    if "resize_" in vars(kind):
        return lambda: None
    resize = kind.resize_
    kind.resize_ = lambda storage, size: around(functools.partial(resize, storage, size))
    return functools.partial(delattr, kind, "resize_")


def name_of(operator: Operator) -> str:
    """Without its namespace and overload."""
    return str(operator._opname)


def writes_in_place(operator: Operator) -> bool:
    """Whether its schema has it write to an argument other than `out`."""
    arguments = operator._schema.arguments
    return any(each.alias_info and each.alias_info.is_write and not each.is_out for each in arguments)


def has_python_dispatch(value: object) -> bool:
    """Whether it is a tensor whose class runs operators itself, as DTensor does."""
    return isinstance(value, torch.Tensor) and bool(_C._dispatch_keys(value).has(_C.DispatchKey.Python))


def has_own_storage(tensor: torch.Tensor) -> bool:
    """The tensors of torch.func have none, nor have the zeros that forward-mode AD stands in for."""
    return bool(_C._has_storage(tensor)) and not (
        _C._functorch.is_functorch_wrapped_tensor(tensor) or tensor._is_zerotensor()
    )


# torch.compile guards on the flag, so it would compile each function once with it and once without.


def has_compiled() -> bool:
    """Whether torch.compile has run in this process."""
    frames = sys.modules.get("torch._dynamo.convert_frame")
    return bool(frames and frames.input_codes.seen)


def undo_before_compiling(patches: Patches) -> None:
    """Has `patches` undone before torch.compile traces anything."""
    from torch._dynamo.callback import callback_handler

    def callback(_: object) -> None:
        patches.undo()

    def forget() -> None:  # a new list, since the callback does this while torch goes through the old one
        callback_handler.start_callbacks = [each for each in callback_handler.start_callbacks if each is not callback]

    callback_handler.register_start_callback(callback)
    patches.on_undo(forget)
