"""One watched pipeline: its run, its calls, its moves and its device."""

import contextlib
import logging
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from observatory.core.errors import PlacementError
from observatory.core.findings import Finding, FirstTime, finding
from observatory.core.oom import is_oom
from observatory.core.patching import Call, Patches
from observatory.core.settings import Settings
from observatory.integrations.diffusers import components, group_offload
from observatory.integrations.diffusers.call_trace import CallTrace, Peaks
from observatory.integrations.diffusers.fallback import Fallback
from observatory.integrations.diffusers.offload import release
from observatory.integrations.diffusers.retries import Retries
from observatory.integrations.diffusers.rewind import Rewind
from observatory.memory.failure import Failure
from observatory.probes.work import Work
from observatory.runtime import ambient
from observatory.runtime.identity import RankInfo, open_run
from observatory.runtime.run import Run

logger = logging.getLogger("observatory")

_PART = "Watching a pipeline"


class Watcher:
    def __init__(self, pipe: Any, settings: Settings) -> None:
        self._pipe, self.settings = weakref.ref(pipe), settings
        self.patches = Patches()
        self.is_busy = False  # the pipeline's own methods call each other, and so do our remedies
        self._fallback = Fallback(self._pipe, settings, self._say)
        self._peaks = Peaks(None)
        self._run: Run | None = None
        self._first_time = FirstTime()
        self._seen: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()

    def close(self) -> None:
        """What we had offloaded goes back to the device if it fits now, and else stays on the host."""
        offload, pipe = self._fallback.offload, self._pipe()
        if pipe is not None and self._fallback.ladder.engaged:
            self._fallback.reset()
            try:
                offload.put_on()
            except Exception as error:
                if not is_oom(error):
                    raise
                for module in components.working(pipe).values():
                    components.place(module, "cpu")
                logger.warning("Observatory: the pipeline does not fit %s, and is left on the host.", offload.device)
        self.patches.undo()
        if self._run:
            self._run.close()

    def _open(self, device: torch.device) -> Run:
        """Within a training run, that run. Our own begins only when there is something to record."""
        outer = ambient.current()
        if outer and (outer.info.kind != "pipeline" or outer is self._run):
            return outer
        if self._run is None or not self._run.is_open:
            opener = partial(open_run, "pipeline", type(self._pipe()).__name__, self.settings, device, RankInfo.alone())
            self._run = ambient.begin(opener).until_exit()
            return self._run
        return ambient.begin(lambda: self._run)  # type: ignore[arg-type, return-value]

    def _say(self, found: Finding) -> None:
        with ambient.working_in(self._open(self._fallback.offload.device)):
            ambient.tell(found)
            if not self.is_busy:
                ambient.flush()

    @contextlib.contextmanager
    def _working(self, device: torch.device) -> Iterator[Run]:
        self._fallback.aim_at(device)
        run, self.is_busy = self._open(device), True
        try:
            with ambient.working_in(run):
                yield run
        finally:
            if self._fallback.offload.mode and (run is not self._run or _is_being_trained(self._pipe())):
                run.probe(_PART, self._fallback.offload.suspend)
            self.is_busy = False
            if run is self._run:
                memory = self._fallback.allocator.read() if self._fallback.allocator else None
                run.emit(run.timeline.cut(Work(None).named("between", 0, memory)))
                run.flush()

    # The device.

    def device(self, read: Call, pipe: Any) -> torch.device:
        """Our offload must not show in it, since generators and latents are made there."""
        offload = self._fallback.offload
        if not self.is_busy and offload.is_stale():
            return offload.device
        computing = self._computing_device(read, pipe)
        return offload.device if offload.is_on else computing

    def _computing_device(self, read: Call, pipe: Any) -> torch.device:
        """diffusers takes it from the first component, whether or not that will compute."""
        stock: torch.device = read(pipe)
        if not (parked := components.parked(pipe)) or not components.working(pipe):
            return stock
        with components.without(pipe, parked):
            right: torch.device = read(pipe)
        fixes = self.settings.allows("execution-device")
        if right != stock and self._first_time(("device", *parked)):
            self._fallback.aim_at(right)
            message = f"{components.who_parked(pipe, parked[0])}, so the pipeline takes {stock} for its device."
            action = f"It is {right}, where the others are." if fixes else self.settings.why_not("execution-device")
            self._say(
                finding(
                    "meta-execution-device",
                    None,
                    message,
                    action,
                    corrected=fixes,
                    components=parked,
                    device=str(right),
                )
            )
        return right if fixes else stock

    def _needs_parked(self, name: str) -> None:
        message = (
            f"This call needs {name}, but {components.who_parked(self._pipe(), name)}, which discarded its weights."
        )
        fixes = self.settings.allows("execution-device")
        action = "The call was stopped." if fixes else self.settings.why_not("execution-device")
        found = finding("component-on-meta", None, message, action, component=name)
        if self._first_time(("needed", name)):
            self._say(found)
        if fixes:
            raise PlacementError(f"{message} {found.advice}")

    # Moves, and the user's own choice of offload.

    def move(self, call: Call, pipe: Any, /, *args: Any, **kwargs: Any) -> Any:
        target = kwargs.get("device") or next((a for a in args if isinstance(a, str | int | torch.device)), None)
        dtype = kwargs.get("dtype") or next((a for a in args if isinstance(a, torch.dtype)), None)
        try:
            fallback, device = self._fallback, None if target is None else _with_index(target)
        except RuntimeError:  # it names no device, which is for the pipeline's own to() to judge
            fallback, device = self._fallback, None
        if device is None or (fallback.offload.mode and device == fallback.offload.device):
            if dtype or (device and fallback.offload.is_stale()):
                return self.on_host(call, pipe, dtype=dtype)
            return pipe if device else call(pipe, *args, **kwargs)
        with self._working(device), components.without(pipe, self._left_out(pipe)):
            fallback.reset()
            fallback.aim_at(device)
            fallback.offload.note_places()
            failure: Failure | None = None
            for last_try in (False, True):
                try:
                    return call(pipe, *args, **kwargs)
                except Exception as error:
                    if not is_oom(error):
                        raise
                    failure = fallback.failure_of(error, "move")
                    if self.settings.allows("replay") and not last_try and fallback.reclaim().garbage:
                        continue
                    if self.settings.allows("replay") and fallback.can_offload(failure):
                        call(pipe, "cpu", dtype=dtype, silence_dtype_warnings=True)
                        if fallback.climb(failure):
                            break
                    fallback.give_up(fallback.what_happened(failure, None))
                    raise
            assert failure
            fallback.report(fallback.what_happened(failure, None), climbed=True)
        return pipe

    def _left_out(self, pipe: Any) -> list[str]:
        return components.parked(pipe) if self.settings.allows("execution-device") else []

    def on_host(self, call: Call, pipe: Any, /, *args: Any, **kwargs: Any) -> Any:
        """For saving, casting and loading, which must see the weights without our offload."""
        self.follow_components()
        offload = self._fallback.offload
        if not offload.is_on:
            return call(pipe, *args, **kwargs)
        self.is_busy = True
        try:
            offload.take_off()
            return call(pipe, *args, **kwargs)
        finally:
            offload.put_on()
            self.is_busy = False

    def fuse(self, call: Call, pipe: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.follow_components()
        with contextlib.ExitStack() as edits:
            for module in components.modules_of(pipe).values():
                if getattr(module, "peft_config", None):
                    edits.enter_context(group_offload.editing(module, call.__name__))
            return call(pipe, *args, **kwargs)

    def users_offload(self, call: Call, pipe: Any, /, *args: Any, **kwargs: Any) -> Any:
        was_busy, self.is_busy = self.is_busy, True
        try:
            if not was_busy:
                self._fallback.reset()
                release(pipe)
            with components.without(pipe, self._left_out(pipe)):
                return call(pipe, *args, **kwargs)
        finally:
            self.is_busy = was_busy

    # Calls.

    def call(self, call: Call, pipe: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.follow_components()
        device = ambient.observing(_PART, lambda: _with_index(getattr(pipe, "_execution_device", None) or pipe.device))
        if device is None:
            return call(pipe, *args, **kwargs)
        with self._working(device) as run:
            probe = partial(run.probe, _PART)
            trace = probe(self._begin, pipe, run, device)
            if trace is None:
                return call(pipe, *args, **kwargs)
            previous, error = run.timeline.phase, None
            run.timeline.enter("forward" if run is self._run else "evaluate")
            try:
                rewind = probe(Rewind, pipe, device, args, kwargs) if self.settings.allows("replay") else None
                retries = Retries(pipe, self._fallback, trace, rewind, probe)
                return retries.until_it_fits(partial(call, pipe, *args, **kwargs))
            except BaseException as raised:
                error = raised
                raise
            finally:
                probe(trace.finish, error, run.step())
                del error
                run.timeline.enter(previous)

    def follow_components(self) -> None:
        for module in components.modules_of(self._pipe()).values():
            if module not in self._seen:
                self._seen.add(module)
                ambient.observing(_PART, group_offload.adopt, module)

    def _begin(self, pipe: Any, run: Run, device: torch.device) -> CallTrace:
        fallback = self._fallback
        if fallback.offload.is_stale():
            fallback.offload.take_off()
            fallback.offload.put_on()
        fallback.before_call()
        self._peaks.allocator = fallback.allocator
        return CallTrace(pipe, run, device, self._peaks, self._needs_parked)


def _is_being_trained(pipe: Any) -> bool:
    weights = map(components.first_weight, components.modules_of(pipe).values())
    return any(weight is not None and weight.grad is not None for weight in weights)


def _with_index(named: torch.device | str | int) -> torch.device:
    device = torch.device(named)
    if device.index is None and device.type not in ("cpu", "meta"):
        return torch.device(device.type, torch.accelerator.current_device_index())
    return device
