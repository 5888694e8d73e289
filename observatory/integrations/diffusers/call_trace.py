"""Measures one call of a pipeline. Its hooks last for that call, so they follow whatever the components are by then."""

import functools
import math
import threading
from collections import Counter
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from torch import nn

from observatory.core.events import ComponentUse, Interval, PipelineCall, Segment
from observatory.core.findings import finding
from observatory.core.oom import outcome_of
from observatory.core.patching import Call, Patches
from observatory.core.spans import DENOISING_STEP
from observatory.integrations.diffusers import components
from observatory.probes.allocator import AllocatorProbe
from observatory.probes.models import is_compiled
from observatory.probes.timeline import Pending, Timeline
from observatory.probes.work import Work
from observatory.runtime.run import Run

_SCHEDULER = "scheduler"
_METHODS = ("encode", "decode")
_PART = "Measuring a pipeline's call"


class _OnThisThread(threading.local):
    trace: "CallTrace | None" = None


_current = _OnThisThread()


def hook_scheduler(kind: type, patches: Patches) -> None:
    """On the class, since some pipelines copy a scheduler's attributes from one instance to another."""
    patches.wrap_class(kind, "step", around_step)


def around_step(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or (trace := _current.trace) is None or trace.component:
        return call(*args, **kwargs)
    return trace.scheduler_step(call, args, kwargs)


class Peaks:
    """What each component needs on top of what was in use, by the shape of its input.

    The allocator's peak is shared and never reset, so it tells only when a component raises it. The first time with a
    shape, memory is therefore also read after each layer.
    """

    def __init__(self, allocator: AllocatorProbe | None) -> None:
        self.allocator = allocator
        self.transient: dict[tuple[object, ...], int] = {}

    def measure(self, key: tuple[object, ...], module: nn.Module, patches: Patches) -> Callable[[], int | None]:
        allocator = self.allocator
        if allocator is None or (before := allocator.read()) is None:
            return lambda: None
        seen = [before.allocated + self.transient.get(key, 0)]

        def sample(*hook_arguments: object) -> None:
            if not torch.compiler.is_compiling() and (memory := allocator.read()):
                seen[0] = max(seen[0], (memory.peak or 0) if memory.peak != before.peak else memory.allocated)

        if key not in self.transient and not is_compiled(module):
            for layer in module.modules():
                patches.on_undo(layer.register_forward_hook(sample).remove)

        def finish() -> int:
            sample()
            if len(self.transient) > 256:
                self.transient.clear()
            self.transient[key] = seen[0] - before.allocated
            return seen[0]

        return finish


class CallTrace:
    def __init__(
        self, pipe: Any, run: Run, device: torch.device, peaks: Peaks, on_parked: Callable[[str], None]
    ) -> None:
        self._run, self._name, self.peaks, self._on_parked = run, type(pipe).__name__, peaks, on_parked
        self._timeline = Timeline(device, run.timeline.origin, perf_counter(), times_gc=False)
        self._timeline.tally.open()
        self._patches, self._sums = Patches(), Work(self._timeline.device)
        self._outer, _current.trace = _current.trace, self
        self._calls: Counter[str] = Counter()
        self._peak_of: dict[str, int | None] = {}
        self._computed = False  # since the last scheduler step
        self.steps = 0
        self.component: str | None = None  # the one that is computing, or that was when the call failed
        self.rows = self.elements = 0  # of its input, and of the largest input
        self._parked = components.parked(pipe)
        for name, module in components.modules_of(pipe).items():
            self._patches.hook(module, "_call_impl", functools.partial(self._component, name, name, module))
            if module._compiled_call_impl is not None:
                self._patches.hook(
                    module, "_compiled_call_impl", functools.partial(self._component, name, name, module)
                )
            for method in _METHODS:
                if callable(getattr(type(module), method, None)):
                    self._patches.hook(
                        module, method, functools.partial(self._component, name, f"{name}.{method}", module)
                    )

    @property
    def peak(self) -> int | None:
        return max(filter(None, self._peak_of.values()), default=None)

    def begin_again(self) -> None:
        """Books the attempt that failed as recovery."""
        self._timeline.rebook(0, "recovery")
        self._sums, self.steps, self.component, self._computed = Work(self._timeline.device), 0, None, False
        self._calls.clear()
        self._peak_of.clear()

    def resume(self) -> None:
        self._timeline.enter("other")

    def finish(self, error: BaseException | None, step: int | None) -> None:
        self._patches.undo()
        _current.trace = self._outer
        pending = self._timeline.cut(self._sums)
        self._timeline.close()
        self._run.emit(_PendingCall(pending, functools.partial(self._resolved, outcome_of(error), step)))

    def scheduler_step(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.component = _SCHEDULER
        self._timeline.enter(_SCHEDULER)
        output = call(*args, **kwargs)
        self.steps += self._computed or not self.steps  # several schedulers in a row are one step
        self._run.probe("Checking latents", self._add_latents, output)
        self._timeline.enter("other")
        self.component, self._computed = None, False
        return output

    def _add_latents(self, output: Any) -> None:
        if isinstance(output, dict | tuple | list):
            output = next(iter(output.values() if isinstance(output, dict) else output), None)
        latents = getattr(output, "prev_sample", output)
        if isinstance(latents, torch.Tensor) and latents.is_floating_point() and not latents.is_meta:
            self._sums.add_value(str(self.steps), latents.detach().sum(dtype=torch.float32))  # any NaN shows in it

    def _component(self, name: str, label: str, module: nn.Module, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self.component or _current.trace is not self:
            return call(*args, **kwargs)
        if name in self._parked:
            self._on_parked(name)
        self.component, self._computed = label, True
        self._calls[label] += 1
        self._timeline.enter(label)
        if self._calls[label] > 1:
            output = call(*args, **kwargs)
        else:
            with Patches() as patches:
                finish = self._run.probe(_PART, self._begin_first, label, module, patches, (*args, *kwargs.values()))
                output = call(*args, **kwargs)
                self._peak_of[label] = finish and self._run.probe(_PART, finish)
        self._timeline.enter("other")
        self.component = None
        return output

    def _begin_first(self, label: str, module: nn.Module, patches: Patches, inputs: tuple[Any, ...]) -> Any:
        shape = next((value.shape for value in inputs if isinstance(value, torch.Tensor) and value.dim() > 1), (0,))
        self.rows, self.elements = shape[0], max(self.elements, math.prod(shape))
        return self.peaks.measure((label, id(module), shape), module, patches)

    # On the background thread.

    def _resolved(self, outcome: str, step: int | None, interval: Interval) -> PipelineCall:
        if bad := [int(number) for number, total in interval.values.items() if not math.isfinite(total)]:
            message = (
                f"The latents of {self._name} were NaN or infinite from denoising step {min(bad)} of {self.steps}."
            )
            found = finding(
                "nonfinite-latents", step or min(bad), message, "The call went on.", denoising_step=min(bad)
            )
            self._run.report(found)
        uses = {
            label: ComponentUse(n, interval.seconds.get(label, 0.0), self._peak_of.get(label))
            for label, n in self._calls.items()
        }
        segments = _by_step([segment for segment in interval.segments if segment.phase != "other"])
        return PipelineCall(
            self._name, interval.start, interval.duration, self.steps, outcome, uses, interval.traffic, step, segments
        )


class _PendingCall:
    def __init__(self, pending: Pending, convert: Callable[[Interval], PipelineCall]) -> None:
        self.ready, self._pending, self._convert = pending.ready, pending, convert

    def resolve(self) -> PipelineCall:
        return self._convert(self._pending.resolve())


def _by_step(segments: list[Segment]) -> list[Segment]:
    """A denoising step is a scheduler step with the passes of the denoiser before it."""
    result: list[Segment] = []
    waiting: list[Segment] = []
    for segment in segments:
        if segment.phase == _SCHEDULER and waiting:
            first = next(i for i, before in enumerate(waiting) if before.phase == waiting[-1].phase)
            start = waiting[first].start
            result += [*waiting[:first], Segment(DENOISING_STEP, start, segment.start + segment.seconds - start)]
            result += [*waiting[first:], segment]
            waiting = []
        else:
            (result if segment.phase == _SCHEDULER else waiting).append(segment)
    return result + waiting
