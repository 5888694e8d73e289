"""A pipeline's remedies: one more when memory runs short, one fewer when there is room, and a finding for each."""

from collections.abc import Callable
from typing import Any

import torch

from observatory.core.findings import Finding, Repeats, finding
from observatory.core.oom import is_oom
from observatory.core.settings import Settings
from observatory.core.text import size
from observatory.integrations.diffusers import components
from observatory.integrations.diffusers.offload import Offload
from observatory.integrations.diffusers.vae_remedies import VaeSlicing, VaeTiling
from observatory.memory.failure import Failure
from observatory.memory.gauges import Gauges
from observatory.memory.remedies import kernels
from observatory.memory.remedies.remedy import Remedy
from observatory.memory.remedies.stack import RemedyStack
from observatory.memory.retry import until_it_fits
from observatory.probes import census
from observatory.probes.allocator import AllocatorProbe
from observatory.probes.host import HostProbe

_PATIENCE = 2  # calls
_ADVICE = "Fewer or smaller images a call, torch_dtype=torch.bfloat16, or a larger device."


class Fallback:
    def __init__(self, pipe: Callable[[], Any], settings: Settings, send: Callable[[Finding], None]) -> None:
        self._pipe, self._settings, self._send = pipe, settings, send
        host = HostProbe(settings.host_memory_limit)
        gauges = self.gauges = Gauges(torch.device("cpu"), None, host, settings.allows("reclaim"))
        self.offload = Offload(gauges, pipe)
        remedies = [VaeSlicing(gauges, pipe), self.offload]
        self._remedies: list[Remedy] = [remedy for remedy in remedies if settings.allows(remedy.switch)]
        if settings.vae_tiling and settings.mode == "fix" and not settings.exact:
            self._remedies.append(VaeTiling(gauges, pipe))  # last, since it alone changes pixels
        self.stack = RemedyStack(self._remedies, _PATIENCE)
        self._repeats, self._kernels_changed = Repeats(), False
        self._size_of_call: object = None
        self._need: int | None = None  # of the last call, beside what was in use before it

    def aim_at(self, device: torch.device, allocator: AllocatorProbe | None) -> None:
        """Under our offload the weights are on the host, and that is not where they compute."""
        if device.type != "meta" and (self.offload.mode is None or device.type != "cpu"):
            self.gauges.device, self.gauges.allocator = device, allocator

    def reset(self) -> None:
        """Takes off every remedy of ours. What was offloaded is left on the host."""
        for remedy in self.stack.engaged:
            if remedy is not self.offload:
                remedy.lift()
        self.offload.forget()
        self.stack, self._need = RemedyStack(self._remedies, _PATIENCE), None

    def can_offload(self, failure: Failure) -> bool:
        if obstacle := self.offload.obstacle(failure):
            self.stack.obstacles[self.offload.switch] = obstacle
        return not obstacle

    def add_remedy(self, failure: Failure) -> Remedy | None:
        """A mode of offload that does not even fit at rest gives way to the next."""
        self._need = None
        if failure.phase != "move":
            self.offload.note_places()
        return until_it_fits(
            lambda: self.stack.engage_next(failure, self.gauges.room(fresh=True)),
            lambda error: self.gauges.failure_of(error, "move"),
        )

    def uncompile(self) -> bool:
        if self._settings.exact:
            self.stack.obstacles[self.offload.switch] = "it breaks fullgraph=True, and exact=True keeps compilation on"
        else:
            self.offload.uncompile()
        return self.offload.is_uncompiled

    def step_down_to(self, height: int) -> None:
        """Remedies that did not save a call would only slow the next."""
        self.gauges.reclaim()
        while self.stack.depth > height:
            self.stack.lift_newest()
        self.offload.refine()

    def before_move(self, device: torch.device, allocator: AllocatorProbe | None) -> None:
        self.reset()
        self.aim_at(device, allocator)
        self.offload.note_places()

    def before_call(self, size_of_call: object) -> None:
        """Makes room where the last call, if it had the same size, shows that this one cannot fit."""
        is_alike, self._size_of_call = size_of_call == self._size_of_call, size_of_call
        memory = self.gauges.read(fresh=True) if self._need and is_alike else None
        if not (memory and memory.capacity and self._need) or memory.allocated + self._need <= memory.capacity:
            return
        self.offload.send_home()
        freed = self.gauges.reclaim()
        if freed.garbage and self._repeats.speaks():
            message = f"{size(memory.allocated)} of {size(memory.capacity)} was in use before a call."
            self._send(
                finding("memory-reclaimed", None, message, f"{freed}.", freed_bytes=freed.garbage, **freed.evidence())
            )
        need, room = self._need, self.gauges.room(fresh=True)
        if need > room and self.add_remedy(Failure("call", False, need - room, memory)):
            self.report(
                f"A call needs {size(need)}, and {self.offload.device} has {size(room)} free.", has_new_remedy=True
            )

    def after_call(self, need: int | None, elements: int, was_clean: bool) -> None:
        self._need = need
        if not self._kernels_changed and (refusals := self._silent_refusals()):
            self._kernels_changed = True
            self._send(kernels.kernel_changed(refusals, None, self._settings.exact))
        before = self.offload.describe()
        try:
            lifted = was_clean and self.stack.after_clean_step(self.gauges.room(fresh=True), elements)
        except Exception as error:
            if not is_oom(error):
                raise
            return
        if lifted:
            self._need, name = None, before if lifted is self.offload else lifted.label
            self._send(
                finding("remedy-lifted", None, "There is room again.", f"Stepped down from {name}.", remedy=name)
            )

    def report(self, message: str, has_new_remedy: bool) -> None:
        if not (has_new_remedy or self._repeats.speaks()):
            return
        remedies = self.stack.engaged
        names = [remedy.describe() for remedy in remedies]
        exact, effect = all(remedy.exact for remedy in remedies), "The output is that of a larger device."
        if not exact:
            effect = f"This is inexact: {'; '.join(filter(None, (remedy.caveat() for remedy in remedies)))}."
        elif self.offload.is_uncompiled:
            exact, effect = False, "This is inexact: offload breaks fullgraph=True, so calls run uncompiled."
        elif self._silent_refusals():
            exact, effect = False, f"This is inexact: {kernels.CHANGED}."
        means = " and ".join(names) or "the memory that was reclaimed"
        code = "offload-fallback" if has_new_remedy else "oom-recovered"
        self._send(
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
        reasons = "; ".join(f"{switch}: {reason}" for switch, reason in self.stack.obstacles.items())
        action = f"No remedy is left ({reasons})." if reasons else "No remedy is left."
        action = action if self._settings.allows("replay") else self._settings.why_not("replay")
        advice = _ADVICE + " vae_tiling=True allows tiles, which change pixels." * (not self._settings.vae_tiling)
        self._send(
            finding("oom-fatal", None, f"{message} Weights: {weights}.", action, advice=advice, weights_bytes=sizes)
        )

    def _silent_refusals(self) -> int:
        return kernels.silent_failures(self.gauges.allocator, components.working(self._pipe()).values())
