"""A checkpoint that the script did not ask for. It overwrites none, rotates none away, and is not pushed to the Hub."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from observatory.core.patching import Call, Patches
from observatory.distributed import ranks
from observatory.integrations.transformers.part import Part


class EmergencyCheckpoint:
    def __init__(self, part: Part, step: int) -> None:
        self._part, self._step = part, step
        self._trial = part.session.loop and part.session.loop.trial
        root = Path(part.trainer._get_output_dir(self._trial))
        parents = itertools.chain([root], (root / f"_emergency-{number}" for number in itertools.count(1)))
        free = next(path for parent in parents if not (path := parent / f"checkpoint-{step}").exists())
        # A slower rank would find the folder that a quicker one has begun to write.
        self.folder = Path(ranks.agree(f"emergency/{part.session.run.info.id}/{step}", str(free)))

    def save(self) -> None:
        trainer = self._part.trainer
        with self._harmless():
            trainer._save_checkpoint(trainer.model_wrapped, self._trial)

    def request(self) -> None:
        """Has Trainer's loop save it, once the callbacks of this step have run."""
        self._part.loop_patches.wrap(self._part.trainer, "_save_checkpoint", self._save_checkpoint)
        self._part.trainer.control.should_save = True

    def _save_checkpoint(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        with self._harmless() if self._part.trainer.state.global_step == self._step else contextlib.nullcontext():
            return call(*args, **kwargs)

    @contextlib.contextmanager
    def _harmless(self) -> Iterator[None]:
        trainer = self._part.trainer
        with Patches() as patches:
            patches.wrap(trainer, "_get_output_dir", lambda call, trial=None: str(self.folder.parent))
            for name, value in {"save_total_limit": None, "push_to_hub": False, "save_only_model": False}.items():
                patches.set(trainer.args, name, value)
            yield
