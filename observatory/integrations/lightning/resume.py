"""Checks Lightning's own resume, and leaves it as it is."""

from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from observatory.compat.torch import pytree
from observatory.core.authorship import is_library_code
from observatory.core.patching import Call, Patches
from observatory.engine.order import Stage
from observatory.engine.training_plugin import Plugins
from observatory.guards.checks.check import NOTHING_CHANGED, RunCheck

_NEW_DRAWS = "Lightning saves no random state, so shuffling, dropout and augmentation may draw other numbers."
_ADVICE = "Resume from a checkpoint at the end of an epoch, or use torchdata's StatefulDataLoader."


class LightningResume(RunCheck):
    """In mid-epoch Lightning goes on counting batches, but reads its loader from the top."""

    title = "Checking Lightning's resume"

    def on_train_start(self) -> None:
        self._until_checked = Patches()
        self.patches.on_undo(self._until_checked.undo)
        if self._trainer.ckpt_path:
            self.wrap(Stage.FORWARD, self._first_batch, self._until_checked)

    @property
    def _trainer(self) -> Any:
        return self.loop.trainer  # type: ignore[attr-defined]

    def _first_batch(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        self._until_checked.undo()
        self._check(self._trainer)
        return call(*args, **kwargs)

    def _check(self, trainer: Any) -> None:
        step, epoch, done = self.loop.global_step, trainer.current_epoch + 1, trainer.fit_loop.epoch_loop.batch_idx
        place = f"after batch {done} of epoch {epoch}" if done else f"before epoch {epoch}"
        message, action = f"The checkpoint of step {step} stopped {place}.", f"{NOTHING_CHANGED} {_NEW_DRAWS}"
        evidence = {"checkpoint_step": step, "epoch": epoch}
        stateless = [loader for loader in pytree.tree_leaves(trainer.train_dataloader) if not _keeps_state(loader)]
        if not (done and stateless):
            self.report("resumed", message, action, **evidence)
        elif any(map(_begins_at_the_top, stateless)):
            message += " Lightning reads the loader from the top for the batches that are left, so rows repeat and"
            self.report("resume-misplaced", f"{message} others are missed.", action, advice=_ADVICE, **evidence)
        else:
            message += " Unless the dataset or its sampler restores its own place, rows repeat and others are missed."
            self.report("resume-misplaced", message, action, severity="info", advice=_ADVICE, **evidence)


def _keeps_state(loader: object) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def _begins_at_the_top(loader: Any) -> bool:
    """Whether torch's own code alone decides its rows."""
    if type(loader) is not DataLoader or isinstance(loader.dataset, IterableDataset):
        return False
    samplers = (loader.batch_sampler, loader.sampler, getattr(loader.batch_sampler, "sampler", None))
    return all(is_library_code(type(sampler).__iter__, ("torch",)) for sampler in samplers if sampler is not None)


PLUGINS: Plugins = (LightningResume,)
