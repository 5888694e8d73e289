"""Activation checkpointing, patched in for one micro-batch at a time, so that the model is left as it was."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from observatory.compat.pretrained import CHECKPOINT_FUNCTION
from observatory.compat.torch import base_of, child_table, pytree, version_of
from observatory.core.patching import Call, Patches
from observatory.core.text import counted
from observatory.memory.failure import Failure
from observatory.memory.gauges import Gauges
from observatory.memory.remedies.block_snapshot import BlockSnapshot
from observatory.memory.remedies.remedy import ALREADY_ON, Remedy
from observatory.snapshots.buffers import BufferBackup

_PLAIN = (torch.Tensor, int, float, bool, str, type(None), torch.dtype, torch.device)
_IN_THE_CACHE = ("PREFIX_TUNING", "CARTRIDGE")  # peft's methods whose weights enter as keys and values
_WITHOUT_CACHE = "The weights are those of a run with use_cache=False, which rounds differently in a few models."


class Checkpointing(Remedy):
    """Uses transformers' own checkpointing where a module has it, and else checkpoints each repeated block."""

    switch = "checkpointing"
    label = "activation checkpointing"
    exact = True

    def __init__(self, gauges: Gauges, model: nn.Module, buffers: BufferBackup) -> None:
        super().__init__(gauges)
        self._model, self._buffers = model, buffers
        self.next_limit: int | None = None  # the layers that the next `engage` is to recompute, if not all
        self._limits: list[int | None] = []
        self._calls = 0  # of layers, in this micro-batch
        self.has_worked = False
        self._recomputed_bytes: list[int] = []
        self._snapshots: dict[object, BlockSnapshot] = {}

    def obstacle(self, failure: Failure) -> str | None:
        modules = self._model.modules()
        if None in self._limits or any(getattr(module, "gradient_checkpointing", False) for module in modules):
            return ALREADY_ON
        if any(vars(module).get("peft_type") in _IN_THE_CACHE for module in self._model.modules()):
            return "it turns off the KV cache, through which the prefix is trained"
        self._flagged, self._blocks = _flagged_modules(self._model), list(_repeated_blocks(self._model))
        return None if self._flagged or self._blocks else "the model has no repeated blocks"

    def caveat(self) -> str | None:
        """A KV cache changes the keys' layout in memory, and for some shapes a matmul then rounds differently."""
        configs = (getattr(module, "config", None) for module in self._flagged)
        return _WITHOUT_CACHE if any(getattr(config, "use_cache", False) for config in configs) else None

    @property
    def is_built_in(self) -> bool:
        """After `obstacle`: whether all layers that it would recompute are written for that."""
        return not self._blocks

    def engage(self) -> None:
        self._limits.append(self.next_limit)
        self.next_limit = None

    def lift(self) -> None:
        self._limits.pop()

    @property
    def limit(self) -> int | None:
        """How many of the first layers it recomputes, while it is engaged for only some."""
        return self._limits[-1] if self._limits else None

    def describe(self) -> str:
        return f"{self.label} of {counted(self.limit, 'layer')}" if self.limit else self.label

    @contextlib.contextmanager
    def micro_batch(self) -> Iterator[None]:
        self._recomputed_bytes, self._calls = [], 0
        with Patches() as patches:
            patches.on_undo(self._snapshots.clear)  # they may hold an earlier graph, and so its snapshots
            for module in self._flagged:
                patches.set(module, "gradient_checkpointing", True)
                patches.set(module, CHECKPOINT_FUNCTION, functools.partial(self._checkpoint, module))
            for block in self._blocks:
                patches.wrap(block, "forward", functools.partial(self._block_forward, block))
            yield
        self.has_worked = True
        # With all layers recomputed, the last one's activations are back at the peak.
        at_the_peak = max(self._recomputed_bytes, default=0) if len(self._recomputed_bytes) >= self._calls else 0
        self.saved_bytes = sum(self._recomputed_bytes) - at_the_peak

    def _block_forward(self, block: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        # Any other argument, such as a cache, may be changed by the call, and would be changed twice.
        leaves = pytree.tree_leaves((args, kwargs))
        if not all(isinstance(leaf, _PLAIN) for leaf in leaves):
            return call(*args, **kwargs)
        versions = [
            (leaf, version_of(leaf)) for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.requires_grad
        ]
        output = self._checkpoint(block, lambda *inputs: call(*inputs, **kwargs), *args)
        for tensor, version in versions:
            if version_of(tensor) != version:
                # Its graph now holds the checkpoint that holds it, in a cycle that gc cannot see.
                base_of(tensor).detach_()
                raise RuntimeError("a block changes its input in place, so it cannot be recomputed")
        return output

    def _checkpoint(self, block: nn.Module, function: Call, /, *args: Any, **kwargs: Any) -> Any:
        self._calls += 1
        if self.limit and self._calls > self.limit:
            return function(*args, **kwargs)
        layer, key = getattr(function, "__self__", None), object()  # an older transformers flags the whole stack
        snapshot = self._snapshots[key] = BlockSnapshot(layer if isinstance(layer, nn.Module) else block, self._buffers)
        contexts = contextlib.nullcontext(), _Reusable(functools.partial(self._recomputing, block, key))
        output = checkpoint(function, *args, use_reentrant=False, context_fn=lambda: contexts, **kwargs)
        snapshot.drop_large_tensors()
        return output

    @contextlib.contextmanager
    def _recomputing(self, block: nn.Module, key: object) -> Iterator[None]:
        start, before, snapshot = perf_counter(), self.gauges.used(), self._snapshots.get(key)
        try:
            with snapshot.rewound() if snapshot else self._buffers.preserved(block):
                yield
        finally:
            self._recomputed_bytes.append(max(self.gauges.used() - before, 0))
            self.seconds += perf_counter() - start


class _Reusable(contextlib.ExitStack):
    """A context that can be entered again. torch does so in each backward pass under `retain_graph`."""

    def __init__(self, context: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        super().__init__()
        self._context = context

    def __enter__(self) -> "_Reusable":
        self.enter_context(self._context())
        return self


def layers_of(module: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists of layers."""
    if isinstance(module, torch.jit.ScriptModule):
        return []
    children = list(module.children())
    blocks = [child for child in children if _is_a_block(child)]
    is_list = isinstance(module, nn.ModuleList | nn.Sequential) and len(blocks) > 1
    found = ([child] if is_list and child in blocks else layers_of(child) for child in children)
    return list(dict.fromkeys(layer for layers in found for layer in layers))


def _has_own_checkpointing(module: nn.Module) -> bool:
    """transformers' own modules checkpoint with the function we give them, and turn their KV cache off."""
    return type(module).__module__.startswith("transformers.") and hasattr(module, "gradient_checkpointing")


def _flagged_modules(model: nn.Module) -> list[nn.Module]:
    supported = [module for module in model.modules() if getattr(module, "supports_gradient_checkpointing", False)]
    return list(
        dict.fromkeys(module for root in supported for module in root.modules() if _has_own_checkpointing(module))
    )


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
    """TorchScript does not let through the exception with which torch stops a recomputation early."""
    is_scripted = any(isinstance(each, torch.jit.ScriptModule) for each in module.modules())
    return bool(child_table(module)) and not (is_scripted or isinstance(module, nn.ModuleList))
