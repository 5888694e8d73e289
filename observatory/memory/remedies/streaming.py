"""Runs a model whose weights are offloaded to the host, by streaming them through the device.

Operations on a weight are intercepted only while the model computes. At all other times it is an ordinary Parameter on
the host, so saving and loading work unchanged.
"""

import contextlib
import functools
import math
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from observatory.compat.torch import MODULE_APPLY, MODULE_CALL, empty_cache, pytree
from observatory.core.oom import is_oom
from observatory.core.patching import Call, Patches
from observatory.memory.remedies.host_weights import put, put_buffers, unshare_storage
from observatory.memory.remedies.inference_mode import outside_inference_mode
from observatory.memory.remedies.offloaded_parameter import FUNCTION_PATCH, intercept, stop_intercepting
from observatory.memory.remedies.uploads import Uploads
from observatory.memory.remedies.weight_copies import LiveCopies, SavedWeights, Uploaded
from observatory.probes.allocator import AllocatorProbe
from observatory.probes.devices import is_metal

_BULKY = 1 / 8  # of the capacity
_streamers: weakref.WeakKeyDictionary[nn.Module, "Streamer"] = weakref.WeakKeyDictionary()


class Streamer:
    """Streams one model's weights. It holds the model weakly, and ends at `release` or when the model is moved."""

    @outside_inference_mode()
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.on_device = torch.empty(0, device=device)
        self.device, self.uploads = self.on_device.device, Uploads(self.on_device.device)
        self.most_allocated = 0  # at any transfer, and after any module
        self.met_autocast = False
        self._is_held = False  # by a run
        self._was_moved = False  # by the script, to another device
        self._is_idle = False  # after a run; the buffers are then on the host too, so the model is in one place
        self._largest, self.copies = 0, LiveCopies()
        self._allocator = AllocatorProbe.of(self.device)
        self._roots: list[weakref.ref[nn.Module]] = []
        self._hooked: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._patches, self._while_computing = Patches(), Patches()
        self._depth = self._calls = 0
        self._streamed: list[nn.Parameter] = []
        self.attach(model)

    def attach(self, model: nn.Module) -> None:
        """Offloads and hooks the model. It is called again for one that has gained modules, or wraps a streamed one."""
        self.offload(model.parameters())
        self._is_idle = False
        put_buffers(model, self.device)
        for module in model.modules():
            if module not in self._hooked:
                self._hooked.add(module)
                # Not `forward`: libraries read its signature, and replace it.
                for name in (MODULE_CALL, "generate") if hasattr(type(module), "generate") else (MODULE_CALL,):
                    self._patches.hook(module, name, self._compute)
            # A model within may outlive its wrapper, as after peft's merge_and_unload().
            if module not in _streamers and (module is model or hasattr(type(module), "save_pretrained")):
                self._roots.append(root := weakref.ref(module))
                self._patches.hook(module, MODULE_APPLY, self._apply)
                self._patches.hook(module, "load_state_dict", functools.partial(_load_state_dict, root))
                _streamers[module] = self

    @staticmethod
    def of(model: nn.Module) -> "Streamer | None":
        modules = model.modules() if _streamers else ()
        return next((_streamers[module] for module in modules if module in _streamers), None)

    @property
    def weights(self) -> list[nn.Parameter]:
        return list(dict.fromkeys(weight for model in self._models() for weight in model.parameters()))

    def _models(self) -> list[nn.Module]:
        return [model for root in self._roots if (model := root()) is not None]

    def offload(self, weights: Iterable[nn.Parameter]) -> None:
        for weight in weights:
            put(weight, torch.device("cpu"))

    def onload(self, weights: Iterable[nn.Parameter]) -> None:
        for weight in weights:
            put(weight, self.device)

    @outside_inference_mode()
    def pin(self) -> None:
        """Only a copy from pinned memory overlaps with computing."""
        if is_metal(self.device):
            return
        with contextlib.suppress(RuntimeError):
            for weight in self.weights:
                if weight.is_cpu and not weight.is_pinned():
                    weight.data = weight.data.pin_memory()

    def hold(self) -> None:
        """At the start of a run. Until `leave`, streaming survives a callback that moves the model away and back."""
        self._is_held, self._is_idle = True, False
        self._place_buffers()

    def leave(self) -> None:
        """At the end of a run. What follows, such as merging an adapter, expects all weights in one place."""
        self._is_held = False
        if self._was_moved:
            self.release()
        else:
            self.offload(self.weights)
            self._is_idle = True
            self._place_buffers()

    def _place_buffers(self) -> None:
        for model in self._models():
            put_buffers(model, torch.device("cpu") if self._is_idle and not self._depth else self.device)

    def release(self) -> None:
        """Removes the hooks. The weights stay where they are."""
        self._patches.undo()
        for model in self._models():
            _streamers.pop(model, None)

    def copy_of(self, weight: nn.Parameter) -> torch.Tensor:
        copy: torch.Tensor = Uploaded.apply(weight, self._upload_and_track, self._download)  # type: ignore[no-untyped-call]
        return copy

    def _upload_and_track(self, weight: nn.Parameter) -> torch.Tensor:
        return self.copies.track(weight, self._upload(weight))

    def write_back(self) -> None:
        if self.copies.write_back(keeps_viewed=self._depth > 0):
            self.uploads.cancel_prefetch()

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        if not self._depth:
            self._streamed = [weight for weight in self.weights if weight.is_cpu and type(weight) is nn.Parameter]
            FUNCTION_PATCH.hold(self._while_computing)
            intercept(self._streamed, self)
            self.uploads.begin_micro_batch()
        self._depth += 1
        try:
            if self._is_idle and self._depth == 1:
                self._place_buffers()
            yield
        finally:
            self._depth -= 1
            self.write_back()
            if not self._depth:
                stop_intercepting(self._streamed)
                self._while_computing.undo()
                self._streamed = []
                self.uploads.end_micro_batch()
                if self._is_idle:
                    self._place_buffers()

    def _upload(self, weight: nn.Parameter) -> torch.Tensor:
        self.write_back()
        self.met_autocast |= torch.is_autocast_enabled(self.device.type)
        self._measure()
        copy = self.uploads.upload(weight)
        self._largest = max(self._largest, copy.nbytes)
        self._measure()
        return copy

    def _download(self, gradient: torch.Tensor) -> torch.Tensor:
        self._measure()
        return self.uploads.download(gradient)

    def _measure(self) -> None:
        if memory := self._allocator and self._allocator.read():
            self.most_allocated = max(self.most_allocated, memory.allocated)
            unused = (memory.reserved or 0) - memory.allocated
            if unused >= self._largest > _BULKY * (memory.capacity or math.inf):
                empty_cache(self.device)  # before a small tensor splits the block that a bulky one has left

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # tracing it never ends
    def _compute(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if self._was_moved:
            return call(*args, **kwargs)
        to_host = False
        if not self._depth:  # outside, model.device may well say "cpu"
            to_host = {leaf.is_cpu for leaf in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(leaf)} == {True}
            args, kwargs = pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(self.device), (args, kwargs))
        # In each module, so that these hooks lie inside activation checkpointing's, also when it recomputes.
        saved = SavedWeights(self._upload)
        if not self._calls:  # a step with two forward passes may change weights between them
            self.uploads.cancel_prefetch()
        self._calls += 1
        try:
            with self.computing(), saved if saved.is_needed and torch.is_grad_enabled() else contextlib.nullcontext():
                output = call(*args, **kwargs)
        finally:
            self._calls -= 1
        self._measure()
        return pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, output) if to_host else output

    def _apply(self, call: Call, convert: Call, /, *args: Any, **kwargs: Any) -> Any:
        """Wraps to(), cpu() and their like. A move to our device only changes the dtype. Any other ends streaming."""
        try:
            stays = convert(self.on_device).device == self.device
        except Exception as error:
            stays = is_oom(error)
        if stays:
            self._was_moved = False
            self._place_buffers()  # of modules that are new, or have been away
            return call(lambda tensor: tensor.to(convert(tensor.new_empty(0)).dtype), *args, **kwargs)
        self._was_moved = True
        if not self._is_held:
            self.release()
        return call(convert, *args, **kwargs)


def _load_state_dict(root: Any, call: Call, /, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    """Unshares only the weights that are loaded: an adapter's frozen base may be mapped from a file, and be large."""
    weights = root().named_parameters(remove_duplicate=False)
    unshare_storage(weight for name, weight in weights if name in state_dict)
    return call(state_dict, *args, **kwargs)
