"""What the retry loop does between two attempts at a pipeline's call, or at its move."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from observatory.core.oom import is_oom
from observatory.core.patching import Call
from observatory.integrations.diffusers import components, group_offload
from observatory.integrations.diffusers.fallback import Fallback
from observatory.integrations.diffusers.loop import PipelineLoop
from observatory.integrations.diffusers.offload import is_misplaced
from observatory.memory.failure import Failure
from observatory.memory.retry import until_it_fits
from observatory.snapshots.snapshot import Snapshot


class CallRetries:
    """The first retry only reclaims memory. Each further one adds a remedy."""

    def __init__(self, loop: PipelineLoop, fallback: Fallback, snapshot: Snapshot | None, guarded: Call) -> None:
        """Without a snapshot the failure is only explained. `guarded` is the plugin's."""
        self._loop, self._fallback, self._snapshot, self._guarded = loop, fallback, snapshot, guarded
        self._offload, self._height = fallback.offload, fallback.stack.depth
        self._failure: Failure | None = None  # the latest that was for lack of memory
        self._has_new_remedy = False
        self.cause: str | None = None  # of the first failure
        self.used_before = 0  # bytes, when the latest attempt began

    def run(self, call: Call) -> Any:
        output = until_it_fits(partial(self._attempt, call), self._make_room, is_retried=self._is_retried)
        if self.cause:
            self._fallback.report(self.cause, self._has_new_remedy)
        return output

    def _attempt(self, call: Call) -> Any:
        self.used_before = self._fallback.gauges.used()
        with torch.compiler.set_stance("force_eager") if self._offload.is_uncompiled else nullcontext():
            return call()

    def _is_retried(self, error: Exception) -> bool:
        """Also the errors that our own offload has caused."""
        if is_oom(error) or (self._has_new_remedy and is_misplaced(error)):
            return True
        return bool(self._offload.misplaced_component(error)) or self._offload.breaks_graph(error)

    def _make_room(self, error: Exception) -> bool:
        offload, gauges, component = self._offload, self._fallback.gauges, self._loop.component
        misplaced, broke_graph = offload.misplaced_component(error), offload.breaks_graph(error)
        label, rows = (component.label, component.shape[0]) if component else ("The pipeline", 0)
        phase = "vae" if label.startswith("vae") and not misplaced else "call"
        failure = gauges.failure_of(error, phase, self._loop.largest_input, rows)
        self._failure = failure if is_oom(error) else self._failure or failure
        only_reclaims = not (self.cause or misplaced or broke_graph)
        if broke_graph:
            self.cause = self.cause or f"The hooks of {offload.mode} broke a graph that was compiled whole."
        elif misplaced:
            self.cause = self.cause or f"{misplaced} met tensors on two devices under {offload.mode}."
        self.cause = self.cause or gauges.what_happened(failure, label)
        self._loop.attempt_failed()
        if not self._guarded(self._prepare, self._failure, only_reclaims, misplaced, broke_graph):
            self._fallback.give_up(self.cause)
            self._guarded(self._fallback.step_down_to, self._height)
            return False
        self._has_new_remedy |= not only_reclaims
        self._loop.retry()
        return True

    def _prepare(self, failure: Failure, only_reclaims: bool, misplaced: str | None, broke_graph: bool) -> bool:
        fallback = self._fallback
        if self._snapshot is None:
            return False
        for module in components.modules_of(self._loop.pipe).values():
            group_offload.send_home(module)
        if broke_graph:
            if not fallback.uncompile():
                return False
        elif not (only_reclaims or (misplaced and self._offload.coarsen(misplaced)) or fallback.add_remedy(failure)):
            return False
        self._snapshot.restore()
        fallback.gauges.reclaim()
        return True


class MoveRetries:
    """A move is tried again if garbage was in its way. Otherwise offload takes its place."""

    def __init__(self, loop: PipelineLoop, fallback: Fallback, to_host: Call, guarded: Call) -> None:
        self._loop, self._fallback, self._to_host, self._guarded = loop, fallback, to_host, guarded
        self._cause: str | None = None
        self._is_offloaded = False

    def run(self, move: Call) -> Any:
        moved = until_it_fits(lambda: self._loop.pipe if self._is_offloaded else move(), self._make_room)
        if self._cause and self._is_offloaded:
            self._fallback.report(self._cause, has_new_remedy=True)
        return moved

    def _make_room(self, error: Exception) -> bool:
        gauges, is_first = self._fallback.gauges, self._cause is None
        failure = gauges.failure_of(error, "move")
        self._cause = gauges.what_happened(failure, "Moving the pipeline")
        if self._loop.settings.allows("replay"):
            if is_first and gauges.reclaim().garbage:
                return True
            self._is_offloaded = bool(self._guarded(self._offload, failure))
        if not self._is_offloaded:  # under guard, or the move to the host would pass for the user's
            self._guarded(self._fallback.give_up, self._cause)
        return self._is_offloaded

    def _offload(self, failure: Failure) -> bool:
        if not self._fallback.can_offload(failure):
            return False
        self._to_host()
        return self._fallback.add_remedy(failure) is not None
