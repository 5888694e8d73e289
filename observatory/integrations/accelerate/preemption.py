"""`save_on_signal` in an Accelerate loop: as the next step starts, when the script's lines for the last are over."""

import re
from pathlib import Path
from typing import Any

from observatory.distributed import ranks
from observatory.guards.preemption import SaveOnSignal


class AccelerateSaveOnSignal(SaveOnSignal):
    loop: Any  # an AccelerateLoop

    def obstacle(self) -> tuple[str, str] | None:
        if self.loop.accelerator.project_dir is None:
            return "the Accelerator has no project_dir to save in", "Pass Accelerator(project_dir=...)."
        return None

    def begin(self) -> None:
        self._updates = 0

    def on_step_start(self) -> None:
        super().on_step_start()
        if self.is_holding and self._updates != self.steps.tracker.updates:
            self._updates = self.steps.tracker.updates
            self.reach()

    def save(self) -> str:
        loop, accelerator = self.loop, self.loop.accelerator
        project, configuration = Path(accelerator.project_dir).absolute(), accelerator.project_configuration
        folder = project / f"checkpoint-{loop.global_step}"  # as diffusers' scripts name theirs
        if configuration.automatic_checkpoint_naming:  # `load_state` does not move the count past the earlier ones
            names = (re.fullmatch(r"checkpoint_(\d+)", each.name) for each in project.glob("checkpoints/*"))
            free = max([configuration.iteration, *(int(name[1]) + 1 for name in names if name)])
            configuration.iteration = int(ranks.agree(f"signal/{self.run.info.id}/at/{loop.global_step}", str(free)))
            folder = project / "checkpoints" / f"checkpoint_{configuration.iteration}"
        was_busy, loop.is_busy = loop.is_busy, False  # so that it is followed as the script's own call would be
        try:
            accelerator.save_state(str(folder))
        finally:
            loop.is_busy = was_busy
        return str(folder)
