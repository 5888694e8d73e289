"""Activation checkpointing, put on for one micro-batch at a time, so that the model is left as it was."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

from observatory.core.patching import Call, Patches
from observatory.memory.failure import Failure
from observatory.memory.gauges import Gauges
from observatory.memory.remedies.first_pass import FirstPass
from observatory.memory.remedies.remedy import Remedy
from observatory.snapshots.buffers import BufferBackup

_PLAIN = (torch.Tensor, int, float, bool, str, type(None), torch.dtype, torch.device)
_IN_THE_CACHE = ("PREFIX_TUNING", "CARTRIDGE")  # peft's methods whose weights enter as keys and values
_WITHOUT_CACHE = "The weights are those of a run with use_cache=False, which rounds otherwise in a few models."


class Checkpointing(Remedy):
    switch = "checkpointing"
    label = "activation checkpointing"
    exact = True

    def __init__(self, gauges: Gauges, model: nn.Module, buffers: BufferBackup) -> None:
        super().__init__(gauges)
        self._model, self._buffers = model, buffers
        self._engaged = False
        self.has_worked = False
        self._rebuilt: list[int] = []
        self._first_passes: dict[object, FirstPass] = {}

    def obstacle(self, failure: Failure) -> str | None:
        if self._engaged or any(getattr(module, "gradient_checkpointing", False) for module in self._model.modules()):
            return "it is on already"
        if any(vars(module).get("peft_type") in _IN_THE_CACHE for module in self._model.modules()):
            return "it leaves out the cache, through which the prefix is trained"
        self._flagged, self._blocks = _flagged_modules(self._model), list(_repeated_blocks(self._model))
        return None if self._flagged or self._blocks else "the model has no repeated blocks"

    def caveat(self) -> str | None:
        """A cache lays the keys out otherwise in memory, and for some shapes a product then rounds otherwise."""
        configs = (getattr(module, "config", None) for module in self._flagged)
        return _WITHOUT_CACHE if any(getattr(config, "use_cache", False) for config in configs) else None

    def engage(self) -> None:
        self._engaged = True

    def lift(self) -> None:
        self._engaged = False

    @contextlib.contextmanager
    def micro_batch(self) -> Iterator[None]:
        self._rebuilt = []
        with Patches() as patches:
            patches.on_undo(self._first_passes.clear)  # they may hold an earlier graph, and so its first passes
            for module in self._flagged:
                patches.set(module, "gradient_checkpointing", True)
                patches.set(module, "_gradient_checkpointing_func", functools.partial(self._checkpoint, module))
            for block in self._blocks:
                patches.wrap(block, "forward", functools.partial(self._block_forward, block))
            yield
        self.has_worked = True
        self.saved_bytes = sum(self._rebuilt) - max(self._rebuilt, default=0)

    def _block_forward(self, block: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        # Any other argument, such as a cache, may be changed by the call, and would be changed twice.
        leaves = pytree.tree_leaves((args, kwargs))
        if not all(isinstance(leaf, _PLAIN) for leaf in leaves):
            return call(*args, **kwargs)
        versions = [(leaf, leaf._version) for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
        output = self._checkpoint(block, lambda *inputs: call(*inputs, **kwargs), *args)
        for tensor, version in versions:
            if tensor._version != version:
                # Its graph now holds the checkpoint that holds it, in a cycle that gc cannot see.
                (tensor if tensor._base is None else tensor._base).detach_()
                raise RuntimeError("a block changes its input in place, so it cannot be computed again")
        return output

    def _checkpoint(self, block: nn.Module, function: Call, /, *args: Any, **kwargs: Any) -> Any:
        layer, key = getattr(function, "__self__", None), object()  # an older transformers flags the whole stack
        first = self._first_passes[key] = FirstPass(layer if isinstance(layer, nn.Module) else block, self._buffers)
        contexts = contextlib.nullcontext(), _Reusable(functools.partial(self._again, block, key))
        output = checkpoint(function, *args, use_reentrant=False, context_fn=lambda: contexts, **kwargs)
        first.end()
        return output

    @contextlib.contextmanager
    def _again(self, block: nn.Module, key: object) -> Iterator[None]:
        start, before, first = perf_counter(), self.gauges.used(), self._first_passes.get(key)
        try:
            with first.again() if first else self._buffers.preserved(block):
                yield
        finally:
            self._rebuilt.append(max(self.gauges.used() - before, 0))
            self.seconds += perf_counter() - start


class _Reusable(contextlib.ExitStack):
    """torch enters it in each backward pass, of which there are several under `retain_graph`."""

    def __init__(self, context: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        super().__init__()
        self._context = context

    def __enter__(self) -> "_Reusable":
        self.enter_context(self._context())
        return self


def _knows_how(module: nn.Module) -> bool:
    """transformers' own modules checkpoint with the function we give them, and leave their cache out."""
    return type(module).__module__.startswith("transformers.") and hasattr(module, "gradient_checkpointing")


def _flagged_modules(model: nn.Module) -> list[nn.Module]:
    supported = [module for module in model.modules() if getattr(module, "supports_gradient_checkpointing", False)]
    return list(dict.fromkeys(module for root in supported for module in root.modules() if _knows_how(module)))


def _repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists of layers, outside what transformers checkpoints itself."""
    if getattr(module, "supports_gradient_checkpointing", False) and _flagged_modules(module):
        return
    if isinstance(module, torch.jit.ScriptModule):
        return
    children = list(module.children())
    blocks = [child for child in children if _is_a_block(child)]
    is_list = isinstance(module, nn.ModuleList | nn.Sequential) and len(blocks) > 1
    for child in children:
        if is_list and child in blocks and not _flagged_modules(child):
            yield child
        else:
            yield from _repeated_blocks(child)


def _is_a_block(module: nn.Module) -> bool:
    """TorchScript does not let through the exception with which torch ends a second pass."""
    is_scripted = any(isinstance(each, torch.jit.ScriptModule) for each in module.modules())
    return bool(module._modules) and not (is_scripted or isinstance(module, nn.ModuleList))
