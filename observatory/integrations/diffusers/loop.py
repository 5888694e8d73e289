"""The `Loop` of one watched pipeline: it hooks the pipeline, passes its calls to the engine, and keeps its run."""

import contextlib
import math
import threading
import weakref
from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from observatory.compat.diffusers import EXECUTION_DEVICE, execution_device
from observatory.compat.torch import MODULE_CALL, MODULE_COMPILED_CALL, is_compiled_in_place
from observatory.core.findings import Finding
from observatory.core.patching import Call, Patches, Shared
from observatory.core.settings import Settings
from observatory.core.signals import reraise_if_signalled
from observatory.engine.engine import Engine
from observatory.engine.plugin import Plugin
from observatory.integrations.diffusers import components
from observatory.integrations.hooks import isolated_hooks
from observatory.probes.allocator import AllocatorProbe
from observatory.probes.devices import with_index
from observatory.probes.interval_stats import IntervalStats
from observatory.runtime import ambient
from observatory.runtime.identity import RankInfo, open_run
from observatory.runtime.run import Run

SCHEDULER = "scheduler"


class PipelineStage(Enum):
    """A wrapper is called with `call` and the user's arguments. The pipeline is `loop.pipe`."""

    CALL = auto()
    COMPONENT = auto()  # within CALL: the forward, encode or decode of `loop.component`
    SCHEDULER_STEP = auto()  # within CALL
    MOVE = auto()  # a `to()` that names a device, which is `loop.device`
    READ_DEVICE = auto()  # () -> the pipeline's device
    ACCESS_WEIGHTS = auto()  # saving, casting, or loading an adapter
    FUSE_LORA = auto()  # and unfusing
    ENABLE_OFFLOAD = auto()


class Component(NamedTuple):
    """A component at work."""

    name: str  # in the pipeline, such as "vae"
    label: str  # with its method, such as "vae.decode"
    module: nn.Module | None = None  # None for a scheduler
    shape: tuple[int, ...] = (0,)  # of its first input that is a batch


_METHODS = {
    "__call__": PipelineStage.CALL,
    "to": PipelineStage.MOVE,
    "device": PipelineStage.READ_DEVICE,
    EXECUTION_DEVICE: PipelineStage.READ_DEVICE,
    "save_pretrained": PipelineStage.ACCESS_WEIGHTS,
    "load_lora_weights": PipelineStage.ACCESS_WEIGHTS,  # these two would put our offload on again as the user's
    "load_textual_inversion": PipelineStage.ACCESS_WEIGHTS,
    "load_ip_adapter": PipelineStage.ACCESS_WEIGHTS,  # it moves its image encoder to the pipeline's device
    "remove_all_hooks": PipelineStage.ACCESS_WEIGHTS,  # without our offload's hooks it would compute on the host
    "fuse_lora": PipelineStage.FUSE_LORA,  # these two may go to the layers, past the model's own method
    "unfuse_lora": PipelineStage.FUSE_LORA,
    "enable_model_cpu_offload": PipelineStage.ENABLE_OFFLOAD,
    "enable_sequential_cpu_offload": PipelineStage.ENABLE_OFFLOAD,
    "enable_group_offload": PipelineStage.ENABLE_OFFLOAD,
}


class _OnThisThread(threading.local):
    loop: "PipelineLoop | None" = None  # whose pipeline is being called


_calling = _OnThisThread()
loops: dict[int, "PipelineLoop"] = {}  # by the pipeline's id, since that may be unhashable
_class_hooks: dict[tuple[type, str], Shared] = {}


