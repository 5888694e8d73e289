"""Names a resume that takes the highest checkpoint of its folder, although a later run has saved a lower one there."""

import contextlib
import json
from pathlib import Path
from typing import Any

from observatory.core.patching import Call
from observatory.engine.order import Stage
from observatory.guards.checks.check import NOTHING_CHANGED, RunCheck
from observatory.integrations.transformers.plugin import TrainerPlugin
from observatory.integrations.transformers.resume.checkpoint_files import STATE, checkpoints_in, step_of
from observatory.integrations.transformers.targets import TrainerStage

# It lies in output_dir while the last save is not the highest there. Trainer uploads no name that begins so.
NOTE = "_observatory_last_save.json"


class OtherRunsCheckpoint(RunCheck, TrainerPlugin):
    """Times of files alone prove nothing, since a copy or a download gives them in any order."""

    title = "Checking whose checkpoint is resumed"

    def on_attach(self) -> None:
        self._takes_highest = False
        self.wrap(TrainerStage.CHOOSE_CHECKPOINT, self._choose)

    def _choose(self, call: Call, asked: Any) -> Any:
        self._takes_highest = asked is True
        return call(asked)

    def on_train_start(self) -> None:
        if not self.trainer.args.should_save:
            return
        if self.settings.allows("resume"):
            self.wrap(Stage.SAVE_CHECKPOINT, self._save_checkpoint, self.train_patches)
        path = self.loop.plan and self.loop.plan.resume_from_checkpoint
        if not (path and self.first_time("resume") and checkpoints_in(Path(path).parent)[:1] == [Path(path)]):
            return
        if later := _saved_later(chosen := Path(path)):
            self.report(
                "checkpoint-of-another-run",
                f"The run resumes from {chosen.name}, the highest in its folder. But an earlier run left that: a later "
                f"one has saved {later} there since.",
                f"{NOTHING_CHANGED} The run goes on with the earlier run's weights.",
                severity=None if self._takes_highest else "info",  # a path may be meant
                checkpoint=str(chosen),
                saved_later=later,
            )

    def _save_checkpoint(self, call: Call) -> Any:
        """The note outlasts this checkpoint, which save_total_limit may delete at once, as the lowest."""
        result = call()
        saved = self.loop.checkpoints.folder(self.loop.global_step)
        with contextlib.suppress(OSError):
            if higher := [each.name for each in checkpoints_in(saved.parent) if step_of(each) > step_of(saved)]:
                saved.with_name(NOTE).write_text(json.dumps({"saved": saved.name, "earlier": higher}))
            else:
                saved.with_name(NOTE).unlink(missing_ok=True)
        return result


def _saved_later(chosen: Path) -> str | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        note = json.loads(chosen.with_name(NOTE).read_bytes())
        if chosen.name in note["earlier"] and _written(chosen.with_name(NOTE)) >= _written(chosen / STATE):
            return str(note["saved"])
    for other in checkpoints_in(chosen.parent)[1:]:  # which a run without us may have saved
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            if _written(other / STATE) > _written(chosen / STATE) and not _leads_to(other, chosen):
                return other.name
    return None


def _written(file: Path) -> int:
    return file.stat().st_mtime_ns


def _leads_to(lower: Path, higher: Path) -> bool:
    """A run carries its log through each resume."""
    first, second = (json.loads((each / STATE).read_bytes())["log_history"] for each in (lower, higher))
    return json.dumps(first) == json.dumps(second[: len(first)])  # as text, in which NaN equals NaN
