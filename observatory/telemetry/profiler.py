"""Writes a torch.profiler trace of the next steps when `observatory profile` asks for one."""

import math
import warnings

import torch

from observatory.compat.profiler import is_profiling
from observatory.core.privacy import describe
from observatory.core.profile_request import ProfileRequest
from observatory.core.text import counted
from observatory.engine.training_plugin import TrainingPlugin


class Profiler(TrainingPlugin):
    title = "Profiling"
    only_when_sampled = ("on_step_start",)

    def on_attach(self) -> None:
        self._profile: torch.profiler.profile | None = None
        self.patches.on_undo(self._finish)

    def on_step_start(self) -> None:
        if self._profile is None:
            if self.run.worker.profile_requests:
                self._start(self.run.worker.profile_requests.popleft())
        elif self.loop.global_step - self._before >= self._request.steps:
            with self.steps.meter.interval("between", "other"):
                self._finish()
        elif self._profile.step_num <= self.loop.global_step:  # an epoch's last fetch starts a step too
            self._profile.step()

    def _start(self, request: ProfileRequest) -> None:
        self._request, self._before = request, self.loop.global_step
        if is_profiling():
            self._refuse("the script is running a profiler of its own")
            return
        kinds = torch.profiler.supported_activities()
        # Another device's would create a context on it.
        activities = [kind for kind in kinds if kind.name in ("CPU", self.loop.device.type.upper())]
        with self.steps.meter.interval("between", "other"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self.run.timeline.progressed = math.inf  # it is no stall
            profile = torch.profiler.profile(
                activities=activities, schedule=lambda _: torch.profiler.ProfilerAction.RECORD
            )
            profile.step_num = self._before + 1
            profile.start()
            self._profile = profile
        self.listen_at_every_step("on_step_start")

    def _finish(self) -> None:
        profile, self._profile = self._profile, None
        if profile is None:
            return
        self.listen_when_sampled("on_step_start")
        self.run.timeline.progressed = math.inf
        first, steps = self._before + 1, profile.step_num - self._before
        path = self.run.folder / f"profile-rank-{self.run.info.rank}-step-{first}.pt.trace.json"
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                profile.stop()
                profile.export_chrome_trace(str(path))
            path.stat()  # the exporter only logs that it has failed
        except (OSError, RuntimeError) as error:
            self._refuse(f"writing it raised {describe(error)}")
            return
        message = f"{counted(steps, 'step')} from step {first} went through torch.profiler, which slows them."
        self.report("profiled", message, f"The trace is {path}.", step=first, request=self._request.id, trace=path.name)

    def _refuse(self, cause: str) -> None:
        self.report("profiled", f"No trace was taken, because {cause}.", "Training goes on.", request=self._request.id)
