"""The remedy of a pipeline that keeps its weights on the host, in one of three modes."""

import re
import traceback
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from accelerate.hooks import remove_hook_from_module
from diffusers.hooks.group_offloading import apply_group_offloading
from torch import nn

from observatory.compat.diffusers import forget_model_offload
from observatory.compat.offload import accelerate_hook
from observatory.compat.torch import is_graph_break, parse_to
from observatory.core.findings import FirstTime
from observatory.core.oom import is_oom
from observatory.core.patching import Call, Patches
from observatory.core.text import size
from observatory.integrations.accelerate.offload_traffic import away_from_host
from observatory.integrations.diffusers import components, group_offload
from observatory.integrations.hooks import isolated_hooks
from observatory.loading import moves
from observatory.memory.failure import Failure
from observatory.memory.gauges import Gauges
from observatory.memory.remedies.remedy import Remedy
from observatory.probes import census

MODES = ("model offload", "group offload", "sequential offload")
# The last is by single layers. accelerate's way leaves weights on meta between calls, where an edit is silently lost.
_GROUPS: dict[str | None, dict[str, Any]] = {
    MODES[1]: {"offload_type": "block_level", "num_blocks_per_group": 1},
    MODES[2]: {"offload_type": "leaf_level"},
}
# For a component that uses a weight outside its layer, by how often that has failed. In the end it stays on the device.
_COARSER = (_GROUPS[MODES[2]], _GROUPS[MODES[1]], None)
# The word "device" alone is no sign: it is in the text of every CUDA error. A convolution names only the types.
_MISPLACED = re.compile(
    r"same device|different devices|expected device |allocated on \w+ device"
    r"|type \(torch\.\w+\.\w+\) and weight type \(torch\.\w+\)",
    re.IGNORECASE,
)
# Pipelines share components, as after from_pipe.
_offloaded_by_us: weakref.WeakKeyDictionary[nn.Module, Patches] = weakref.WeakKeyDictionary()
_offloads: weakref.WeakSet["Offload"] = weakref.WeakSet()


