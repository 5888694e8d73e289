"""Which of a script's calls are its loop's, and how one becomes a stage."""

import threading
from dataclasses import replace
from enum import Enum
from typing import Any

from observatory.core.errors import NonFiniteError
from observatory.core.findings import Finding
from observatory.core.isolation import ErrorCopy, isolated
from observatory.core.oom import is_oom
from observatory.core.patching import Call
from observatory.engine.engine import Engine
from observatory.engine.steps import Steps
from observatory.integrations.torch.facts import ScriptFacts
from observatory.probes.streams import is_capturing
from observatory.runtime.run import Run, open_runs


class Listener(ScriptFacts):
    run: Run
    engine: Engine
    steps: Steps

    def __init__(self) -> None:
        self.thread = threading.current_thread()
        self.is_busy = False  # within a call whose own calls are not the script's, such as a fetch
        self.is_open, self.is_certain = True, False  # the latter once it is known that this loop trains
        self._error: ErrorCopy | None = None  # that has left one of our stages, with no progress since
        self._failed_step = 0

    @property
    def is_own_thread(self) -> bool:
        return threading.current_thread() is self.thread

    @property
    def is_listening(self) -> bool:
        if self.is_busy or not self.is_open or not self.is_own_thread:
            return False
        runs = open_runs()  # a Trainer that works within the loop has a run of its own
        return self.run in runs and all(run.lasts_until_exit for run in runs) and not is_capturing(self.run.device)

    def follow(self, method: Call, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        """Returns `method(call, ...)`, or just `call(...)` where that call is not this loop's."""
        if not self.is_listening:
            return call(*args, **kwargs)
        try:
            return isolated(method, self._fail, call, *args, **kwargs)
        except Exception as error:
            if self.is_open and (is_oom(error) or isinstance(error, NonFiniteError)):
                self._error, self._failed_step = ErrorCopy.of(error), self.steps.meter.step
            raise

    def stage(self, stage: Enum, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        self.is_busy = True
        try:
            return self.engine.call(stage, call, *args, **kwargs)
        finally:
            self.is_busy = False

    def during(self, phase: str, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        self.is_busy = True
        try:
            return self.run.timeline.during(phase, call, *args, **kwargs)
        finally:
            self.is_busy = False

    def report(self, found: Finding) -> None:
        self.run.report(found if found.step else replace(found, step=self.steps.number or None))

    def _fail(self, error: Exception) -> None:
        raise NotImplementedError
