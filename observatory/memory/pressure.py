"""Watches device and host memory between steps, and acts before the limit."""

import math
from pathlib import Path
from typing import NamedTuple

from observatory.core.events import HostMemory
from observatory.core.findings import Repeats
from observatory.core.text import size
from observatory.detectors.leak import Leak, LeakDetector
from observatory.detectors.pressure import Backoff, Demand
from observatory.memory.emergency import emergency_folder
from observatory.memory.failure import Failure
from observatory.memory.plugin import MemoryPlugin
from observatory.memory.remedies.remedy import UNAFFECTED
from observatory.memory.training_remedies import TrainingRemedies
from observatory.probes.pacing import Paced

_LEAST_DEVICE_LEAK = 2 << 20
_LEAST_HOST_LEAK = 32 << 20
_LAST_STEPS = 10  # from this far before a limit that kills, a checkpoint is saved
_PLENTY = 0.6  # of the threshold. Above it, and for a while after use has grown, every step is sampled.
_ALERT_STEPS = 32
_FAR_OFF = 1_000_000  # steps, in a run with no plan
_NOTABLE = 0.001  # of the capacity


class _Level(NamedTuple):
    used: int  # against the capacity
    own: int  # by this process
    capacity: int
    source: str


class _Memory:
    def __init__(self, kind: str, least_leak: int) -> None:
        self.kind, self.least_leak, self.highest = kind, least_leak, 0
        self.demand, self.backoff, self.repeats = Demand(), Backoff(), Repeats()
        self.leaks: LeakDetector | None = LeakDetector(least_leak)
        self.may_grow_until = 0  # a step
        self.lowest: float = math.inf  # in use after an update, since the last reclaiming
        self.was_reclaimed = False