class Offload(Remedy):
    """It can be taken up to three times. The modes conflict, so each takes the last one off."""

    switch = "offload-weights"
    label = "offload"
    exact = True
    helps_in = ("vae", "call", "move")

    def __init__(self, gauges: Gauges, pipe: Callable[[], Any]) -> None:
        super().__init__(gauges)
        self._pipe = pipe
        self.mode: str | None = None
        self._were_on_device: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._next: str | None = None
        self._below: list[str | None] = []
        self._modules: Mapping[str, nn.Module] = {}  # weakly, since a component is dropped to free its memory
        # A weak reference to a weight itself would bar torch.utils.swap_tensors.
        self._grouped: weakref.WeakKeyDictionary[nn.Module, set[nn.Parameter]] = weakref.WeakKeyDictionary()
        self._coarsened: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
        self._uncompiled_modes: set[str | None] = set()
        self._reported_faults = FirstTime()
        _offloads.add(self)

    @property
    def device(self) -> torch.device:
        return self.gauges.device

    def describe(self) -> str:
        return self.mode or self.label

    def obstacle(self, failure: Failure) -> str | None:
        pipe = self._pipe()
        if failure.on_host or failure.memory is None:
            return "it is the host that is short"
        if self.mode is None and (chosen := users_mode(pipe)):
            return f"you chose {chosen}, and that is left as it is"
        modules = components.working(pipe).values()
        needed, room = sum(map(away_from_host, modules)), self.gauges.host_room()
        if room < 1.1 * needed:
            return f"the host has {size(room)} free, and it needs {size(needed)}"
        self._next = self._next_mode(failure.memory.capacity)
        return None if self._next else "it is down to single layers"

    def engage(self) -> None:
        below = self.mode if self._below else None
        self._switch_to(self._next)
        self._below.append(below)

    def lift(self) -> None:
        mode = self.mode
        try:
            self._switch_to(self._below[-1])
        except Exception as error:
            if is_oom(error):
                self._switch_to(mode)
            raise
        self._below.pop()

    def resting_bytes(self) -> int:
        is_lowest = self._below[-1:] == [None]
        return sum(census.bytes_of(module.parameters()) for module in self._modules.values()) if is_lowest else 0

    @property
    def is_on(self) -> bool:
        """It has a mode, and is not suspended."""
        return bool(self._modules)

    def covers_any(self, modules: set[nn.Module]) -> bool:
        return not modules.isdisjoint(self._modules.values())

    def is_stale(self) -> bool:
        """Whether it is suspended, components have come or gone, or the groups no longer fit them."""
        if self.mode in _GROUPS and self._has_outgrown_groups():
            return True
        return self.mode is not None and dict(self._modules) != components.working(self._pipe())

    def take_off(self) -> None:
        """Leaves every component on the host, with the Parameter objects it had, which an optimizer may hold."""
        pipe, modules, self._modules = self._pipe(), dict(self._modules), {}
        self._grouped.clear()
        with moves.unreported():
            for module in modules.values():
                _strip(module)
        if modules and pipe is not None:
            forget_model_offload(pipe)

    def put_on(self) -> None:
        pipe = self._pipe()
        working = components.working(pipe)
        release(pipe)
        if self.mode and isinstance(getattr(pipe, "hf_device_map", None), str):
            pipe.hf_device_map = None  # it no longer holds, and diffusers 0.35 takes it for a bar to offload
        with moves.unreported(), components.without(pipe, components.parked(pipe)):
            for module in working.values():
                components.place(module, "cpu" if self.mode else self.device)
            self._modules = weakref.WeakValueDictionary(working if self.mode else {})
            _offloaded_by_us.update({module: Patches() for module in self._modules.values()})
            if self.mode == MODES[0]:
                pipe.enable_model_cpu_offload(device=self.device)
            elif self.mode:
                for module in working.values():
                    if (
                        groups := _COARSER[self._coarsened.get(module, 0)]
                        if self.mode == MODES[2]
                        else _GROUPS[self.mode]
                    ):
                        apply_group_offloading(module, self.device, **groups)
                        hooks = isolated_hooks("Casting under offload", _offloaded_by_us[module], self._reported_faults)
                        hooks.hook(module, "to", _to)
                    else:
                        components.place(module, self.device)
                    self._grouped[module] = set(module.parameters())

    def misplaced_component(self, error: Exception) -> str | None:
        """The component that needed a weight which its groups had left on the host."""
        if self.mode not in _GROUPS or not is_misplaced(error):
            return None
        # Not the frame that caught it, whose f_locals would keep the failed attempt's tensors during the retry.
        frames = list(traceback.walk_tb(error.__traceback__))[1:]
        owners = {id(frame.f_locals.get("self")) for frame, _ in frames}
        return next((name for name, module in self._modules.items() if id(module) in owners), None)

    def coarsen(self, name: str) -> bool:
        """Whether that component is now offloaded in larger groups. Before the last mode, the next mode is tried."""
        module = self._modules[name]
        times = self._coarsened.get(module, 0) + 1
        if self.mode != MODES[2] or times == len(_COARSER):
            return False
        self._coarsened[module] = times
        try:
            self._switch_to(self.mode)
        except Exception as error:
            if not is_oom(error):
                raise
            return False
        return True

    def breaks_graph(self, error: Exception) -> bool:
        """The hooks of each mode are barred from compilation, which is an error under fullgraph=True."""
        in_hook = is_graph_break(error) and re.search(r"(accelerate|diffusers).hooks", str(error))
        return bool(in_hook) and self.is_on and not self.is_uncompiled

    @property
    def is_uncompiled(self) -> bool:
        return self.mode in self._uncompiled_modes

    def uncompile(self) -> None:
        self._uncompiled_modes.add(self.mode)

    def refine(self) -> None:
        if self._coarsened:
            self._coarsened.clear()
            if self.mode == MODES[2]:
                self._switch_to(self.mode)

    def send_home(self) -> None:
        """Model offload leaves a component on the device after a call that raised, or after one made on it alone."""
        with moves.unreported():
            for module in self._modules.values():
                if accelerate_hook(module) and away_from_host(module):
                    components.place(module, "cpu")

    def note_places(self) -> None:
        if self.mode is None:
            working = components.working(self._pipe()).values()
            self._were_on_device = weakref.WeakSet(module for module in working if away_from_host(module))

    def suspend(self) -> None:
        """Until the next call. Training goes on with some of these weights, so they return to where they were."""
        if self._modules:
            self.take_off()
            with moves.unreported():
                for module in self._were_on_device:
                    components.place(module, self.device)

    def forget(self) -> None:
        self.take_off()
        self.mode, self._below, self._uncompiled_modes = None, [], set()

    def _has_outgrown_groups(self) -> bool:
        """A block that goes home in inference mode gets buffers that it cannot onload outside it."""
        modules = () if torch.is_inference_mode_enabled() else self._modules.values()
        buffers = (buffer for module in modules for buffer in module.buffers())
        has_new = any(set(m.parameters()).difference(self._grouped.get(m, ())) for m in self._modules.values())
        return has_new or any(map(components.is_made_for_inference, buffers))

    def _switch_to(self, mode: str | None) -> None:
        self.take_off()
        self.mode = mode
        self.put_on()

    def _next_mode(self, capacity: int | None) -> str | None:
        pipe = self._pipe()
        largest = max(census.bytes_of(module.parameters()) for module in components.working(pipe).values())
        whole_fits = getattr(pipe, "model_cpu_offload_seq", None) and (capacity is None or largest < capacity)
        above = MODES[MODES.index(self.mode) + 1 :] if self.mode else MODES
        return next((mode for mode in above if mode != MODES[0] or whole_fits), None)


def is_misplaced(error: Exception) -> bool:
    return isinstance(error, RuntimeError) and bool(_MISPLACED.search(str(error)))


def users_mode(pipe: Any) -> str | None:
    if isinstance(getattr(pipe, "hf_device_map", None), dict):  # a device's name says no more than `to()`
        return "a device_map"
    for module in components.modules_of(pipe).values():
        if module in _offloaded_by_us:
            continue
        if group_offload.hooks_in(module):
            return MODES[1]
        if accelerate_hook(module):
            return MODES[2] if census.is_offloaded(module) else MODES[0]
    return None


def _to(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """Under group offload, diffusers ignores all of a `to()` that names a device, and its cast with it."""
    model = call(*args, **kwargs)
    device, dtype, memory_format = parse_to(*args, **kwargs)
    rest = {name: value for name, value in {"dtype": dtype, "memory_format": memory_format}.items() if value}
    return call(**rest) if device and rest else model


def _strip(model: nn.Module) -> None:
    _offloaded_by_us.pop(model, Patches()).undo()
    group_offload.remove(model)
    for module in model.modules():
        if accelerate_hook(module):
            remove_hook_from_module(module)
            components.tidy_forward(module)
    if not components.is_parked(model):
        components.place(model, "cpu")


def release(pipe: Any) -> None:
    """Takes off what we put on for other pipelines. Each puts it on again at its next call."""
    shared = set(components.modules_of(pipe).values()) & set(_offloaded_by_us)
    for offload in list(_offloads):
        if offload.covers_any(shared):
            offload.take_off()
    with moves.unreported():
        for module in shared & set(_offloaded_by_us):  # for a pipeline that is gone
            _strip(module)