class PipelineLoop:
    """It holds its pipeline weakly."""

    def __init__(self, pipe: Any, settings: Settings) -> None:
        self.reference, self.name, self.settings = weakref.ref(pipe), type(pipe).__name__, settings
        self.engine, self.patches = Engine(self), Patches()
        self.is_busy = False  # the pipeline's methods call each other, and so do our remedies
        self.device = torch.device("cpu")  # of the latest call or move
        self.allocator: AllocatorProbe | None = None
        self.method = ""  # the pipeline's method that the user called last
        self.component: Component | None = None  # the one that is computing, or that was when the attempt failed
        self.largest_input = 0  # of any component in this call, in elements
        self._own_run: Run | None = None
        self._stages: set[Enum] = set()
        self._seen: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    @property
    def pipe(self) -> Any:
        return self.reference()

    def close(self) -> None:
        self.engine.emit("on_unwatch")
        self.engine.close()
        self.patches.undo()
        if self._own_run:
            self._own_run.close()

    # For the engine and the plugins.

    def hook(self, stage: Enum) -> None:
        """Python looks `__call__` and properties up on the class, so the hooks are there, and skip other pipelines."""
        if stage not in self._stages:
            self._stages.add(stage)
            for name in _METHODS:
                if _METHODS[name] is stage and hasattr(type(self.pipe), name):
                    _hold_on_class(type(self.pipe), name, partial(_hook_method, name), self.patches)

    def report(self, found: Finding) -> None:
        with self._reporting():
            ambient.tell(found)

    def report_fault(self, title: str, error: Exception) -> None:
        with self._reporting():
            ambient.report_failure(title, error)

    def run(self, device: torch.device | None = None) -> Run:
        """Within a training run, that run. The pipeline's own begins only when there is something to record."""
        outer, own = ambient.current(), self._own_run
        if outer and (outer.info.kind != "pipeline" or outer is own):
            return outer
        if own and own.is_open:
            return ambient.begin(lambda: own)
        opener = partial(open_run, "pipeline", self.name, self.settings, device or self.device, RankInfo.alone())
        self._own_run = ambient.begin(opener).until_exit()
        return self._own_run

    def is_within_training(self) -> bool:
        return self.run() is not self._own_run

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """Within it the pipeline's methods pass the plugins by, except for READ_DEVICE and ENABLE_OFFLOAD."""
        was_busy, self.is_busy = self.is_busy, True
        try:
            yield
        finally:
            self.is_busy = was_busy

    def attempt_failed(self) -> None:
        self.component = None
        self.engine.emit("on_attempt_failed")

    def retry(self) -> None:
        self.engine.emit("on_retry")

    def follow_components(self) -> None:
        for module in components.modules_of(self.pipe).values():
            if module not in self._seen:
                self._seen.add(module)
                self.engine.emit("on_component_added", module)

    # The hooks.

    def dispatch(self, method: str, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        """Passes a call of one of the pipeline's methods through its stage."""
        stage = _METHODS[method]
        if stage is PipelineStage.READ_DEVICE:
            return self.engine.call(stage, call)
        if stage is PipelineStage.ENABLE_OFFLOAD:
            return self._enable_offload(call, *args, **kwargs)
        if self.is_busy or stage not in self._stages:
            return call(*args, **kwargs)
        self.method = method
        self.follow_components()
        if stage is PipelineStage.CALL:
            return self._call(call, *args, **kwargs)
        if stage is PipelineStage.MOVE:
            return self._move(call, *args, **kwargs)
        return self.engine.call(stage, call, *args, **kwargs)

    def _call(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        try:
            device = with_index(execution_device(self.pipe))
        except Exception as error:  # a pipeline of the user's own making need not have one
            reraise_if_signalled(error)
            self._turn_off("Watching a pipeline's calls", {PipelineStage.CALL}, error)
            device = None
        if device is None:
            return call(*args, **kwargs)
        with self._working(device), Patches() as for_this_call:
            self.engine.emit("on_call_start")
            for_this_call.on_undo(partial(setattr, _calling, "loop", _calling.loop))
            for_this_call.on_undo(partial(setattr, self, "component", None))
            _calling.loop, self.largest_input = self, 0
            if PipelineStage.COMPONENT in self._stages:
                self._hook_components(for_this_call)
            return self.engine.call(PipelineStage.CALL, call, *args, **kwargs)

    def _move(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        device, dtype = components.target_of(args, kwargs)
        if device is None:
            return (
                self.engine.call(PipelineStage.ACCESS_WEIGHTS, call, *args, **kwargs)
                if dtype
                else call(*args, **kwargs)
            )
        try:
            device = with_index(device)
        except RuntimeError:  # there is no such device, which the pipeline's own to() will say
            return call(*args, **kwargs)
        with self._working(device):
            return self.engine.call(PipelineStage.MOVE, call, *args, **kwargs)

    def _enable_offload(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        is_the_users = not self.is_busy
        with self.busy():
            if is_the_users:
                self.engine.emit("on_user_offload")
            return self.engine.call(PipelineStage.ENABLE_OFFLOAD, call, *args, **kwargs)

    def _hook_components(self, owner: Patches) -> None:
        """For one call, so that the hooks follow whatever the components are by then."""
        hooks = Patches(self.stop_following_components)
        owner.on_undo(hooks.undo)
        for name, module in components.modules_of(self.pipe).items():
            labels = {MODULE_CALL: name} | ({MODULE_COMPILED_CALL: name} if is_compiled_in_place(module) else {})
            labels |= {m: f"{name}.{m}" for m in ("encode", "decode") if callable(getattr(type(module), m, None))}
            for method, label in labels.items():
                hooks.hook(module, method, partial(self._around_component, Component(name, label, module)))
        for scheduler in components.schedulers_of(self.pipe):
            # On the class, since some pipelines copy a scheduler's attributes from one instance to another.
            _hold_on_class(type(scheduler), "step", _hook_scheduler, owner)
            if "step" in getattr(scheduler, "__dict__", ()):  # as one that was compiled, which bypasses the class
                hooks.hook(scheduler, "step", _around_scheduler_step)

    def stop_following_components(self, error: Exception) -> None:
        stages = {PipelineStage.COMPONENT, PipelineStage.SCHEDULER_STEP}
        self._turn_off("Following a pipeline's components", stages, error)

    def _turn_off(self, title: str, stages: set[PipelineStage], error: Exception) -> None:
        if self._stages & stages:
            self._stages -= stages
            self.report_fault(title, error)

    def _around_component(self, component: Component, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or _calling.loop is not self:
            return call(*args, **kwargs)
        batches = (value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor) and value.dim() > 1)
        component = component._replace(shape=next((batch.shape for batch in batches), component.shape))
        return self.compute(PipelineStage.COMPONENT, component, call, *args, **kwargs)

    def compute(self, stage: PipelineStage, component: Component, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        """Passes a component's call through its stage, unless another component has made it."""
        if self.component or stage not in self._stages:
            return call(*args, **kwargs)
        self.component, self.largest_input = component, max(self.largest_input, math.prod(component.shape))
        output = self.engine.call(stage, call, *args, **kwargs)
        self.component = None
        return output

    @contextlib.contextmanager
    def _working(self, device: torch.device) -> Iterator[None]:
        if device != self.device:
            self.device, self.allocator = device, AllocatorProbe.of(device)
        run = self.run()
        try:
            with self.busy(), ambient.working_in(run):
                yield
        finally:
            if run is self._own_run:
                memory = self.allocator.read() if self.allocator else None
                run.emit(run.timeline.cut(IntervalStats(None).named("between", 0, memory)))
                run.flush()

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        with ambient.working_in(self.run()):
            yield
            if not self.is_busy:
                ambient.flush()


class PipelinePlugin(Plugin[PipelineLoop]):
    """The events of a pipeline."""

    def on_component_added(self, module: nn.Module) -> None:
        """Before the component is first used under watch."""

    def on_call_start(self) -> None:
        """Before CALL, once `loop.device` is known."""

    def on_attempt_failed(self) -> None:
        """Within CALL, before a remedy is applied."""

    def on_retry(self) -> None:
        """Within CALL, which now begins again."""

    def on_user_offload(self) -> None:
        """Before the user enables an offload of their own."""

    def on_unwatch(self) -> None:
        """`loop.pipe` is None if the pipeline has been dropped."""


def hold(shared: Shared, owner: Patches) -> None:
    """Hooks that cannot be put in place are reported, and the rest goes on without them."""
    try:
        shared.hold(owner)
    except Exception as error:
        reraise_if_signalled(error)
        ambient.report_failure("Hooking diffusers", error)


def _hold_on_class(kind: type, name: str, apply: Callable[[type, Patches], None], owner: Patches) -> None:
    """A method is patched once, where it is defined, however many pipelines need it."""
    base = next(base for base in kind.__mro__ if name in vars(base))
    hold(_class_hooks.setdefault((base, name), Shared(partial(apply, base))), owner)


def _hook_method(name: str, kind: type, owner: Patches) -> None:
    isolated_hooks(f"The hook on {kind.__name__}.{name}", owner).wrap_class(kind, name, partial(_around_method, name))


def _hook_scheduler(kind: type, owner: Patches) -> None:
    def on_fault(error: Exception) -> None:
        if _calling.loop:
            _calling.loop.stop_following_components(error)

    hooks = Patches(on_fault)
    owner.on_undo(hooks.undo)
    hooks.wrap_class(kind, "step", _around_scheduler_step)


def _around_method(name: str, call: Call, pipe: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or id(pipe) not in loops:
        return call(pipe, *args, **kwargs)
    return loops[id(pipe)].dispatch(name, partial(call, pipe), *args, **kwargs)


def _around_scheduler_step(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or (loop := _calling.loop) is None:
        return call(*args, **kwargs)
    return loop.compute(PipelineStage.SCHEDULER_STEP, Component(SCHEDULER, SCHEDULER), call, *args, **kwargs)