class PressureWatch(MemoryPlugin):
    title = "Watching memory pressure"
    checks = "memory growth"
    only_when_sampled = ("on_step_start", "on_step_end")

    def on_train_start(self) -> None:
        run = self.run
        self._device, self._host = _Memory("device", _LEAST_DEVICE_LEAK), _Memory("host", _LEAST_HOST_LEAK)
        self._computing = self._device if run.allocator else self._host
        self._host_limit = Paced(self._read_host_limit)
        self._ooms: int | None = None
        self._checkpoint: Path | None = None  # due after this step
        self._states = 0
        self._looked_at, self._alert_until = -1, 0  # in updates

    def on_before_backward(self) -> None:
        if self.loop.is_last_micro_batch:  # the last micro-batch holds gradients and activations both
            self._computing.demand.sample(self.gauges.used())

    def on_step_end(self) -> None:
        if self._looked_at != self.steps.tracker.updates - 1:
            return
        if memory := self.steps.meter.memory:
            self._device.demand.end_step(memory.allocated, memory.peak, had_oom=memory.ooms != self._ooms)
            self._device.lowest = min(self._device.lowest, memory.allocated)
        elif self._computing is self._host:
            self._host.demand.end_step(used := self.gauges.used(), None, had_oom=False)
            self._host.lowest = min(self._host.lowest, used)
        if self._checkpoint:
            self.loop.checkpoints.request(self.loop.global_step, self._checkpoint)
            self._checkpoint = None

    def on_step_start(self) -> None:
        updates = self.steps.tracker.updates
        self._steps_since, self._looked_at = max(updates - self._looked_at, 1), updates
        self._forget_growth_of_the_optimizer()
        self._look()
        if updates < self._alert_until:
            self.steps.sample_closely()

    def _forget_growth_of_the_optimizer(self) -> None:
        """Layers that are unfrozen one by one get their state one by one, which is no leak."""
        known, self._states = self._states, len(getattr(self.loop.torch_optimizer, "state", ()))
        for memory in (self._device, self._host):
            if memory.leaks and 0 < known < self._states:
                memory.leaks.reset()

    def _look(self) -> None:
        if memory := self.run.read_memory():
            self._ooms = memory.ooms
            if memory.capacity:
                self._check(
                    self._device, _Level(memory.allocated, memory.allocated, memory.capacity, "capacity"), memory.peak
                )
        if probe := self.run.host:
            # The limit's files are slow to read, so between readings this process's own growth is added.
            is_calm = self._looked_at >= self._alert_until
            (host, own_then), own = self._host_limit(sparingly=is_calm), probe.private_bytes()
            self._check(self._host, _Level(host.used + own - own_then, own, host.limit, host.source), None)

    def _read_host_limit(self) -> tuple[HostMemory, int]:
        probe = self.run.host
        assert probe
        return probe.read(), probe.private_bytes()

    def _check(self, memory: _Memory, level: _Level, peak: int | None) -> None:
        step = self.steps.number or 0
        memory.demand.begin_step(level.own, peak)
        if self._looked_at:
            memory.lowest = min(memory.lowest, level.own)
        has_grown = level.own > memory.highest + memory.least_leak // _ALERT_STEPS
        if has_grown or self._looked_at >= self._alert_until:  # so an old peak hides no later growth
            memory.highest = level.own
        if has_grown or memory.demand.need(level.used) >= _PLENTY * self.settings.pressure_threshold * level.capacity:
            self._alert_until = self._looked_at + _ALERT_STEPS
        if leak := step >= memory.may_grow_until and memory.leaks and memory.leaks.add(level.own, self._steps_since):
            self._name_leak(memory, level, leak)
        elif memory.demand.need(level.used) >= self.settings.pressure_threshold * level.capacity:
            if self._may_hold_garbage(memory, level) and memory.backoff.is_due(step, level.used, level.capacity):
                need = memory.demand.need(level.used)
                level = level._replace(used=level.used - self._reclaim_for(memory, level, "That is near the limit"))
                memory.backoff.note(step, level.used, level.capacity, relief=need - memory.demand.need(level.used))
            if memory.demand.need(level.used) >= self.settings.pressure_threshold * level.capacity:
                self._under_pressure(memory, level)

    def _may_hold_garbage(self, memory: _Memory, level: _Level) -> bool:
        """Steady use that has fitted will fit again. A limit that kills gives no second try, so it gets one anyway."""
        kills = memory is self._host and level.source not in ("ram", "rlimit")
        return level.own - memory.lowest > _NOTABLE * level.capacity or (kills and not memory.was_reclaimed)

    def _reclaim_for(self, memory: _Memory, level: _Level, reason: str) -> int:
        if not self.settings.allows("reclaim"):
            return 0
        timeline = self.run.timeline
        previous = timeline.phase
        timeline.enter("recovery")
        try:
            reclaimed = self.gauges.reclaim()
        finally:
            timeline.enter(previous)
        self._host_limit(fresh=True)
        freed = reclaimed.garbage if memory is self._computing else 0
        freed += reclaimed.host_heap if memory is self._host else 0
        memory.lowest, memory.was_reclaimed = level.own - freed, True
        if freed >= _NOTABLE * level.capacity and memory.repeats.speaks():
            self.report(
                "memory-reclaimed",
                f"{self._describe(memory, level)}. {reason}.",
                f"{reclaimed}.",
                memory=memory.kind,
                freed_bytes=freed,
                occurrences=memory.repeats.count,
                **reclaimed.evidence(),
            )
        if memory is self._host is self._computing:  # the next step will take its heap again
            memory.demand.transient += reclaimed.host_heap
        return freed

    def _under_pressure(self, memory: _Memory, level: _Level) -> None:
        actions = []
        kills_without_error = memory is self._host and level.source != "rlimit"
        if kills_without_error and self.settings.mode == "fix":
            remedies = self.find(TrainingRemedies)
            # A step that has fitted under the machine's limit will fit again. The script's own is one to keep clear of.
            overflows = memory.demand.need(level.used, _LAST_STEPS) >= level.capacity
            must_act = (overflows or level.source == "setting") and memory.demand.transient > 0.05 * level.capacity
            if memory is self._computing and remedies and must_act:
                remedy = remedies.prevent(Failure("forward", True, memory.demand.transient, None))
                actions += [f"Went on with {remedy.describe()}. {remedy.caveat() or UNAFFECTED}"] if remedy else []
            doomed = memory.demand.growth and overflows
            alone = self.loop.strategy.is_alone  # one rank cannot save alone
            if doomed and alone and self.settings.allows("last-checkpoint") and self.first_time("checkpoint"):
                self._checkpoint = emergency_folder(self.loop, self.loop.global_step + 1)
                actions.append(
                    "At this rate the process will soon be killed, so a checkpoint is saved after this step, in "
                    f"{self._checkpoint}."
                )
        if self.first_time(memory.kind) or actions:
            tried = "Reclaiming did not relieve it." if memory.was_reclaimed else "Garbage is collected if that grows."
            # A full device raises an error that can be recovered from, and other processes may be what fills the RAM.
            grave = self.settings.mode == "watch" or (memory is self._host and level.source != "ram") or actions
            self.report(
                "memory-pressure",
                f"{self._describe(memory, level)}.",
                " ".join(actions) or (tried if self.settings.allows("reclaim") else self.settings.why_not("reclaim")),
                severity=None if grave else "info",
                advice=self.loop.smaller_batch(2) if memory is self._computing else _HOST_ADVICE,
                memory=memory.kind,
                used_bytes=level.used,
                transient_bytes=memory.demand.transient or None,
                capacity_bytes=level.capacity,
            )

    def _name_leak(self, memory: _Memory, level: _Level, leak: Leak) -> None:
        assert memory.leaks
        if self._reclaim_for(memory, level, "That has been growing steadily") > leak.grown / 2:
            memory.leaks.reset()
            return
        max_steps, step = self.loop.max_steps, self.steps.number or 0
        end = step + max(int((level.capacity - level.used - memory.demand.transient) / leak.bytes_per_step), 0)
        when = f", {'before' if end <= max_steps else 'after'} the last, {max_steps}" if max_steps else ""
        is_far_off = memory is self._host and end > (100 * max_steps or _FAR_OFF)
        action = "Collecting garbage did not free it." if self.settings.allows("reclaim") else "Nothing was changed."
        filled = self._end_of_first_epoch()
        may_be_a_cache = step - leak.steps / 2 < filled < min(max_steps or end, end - leak.steps)
        if may_be_a_cache:
            action += " It may be a cache that fills in the first epoch, so it is judged again after that."
            memory.leaks.reset()
            memory.may_grow_until = filled
        else:
            memory.leaks = None
        self.report(
            "memory-leak",
            f"{self._place(memory).capitalize()} memory has grown by {size(leak.bytes_per_step)} a step for "
            f"{leak.steps} steps. At this rate it runs out at step {end}{when}.",
            action,
            severity="info" if may_be_a_cache or is_far_off else None,
            memory=memory.kind,
            bytes_per_step=round(leak.bytes_per_step),
            out_of_memory_step=end,
        )

    def _end_of_first_epoch(self) -> int:
        """The step by which this run has seen each row, which after a resume in mid-epoch takes the next. Else 0."""
        tracker = self.steps.tracker
        if tracker.epoch is None or not tracker.epochs:
            return 0
        epochs_left = math.ceil(round(tracker.epoch - tracker.epochs, 6)) + 1 - tracker.epoch
        return int(self.loop.global_step + round(epochs_left * tracker.updates / tracker.epochs))

    def _place(self, memory: _Memory) -> str:
        return "host" if memory is self._host else str(self.run.device)

    def _describe(self, memory: _Memory, level: _Level) -> str:
        limit = f" ({level.source})" if memory is self._host else ""
        text = f"On {self._place(memory)}, {size(level.used)} of {size(level.capacity)}{limit} was in use"
        return f"{text}, and a step needs {size(memory.demand.transient)} more" if memory.demand.transient else text


_HOST_ADVICE = "Use fewer DataLoader workers, keep the dataset memory-mapped, or raise the job's memory limit."
