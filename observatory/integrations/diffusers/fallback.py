"""Climbs a pipeline's ladder after an out-of-memory error or under pressure, and steps down when there is room."""

import traceback
from collections.abc import Callable
from typing import Any

import torch

from observatory.core.findings import Finding, Repeats, finding
from observatory.core.oom import is_host_oom, is_oom, requested_bytes
from observatory.core.settings import Settings
from observatory.core.text import size
from observatory.integrations.diffusers import components
from observatory.integrations.diffusers.offload import Offload
from observatory.integrations.diffusers.vae_remedies import VaeSlicing, VaeTiling
from observatory.memory.failure import Failure
from observatory.memory.gauges import Gauges
from observatory.memory.remedies import kernels
from observatory.memory.remedies.reclaim import Reclaimed, reclaim
from observatory.memory.remedies.remedy import Remedy
from observatory.memory.remedies.stack import RemedyStack
from observatory.probes import census
from observatory.probes.allocator import AllocatorProbe
from observatory.probes.host import HostProbe

_PATIENCE = 2  # calls
_ADVICE = "Fewer or smaller images a call, torch_dtype=torch.bfloat16, or a larger device."


class Fallback:
    def __init__(self, pipe: Callable[[], Any], settings: Settings, say: Callable[[Finding], None]) -> None:
        self._pipe, self._settings, self._say = pipe, settings, say
        self._host = HostProbe(settings.host_memory_limit)
        self.allocator: AllocatorProbe | None = None
        gauges = self._gauges = Gauges(torch.device("cpu"), None, self._host)
        self.offload = Offload(gauges, pipe)
        remedies = [VaeSlicing(gauges, pipe), self.offload]
        self._remedies: list[Remedy] = [remedy for remedy in remedies if settings.allows(remedy.switch)]
        if settings.vae_tiling and settings.mode == "fix" and not settings.exact:
            self._remedies.append(VaeTiling(gauges, pipe))  # last, since it alone changes pixels
        self.ladder = RemedyStack(self._remedies, _PATIENCE)
        self._repeats, self._kernels_changed = Repeats(), False
        self._need: int | None = None  # of the last call, beside what was in use before it

    def aim_at(self, device: torch.device) -> None:
        if device.type != "meta" and (self.offload.mode is None or device.type != "cpu"):
            if device != self.offload.device:
                self.allocator = self._gauges.allocator = AllocatorProbe.of(device)
            self.offload.device = device

    def reset(self) -> None:
        """Takes off every remedy of ours. What was offloaded is left on the host."""
        for remedy in self.ladder.engaged:
            if remedy is not self.offload:
                remedy.lift()
        self.offload.forget()
        self.ladder, self._need = RemedyStack(self._remedies, _PATIENCE), None

    def failure_of(self, error: BaseException, phase: str, rows: int = 0, elements: int = 0) -> Failure:
        memory = self.allocator.read_at(error) if self.allocator else None
        traceback.clear_frames(error.__traceback__)
        return Failure(phase, is_host_oom(error) or memory is None, requested_bytes(error), memory, elements, rows=rows)

    def reclaim(self) -> Reclaimed:
        return reclaim(self.allocator, self._host) if self._settings.allows("reclaim") else Reclaimed(0, 0, 0)

    def can_offload(self, failure: Failure) -> bool:
        if obstacle := self.offload.obstacle(failure):
            self.ladder.obstacles[self.offload.switch] = obstacle
        return not obstacle

    def climb(self, failure: Failure) -> Remedy | None:
        self._need = None
        if failure.phase != "move":
            self.offload.note_places()
        while True:
            try:
                return self.ladder.climb(failure, self._room())
            except Exception as error:
                if not is_oom(error):  # a mode that does not even fit at rest gives way to the next
                    raise
                self.failure_of(error, "move")

    def uncompile(self) -> bool:
        if self._settings.exact:
            self.ladder.obstacles[self.offload.switch] = "it breaks fullgraph=True, and exact=True keeps compilation on"
        else:
            self.offload.uncompile()
        return self.offload.is_uncompiled

    def step_down_to(self, height: int) -> None:
        """Remedies that did not save a call would only slow the next."""
        self.reclaim()
        while self.ladder.height > height:
            self.ladder.step_down()
        self.offload.refine()

    def before_call(self) -> None:
        """The last call's need, on top of what is in use now."""
        memory = self.allocator.read(fresh=True) if self.allocator and self._need else None
        if not (memory and memory.capacity and self._need):
            return
        if memory.allocated + self._need < self._settings.pressure_threshold * memory.capacity:
            return
        self.offload.send_home()
        freed = self.reclaim()
        if freed.garbage and self._repeats.speaks():
            message = f"{size(memory.allocated)} of {size(memory.capacity)} was in use before a call."
            self._say(
                finding("memory-reclaimed", None, message, f"{freed}.", freed_bytes=freed.garbage, **freed.evidence())
            )
        need, room = self._need, self._room()
        if need > room and self.climb(Failure("call", False, need - room, memory)):
            self.report(f"A call needs {size(need)}, and {self.offload.device} has {size(room)} free.", climbed=True)

    def after_call(self, need: int | None, elements: int, was_clean: bool) -> None:
        self._need = need
        if not self._kernels_changed and (refusals := self._silent_refusals()):
            self._kernels_changed = True
            self._say(kernels.name_change(refusals, None, self._settings.exact))
        before = self.offload.describe()
        try:
            lifted = was_clean and self.ladder.after_clean_step(self._room(), elements)
        except Exception as error:
            if not is_oom(error):
                raise
            return
        if lifted:
            self._need, name = None, before if lifted is self.offload else lifted.label
            self._say(finding("remedy-lifted", None, "There is room again.", f"Stepped down from {name}.", remedy=name))

    def what_happened(self, failure: Failure, component: str | None) -> str:
        doing = "Moving the pipeline" if failure.phase == "move" else component or "The pipeline"
        text = f"{doing} ran out of memory on {'the host' if failure.on_host else self.offload.device}"
        if failure.memory and failure.memory.capacity and not failure.on_host:
            text += f", with {size(failure.memory.allocated)} of {size(failure.memory.capacity)} in use"
        return text + "."

    def report(self, message: str, climbed: bool) -> None:
        if not (climbed or self._repeats.speaks()):
            return
        remedies = self.ladder.engaged
        names = [remedy.describe() for remedy in remedies]
        exact, effect = all(remedy.exact for remedy in remedies), "The output is that of a larger device."
        if not exact:
            effect = f"This is inexact: {'; '.join(filter(None, (remedy.caveat() for remedy in remedies)))}."
        elif self.offload.is_uncompiled:
            exact, effect = False, "This is inexact: offload breaks fullgraph=True, so calls run uncompiled."
        elif self._silent_refusals():
            exact, effect = False, f"This is inexact: {kernels.CHANGED}."
        means = " and ".join(names) or "the memory that was reclaimed"
        code = "offload-fallback" if climbed else "oom-recovered"
        self._say(
            finding(
                code,
                None,
                message,
                f"Went on with {means}. {effect}",
                advice=_ADVICE,
                remedies=names or ["reclaim"],
                corrected=True,
                exact=exact,
            )
        )

    def give_up(self, message: str) -> None:
        sizes = {name: census.bytes_of(m.parameters()) for name, m in components.working(self._pipe()).items()}
        weights = ", ".join(f"{name} {size(amount)}" for name, amount in sizes.items())
        reasons = "; ".join(f"{switch}: {reason}" for switch, reason in self.ladder.obstacles.items())
        action = f"No remedy is left ({reasons})." if reasons else "No remedy is left."
        action = action if self._settings.allows("replay") else self._settings.why_not("replay")
        advice = _ADVICE + " vae_tiling=True allows tiles, which change pixels." * (not self._settings.vae_tiling)
        self._say(
            finding("oom-fatal", None, f"{message} Weights: {weights}.", action, advice=advice, weights_bytes=sizes)
        )

    def _silent_refusals(self) -> int:
        return kernels.silent_refusals(self.allocator, components.working(self._pipe()).values())

    def _room(self) -> int:
        memory = self.allocator and self.allocator.read(fresh=True)
        return memory.capacity - memory.allocated if memory and memory.capacity is not None else self._host.room()
