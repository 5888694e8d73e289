"""Keeps a run from resuming at a checkpoint that is not whole. It deletes nothing."""

import contextlib
import functools
import math
import os
from pathlib import Path
from typing import Any

from observatory.compat import transformers as compat
from observatory.core.errors import CheckpointError
from observatory.core.patching import Call, temporarily
from observatory.core.text import listed
from observatory.distributed import ranks
from observatory.engine.order import Stage
from observatory.integrations.transformers.plugin import TrainerPlugin
from observatory.integrations.transformers.resume.checkpoint_files import (
    checkpoints_in,
    faults_of,
    saved_arguments,
    step_of,
)
from observatory.integrations.transformers.targets import TrainerStage

_SWITCH = "torn-checkpoints"
_Search = tuple[dict[Path, list[str]], Path | None]  # those passed over, with their faults, and the first that serves


class TornCheckpoints(TrainerPlugin):
    title = "Checking checkpoints"

    def on_attach(self) -> None:
        self.wrap(TrainerStage.CHOOSE_CHECKPOINT, lambda call, asked: call(self._choose(asked)))

    def _choose(self, asked: Any) -> Any:
        if asked is True:
            return self._newest_whole()
        is_folder = isinstance(asked, str | os.PathLike) and Path(asked).is_dir()
        if is_folder and (faults := self._faults(Path(asked), needs_optimizer=False)):
            fixes = self.settings.allows(_SWITCH)
            self._name(Path(asked), faults, "The run was not started." if fixes else self.settings.why_not(_SWITCH))
            if fixes:
                whole = next((path for path in checkpoints_in(Path(asked).parent) if not self._faults(path)), None)
                hint = f" The last whole one is {whole}." if whole else ""
                raise CheckpointError(
                    f"Cannot resume from {asked}: {listed(faults)}.{hint} To let Trainer try it all the same, "
                    f'pass disable="{_SWITCH}" to the callback.'
                )
        return asked

    def on_train_start(self) -> None:
        path = self.loop.plan and self.loop.plan.resume_from_checkpoint
        if self.loop.is_late and path and (faults := self._faults(Path(path), needs_optimizer=False)):
            self._name(
                Path(path), faults, "The callback was added too late to pass over it, so the run goes on from it."
            )

    def _newest_whole(self) -> Any:
        torn, whole = self._look_back()
        if self.trainer.args.world_size > 1 and self.trainer.args.save_on_each_node:  # else all see the same files
            with contextlib.suppress(ranks.NoAnswerError):
                torn, whole = self._look_back_together(torn, whole)
        elif whole is None:  # Trainer does without an optimizer's files, and the resume then says so
            torn, whole = self._look_back(needs_optimizer=False)
        fixes = self.settings.allows(_SWITCH)
        action = f"Resumed from {whole.name} instead. Nothing was deleted." if whole else "No whole checkpoint is left."
        for path, faults in torn.items():
            self._name(path, faults, action if fixes else self.settings.why_not(_SWITCH), fixes and bool(whole))
        if not torn or not fixes:
            return True
        if whole is None:
            details = "; ".join(f"{path.name}: {listed(faults)}" for path, faults in torn.items())
            raise CheckpointError(f"No whole checkpoint in {self.trainer.args.output_dir} to resume from. {details}.")
        self._torn_step = max(map(step_of, torn))
        self.wrap(Stage.SAVE_CHECKPOINT, self._save_checkpoint)
        return str(whole)

    def _look_back(self, from_step: float = math.inf, needs_optimizer: bool = True) -> _Search:
        torn: dict[Path, list[str]] = {}
        for path in checkpoints_in(Path(self.trainer.args.output_dir)):
            elsewhere = ["another rank has no whole copy of it"] if step_of(path) > from_step else []
            if not (faults := self._faults(path, needs_optimizer) or elsewhere):
                return torn, path
            torn[path] = faults
        return torn, None

    def _look_back_together(self, torn: dict[Path, list[str]], whole: Path | None) -> _Search:
        """Each node may have a disk of its own. They go back until none has to go further."""
        bound = None
        while True:
            own = step_of(whole) if whole else -1
            before, bound = bound, ranks.least(f"checkpoint/{self.run.info.id}/{bound}", own)
            if bound == before:
                return torn, whole
            if own > bound:
                torn, whole = self._look_back(bound)

    def _save_checkpoint(self, call: Call) -> Any:
        if self.trainer.state.global_step >= self._torn_step:
            return call()
        # Rotation keeps the highest numbers, so it would delete the whole checkpoints and keep the torn one.
        with temporarily(self.trainer.args, save_total_limit=None):
            return call()

    def _faults(self, path: Path, needs_optimizer: bool = True) -> list[str]:
        overrides, args = functools.partial(compat.overrides, self.trainer), self.trainer.args
        own_optimizer = overrides(compat.SAVE_OPTIMIZER) or overrides(compat.LOAD_OPTIMIZER)
        model_only = not needs_optimizer or saved_arguments(path).get("save_only_model", args.save_only_model)
        return faults_of(path, args.world_size, model_only, overrides(compat.LOAD_WEIGHTS), own_optimizer)

    def _name(self, path: Path, faults: list[str], action: str, corrected: bool = False) -> None:
        message = f"{path.name} is not whole: {listed(faults)}."
        self.report(
            "checkpoint-incomplete", message, action, corrected=corrected, checkpoint=str(path), faults=faults[:20]
        )
