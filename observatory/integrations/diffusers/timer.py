"""Times each call of a pipeline, its components and its denoising steps, and checks its latents."""

import functools
import math
from collections import Counter
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch

from observatory.compat.torch import is_compiled
from observatory.core.events import ComponentUse, Interval, PipelineCall, Segment
from observatory.core.findings import finding
from observatory.core.oom import outcome_of
from observatory.core.patching import Call, Patches
from observatory.core.spans import DENOISING_STEP
from observatory.integrations.diffusers.loop import SCHEDULER, Component, PipelinePlugin, PipelineStage
from observatory.probes.allocator import AllocatorProbe
from observatory.probes.interval_stats import IntervalStats
from observatory.probes.timeline import PendingInterval, Timeline
from observatory.runtime.run import Run


class PipelineTimer(PipelinePlugin):
    title = "Measuring a pipeline's call"

    def on_attach(self) -> None:
        self._peaks = self.share(Peaks(self.guarded))
        self._trace: CallTrace | None = None
        self.patches.on_undo(self._drop_trace)
        self.wrap(PipelineStage.CALL, self._call)
        self.wrap(PipelineStage.COMPONENT, self._component)
        self.wrap(PipelineStage.SCHEDULER_STEP, self._scheduler_step)

    def on_attempt_failed(self) -> None:
        assert self._trace
        self._trace.discard_attempt()
        self._peaks.of_call.clear()

    def on_retry(self) -> None:
        assert self._trace
        self._trace.timeline.enter("other")
        self._peaks.transient.clear()  # a remedy changes them

    def _call(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        with self.loop.run().evaluating():
            return self._traced(call, *args, **kwargs)

    def _traced(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        run, outcome = self.loop.run(), "ok"
        self._trace, previous = CallTrace(self.loop.name, run, self.loop.device), run.timeline.phase
        self._peaks.of_call = {}
        run.timeline.enter("evaluate" if self.loop.is_within_training() else "forward")
        try:
            return call(*args, **kwargs)
        except BaseException as error:
            outcome = outcome_of(error)
            raise
        finally:
            run.timeline.enter(previous)
            if self._trace:  # unless this plugin was turned off on the way
                self.guarded(self._trace.finish, outcome, self._peaks.of_call)
            self._drop_trace()

    def _component(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        trace, component = self._trace, self.loop.component
        assert trace and component
        trace.calls[component.label] += 1
        trace.has_computed = True
        trace.timeline.enter(component.label)
        with Patches() as patches:
            is_first = trace.calls[component.label] == 1
            finish = self._peaks.measure(component, self.loop.allocator, patches) if is_first else None
            output = call(*args, **kwargs)
            if finish:
                finish()
        trace.timeline.enter("other")
        return output

    def _scheduler_step(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        trace = self._trace
        assert trace
        trace.timeline.enter(SCHEDULER)
        output = call(*args, **kwargs)
        trace.steps += trace.has_computed or not trace.steps  # several schedulers in a row are one step
        trace.has_computed = False
        self.guarded(trace.add_latents, output)  # it allocates
        trace.timeline.enter("other")
        return output

    def _drop_trace(self) -> None:
        if self._trace:
            self._trace.timeline.close()
        self._trace = None


class Peaks:
    """What each component needs on top of what was in use, by the shape of its input.

    The allocator's peak is shared and never reset, so it tells only when a component raises it. The first time with a
    shape, memory is therefore also read after each layer.
    """

    def __init__(self, guarded: Call) -> None:
        self._guarded = guarded
        self.transient: dict[tuple[object, ...], int] = {}
        self.of_call: dict[str, int] = {}  # by label, with all that was in use

    @property
    def highest(self) -> int | None:
        return max(self.of_call.values(), default=None)

    def measure(self, component: Component, allocator: AllocatorProbe | None, patches: Patches) -> Call | None:
        """Returns what to call when the component is done."""
        if allocator is None or component.module is None or (before := allocator.read()) is None:
            return None
        key = component.label, id(component.module), component.shape
        peak = before.allocated + self.transient.get(key, 0)

        def sample() -> None:
            nonlocal peak
            if memory := allocator.read():
                peak = max(peak, (memory.peak or 0) if memory.peak != before.peak else memory.allocated)

        def after_layer(*hook_arguments: object) -> None:
            if not torch.compiler.is_compiling():
                self._guarded(sample)

        def finish() -> None:
            sample()
            if len(self.transient) > 256:
                self.transient.clear()
            self.transient[key], self.of_call[component.label] = peak - before.allocated, peak

        if key not in self.transient and not is_compiled(component.module):
            for layer in component.module.modules():
                patches.on_undo(layer.register_forward_hook(after_layer).remove)
        return finish


class CallTrace:
    """The times and counts of one call."""

    def __init__(self, name: str, run: Run, device: torch.device) -> None:
        self._name, self._run = name, run
        self.timeline = Timeline(device, run.timeline.origin, perf_counter(), times_gc=False)
        self.timeline.tally.open()
        self._sums = IntervalStats(self.timeline.device)
        self.calls: Counter[str] = Counter()
        self.has_computed = False  # since the last scheduler step
        self.steps = 0
        self._is_float16 = False

    def discard_attempt(self) -> None:
        """Books all so far as recovery."""
        self.timeline.rebook(0, "recovery")
        self._sums, self.steps, self.has_computed = IntervalStats(self.timeline.device), 0, False
        self.calls.clear()

    def finish(self, outcome: str, peaks: dict[str, int]) -> None:
        resolve = functools.partial(self._resolved, outcome, self._run.step(), peaks)
        self._run.emit(_PendingCall(self.timeline.cut(self._sums), resolve))

    def add_latents(self, output: Any) -> None:
        if isinstance(output, dict | tuple | list):
            output = next(iter(output.values() if isinstance(output, dict) else output), None)
        latents = getattr(output, "prev_sample", output)
        if isinstance(latents, torch.Tensor) and latents.is_floating_point() and not latents.is_meta:
            self._is_float16 |= latents.dtype == torch.float16 or _autocasts_to_float16(latents.device.type)
            self._sums.add_value(str(self.steps), latents.detach().sum(dtype=torch.float32))  # any NaN shows in it

    # On the background thread.

    def _resolved(self, outcome: str, step: int | None, peaks: dict[str, int], interval: Interval) -> PipelineCall:
        if bad := [int(number) for number, total in interval.values.items() if not math.isfinite(total)]:
            message = (
                f"The latents of {self._name} were NaN or infinite from denoising step {min(bad)} of {self.steps}."
            )
            advice = "Load the pipeline in bfloat16 or float32 rather than float16." if self._is_float16 else None
            action, at = "The call went on.", step if self._run.info.kind == "train" else min(bad)
            found = finding("nonfinite-latents", at, message, action, advice=advice, denoising_step=min(bad))
            self._run.report(found)
        uses = {
            label: ComponentUse(n, interval.seconds.get(label, 0.0), peaks.get(label))
            for label, n in self.calls.items()
        }
        segments = _by_step([segment for segment in interval.segments if segment.phase != "other"])
        return PipelineCall(
            self._name, interval.start, interval.duration, self.steps, outcome, uses, interval.traffic, step, segments
        )


def _autocasts_to_float16(device: str) -> bool:
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return is_on and torch.get_autocast_dtype(device) == torch.float16


class _PendingCall:
    def __init__(self, pending: PendingInterval, convert: Callable[[Interval], PipelineCall]) -> None:
        self.ready, self._pending, self._convert = pending.ready, pending, convert

    def resolve(self) -> PipelineCall:
        return self._convert(self._pending.resolve())


def _by_step(segments: list[Segment]) -> list[Segment]:
    """A denoising step is a scheduler step with the forward passes of the denoiser before it."""
    result: list[Segment] = []
    waiting: list[Segment] = []
    for segment in segments:
        if segment.phase == SCHEDULER and waiting:
            first = next(i for i, before in enumerate(waiting) if before.phase == waiting[-1].phase)
            start = waiting[first].start
            result += [*waiting[:first], Segment(DENOISING_STEP, start, segment.start + segment.seconds - start)]
            result += [*waiting[first:], segment]
            waiting = []
        else:
            (result if segment.phase == SCHEDULER else waiting).append(segment)
    return result + waiting
