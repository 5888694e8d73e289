"""Computes with a model whose weights are on the host.

Each host weight stands in for a device copy only while the model computes. At all other times it is an ordinary
Parameter on the host, so saving and loading need to know nothing.
"""

import contextlib
import functools
import math
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from observatory.core.oom import is_oom
from observatory.core.patching import Call, Patches
from observatory.memory.remedies.host_weights import part_from_snapshots, put, put_buffers
from observatory.memory.remedies.inference_mode import outside_inference_mode
from observatory.memory.remedies.standing_in import IN_FUNCTIONS, stand_down, stand_in
from observatory.memory.remedies.uploads import Uploads
from observatory.memory.remedies.weight_copies import LentCopies, SavedWeights, Uploaded
from observatory.probes.allocator import AllocatorProbe
from observatory.probes.devices import empty_cache, is_metal

_BULKY = 1 / 8  # of the capacity
_streamers: weakref.WeakKeyDictionary[nn.Module, "Streamer"] = weakref.WeakKeyDictionary()


class Streamer:
    """It holds the weights but not the model, and lasts until the model is moved elsewhere or released."""

    @outside_inference_mode()
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.on_device = torch.empty(0, device=device)
        self.device, self.uploads = self.on_device.device, Uploads(self.on_device.device)
        self.most_allocated = 0  # at any transfer, and after any module
        self.met_autocast = False
        self._is_held = self._is_away = False
        self._rests = False  # then the buffers wait on the host too, so that a copy of the model is in one place
        self._largest, self.lent = 0, LentCopies()
        self._allocator = AllocatorProbe.of(self.device)
        self._wholes: list[weakref.ref[nn.Module]] = []
        self._hooked: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._patches, self._while_computing = Patches(), Patches()
        self._depth = self._calls = 0
        self._streamed: list[nn.Parameter] = []
        self.take_on(model)

    def take_on(self, model: nn.Module) -> None:
        """Also for a model that has gained modules since, or that is built around one of ours."""
        self.evict(model.parameters())
        self._rests = False
        put_buffers(model, self.device)
        for module in model.modules():
            if module not in self._hooked:
                self._hooked.add(module)
                # Not `forward`: libraries read its signature, and replace it.
                for name in ("_call_impl", "generate") if hasattr(type(module), "generate") else ("_call_impl",):
                    self._patches.hook(module, name, self._compute)
            # A model within may outlive its wrapper, as after peft's merge_and_unload().
            if module not in _streamers and (module is model or hasattr(type(module), "save_pretrained")):
                self._wholes.append(whole := weakref.ref(module))
                self._patches.hook(module, "_apply", self._apply)
                self._patches.hook(module, "load_state_dict", functools.partial(_load_state_dict, whole))
                _streamers[module] = self

    @staticmethod
    def of(model: nn.Module) -> "Streamer | None":
        return (
            next((_streamers[module] for module in model.modules() if module in _streamers), None)
            if _streamers
            else None
        )

    @property
    def weights(self) -> list[nn.Parameter]:
        return list(dict.fromkeys(weight for model in self._models() for weight in model.parameters()))

    def _models(self) -> list[nn.Module]:
        return [model for whole in self._wholes if (model := whole()) is not None]

    def evict(self, weights: Iterable[nn.Parameter]) -> None:
        for weight in weights:
            put(weight, torch.device("cpu"))

    def admit(self, weights: Iterable[nn.Parameter]) -> None:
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
        """For a run, which a move in a callback must not leave without us."""
        self._is_held, self._rests = True, False
        self._place_buffers()

    def leave(self) -> None:
        """At the end of a run. What follows, such as merging an adapter, expects all weights in one place."""
        self._is_held = False
        if self._is_away:
            self.release()
        else:
            self.evict(self.weights)
            self._rests = True
            self._place_buffers()

    def _place_buffers(self) -> None:
        for model in self._models():
            put_buffers(model, torch.device("cpu") if self._rests and not self._depth else self.device)

    def release(self) -> None:
        """The weights stay where they are."""
        self._patches.undo()
        for model in self._models():
            _streamers.pop(model, None)

    def copy_of(self, weight: nn.Parameter) -> torch.Tensor:
        copy: torch.Tensor = Uploaded.apply(weight, self._lend, self._download)  # type: ignore[no-untyped-call]
        return copy

    def _lend(self, weight: nn.Parameter) -> torch.Tensor:
        return self.lent.lend(weight, self._upload(weight))

    def write_back(self) -> None:
        if self.lent.write_back(keeps_viewed=self._depth > 0):
            self.uploads.forget_ahead()

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        if not self._depth:
            self._streamed = [weight for weight in self.weights if weight.is_cpu and type(weight) is nn.Parameter]
            IN_FUNCTIONS.hold(self._while_computing)
            stand_in(self._streamed, self)
            self.uploads.begin_pass()
        self._depth += 1
        try:
            if self._rests and self._depth == 1:
                self._place_buffers()
            yield
        finally:
            self._depth -= 1
            self.write_back()
            if not self._depth:
                stand_down(self._streamed)
                self._while_computing.undo()
                self._streamed = []
                self.uploads.end_pass()
                if self._rests:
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
        if self._is_away:
            return call(*args, **kwargs)
        to_host = False
        if not self._depth:  # outside, model.device may well say "cpu"
            to_host = {leaf.is_cpu for leaf in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(leaf)} == {True}
            args, kwargs = pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(self.device), (args, kwargs))
        # In each module, so that these hooks lie inside activation checkpointing's in both of its passes.
        saved = SavedWeights(self._upload)
        if not self._calls:  # a step of two passes may have changed weights between them
            self.uploads.forget_ahead()
        self._calls += 1
        try:
            with self.computing(), saved if saved.is_needed and torch.is_grad_enabled() else contextlib.nullcontext():
                output = call(*args, **kwargs)
        finally:
            self._calls -= 1
        self._measure()
        return pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, output) if to_host else output

    def _apply(self, call: Call, convert: Call, /, *args: Any, **kwargs: Any) -> Any:
        """Under to(), cpu() and their like. A move to our device only changes the dtype, and any other ends us."""
        try:
            stays = convert(self.on_device).device == self.device
        except Exception as error:
            stays = is_oom(error)
        if stays:
            self._is_away = False
            self._place_buffers()  # of modules that are new, or have been away
            return call(lambda tensor: tensor.to(convert(tensor.new_empty(0)).dtype), *args, **kwargs)
        self._is_away = True
        if not self._is_held:
            self.release()
        return call(convert, *args, **kwargs)


def _load_state_dict(whole: Any, call: Call, /, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    """Only those that are loaded: an adapter's frozen base may be mapped from a file, and not fit the host twice."""
    weights = whole().named_parameters(remove_duplicate=False)
    part_from_snapshots(weight for name, weight in weights if name in state_dict)
    return call(state_dict, *args, **kwargs)
