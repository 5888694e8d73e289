"""Trainer's checkpoints, as the engine's `Checkpoints`."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from observatory.compat import transformers as compat
from observatory.core.patching import Call, Patches, temporarily

_BEST = ("best_metric", "best_model_checkpoint", "best_global_step")
_HARMLESS = {"save_total_limit": None, "save_only_model": False}


class TrainerCheckpoints:
    can_save = True

    def __init__(self, trainer: Callable[[], Any]) -> None:
        self._trainer = trainer
        self.trial: Any = None
        self._requested: dict[int, Path] = {}
        self._earlier_best: tuple[int, dict[str, Any]] | None = None  # with the step of the evaluation that followed

    def folder(self, step: int) -> Path:
        return compat.output_dir(self._trainer(), self.trial) / f"checkpoint-{step}"

    def save(self, folder: Path) -> None:
        with self._redirected(folder.parent, **_HARMLESS):
            compat.save_checkpoint(self._trainer(), self.trial)

    def request(self, step: int, folder: Path) -> None:
        self._requested = {step: folder}
        self._trainer().control.should_save = True

    @contextlib.contextmanager
    def set_aside(self, folder: Path) -> Iterator[None]:
        state = self._trainer().state
        if self._earlier_best and self._earlier_best[0] == state.global_step:
            vars(state).update(self._earlier_best[1])  # a model that predicts one class can score best
        with self._redirected(folder, save_total_limit=1), temporarily(state, best_model_checkpoint=None):
            yield

    def read_to_host(self, load: Call) -> Any:
        """With several ranks Trainer reads the optimizer's file straight to its device, even "cpu:0", which fails."""
        with Patches() as patches:
            patches.hook(torch, "load", lambda call, *args, **kwargs: call(*args, **kwargs | {"map_location": "cpu"}))
            return load()

    def around_saving(self, call: Call, model: Any, trial: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.trial, folder = trial, self._requested.get(self._trainer().state.global_step)
        with self._redirected(folder.parent, **_HARMLESS) if folder else contextlib.nullcontext():
            return call(model, trial, *args, **kwargs)

    def note_best(self) -> None:
        """Before an evaluation is ranked."""
        state = self._trainer().state
        if not self._earlier_best or self._earlier_best[0] != state.global_step:
            self._earlier_best = (
                state.global_step,
                {name: value for name, value in vars(state).items() if name in _BEST},
            )

    @contextlib.contextmanager
    def _redirected(self, parent: Path, **arguments: object) -> Iterator[None]:
        trainer = self._trainer()
        with (
            temporarily(trainer, **{compat.OUTPUT_DIR: lambda trial=None: str(parent)}),
            temporarily(trainer.args, push_to_hub=False, **arguments),
        ):
            yield
