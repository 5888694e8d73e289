"""`save_on_signal`: saves a checkpoint at the end of a step, and then lets the signal end the job."""

import signal
import sys
import threading

from observatory.core.isolation import user_call
from observatory.core.privacy import describe
from observatory.core.text import listed
from observatory.distributed.save_point import save_point
from observatory.engine.training_plugin import TrainingPlugin
from observatory.guards.worker_signals import shield_workers
from observatory.runtime.held_signals import HeldSignals


class SaveOnSignal(TrainingPlugin):
    """A loop that can save has a subclass, which calls `reach` wherever its state is whole."""

    title = "Saving on a signal"

    def obstacle(self) -> tuple[str, str] | None:
        """Why no checkpoint can be saved, and advice."""
        advice = "Save in a handler of your own, or prepare the loop with Accelerator(project_dir=...)."
        return "only the script knows what a checkpoint of its loop holds", advice

    def begin(self) -> None:
        """Hooks the calls after which to `reach`."""

    def save(self) -> str | None:
        """On all ranks. Returns where the checkpoint is, or None if it was set aside."""
        raise NotImplementedError

    def on_attach(self) -> None:
        self._held: HeldSignals | None = None
        self._round = 0

    @property
    def is_holding(self) -> bool:
        return self._held is not None

    def on_train_start(self) -> None:
        names = self.run.settings.save_on_signal
        if names and self.first_time("start"):
            if obstacle := _obstacle_in_the_process() or self.obstacle():
                self.step_aside(*obstacle)
            else:
                self.begin()
                self._hold([signal.Signals[name] for name in names])
        if not self._held:
            self.mute("on_epoch_start", "on_step_start")

    def on_epoch_start(self) -> None:
        if self._held:
            self._held.hold()

    def on_step_start(self) -> None:
        if self._held and self.steps.is_sampled:
            self._held.hold()

    def reach(self) -> None:
        if not (held := self._held):
            return
        if not (due := self._point.reach(is_last=0 < self.loop.max_steps <= self.loop.global_step)):
            return
        held.is_saving = True
        try:
            if due.can_save:
                self._save(signal.Signals(due.signal).name)
                self._point.wait_until_all_have_saved()
            else:
                self._report_failure(signal.Signals(due.signal).name, "another rank has ended, or does not answer")
        finally:
            held.is_saving = False
        user_call(held.pass_on, due.signal)
        self._point.close()  # the script has a handler, and goes on
        self._next_round(held)

    def step_aside(self, cause: str, advice: str) -> None:
        names = listed(self.run.settings.save_on_signal)
        message = f"No checkpoint will be saved at {names}, because {cause}."
        self.report("save-on-signal-unavailable", message, "The signal keeps its usual effect.", advice=advice)
        self._let_go()

    def _hold(self, numbers: list[signal.Signals]) -> None:
        shield_workers(numbers, self.patches)
        self._next_round(held := HeldSignals(numbers, self._heard))
        self._held = held
        self.patches.on_undo(self._let_go)

    def _next_round(self, held: HeldSignals) -> None:
        self._round += 1
        key = f"signal/{self.run.info.id}/{self._round}"
        self._point = save_point(lambda: held.heard, key, self.loop.strategy.is_alone)
        held.hold()

    def _heard(self, number: int) -> None:
        name = signal.Signals(number).name
        self.report("signal-held", f"A {name} arrived.", "It is held back until a checkpoint is saved.", signal=name)

    def _save(self, name: str) -> None:
        step = self.loop.global_step
        try:
            path = self.save()
        except Exception as error:
            self._report_failure(name, f"saving raised {describe(error)}")
            return
        if path is None:
            self._report_failure(name, "the weights are not finite")
        else:
            message, action = f"Step {step} was saved at a {name}.", f"Resume from {path}."
            self.report("saved-on-signal", message, action, step=step, signal=name, checkpoint=path)

    def _report_failure(self, name: str, cause: str) -> None:
        message = f"No checkpoint to resume from was saved at a {name}, because {cause}."
        self.report("save-on-signal-failed", message, "The signal was passed on.", signal=name)

    def _let_go(self) -> None:
        """A signal that came after the last step must not be lost."""
        held, self._held = self._held, None
        if held:
            try:
                self._point.close()
                if held.heard:
                    held.pass_on(held.heard)
            finally:
                held.let_go()


def _obstacle_in_the_process() -> tuple[str, str] | None:
    if sys.platform == "win32":
        return "Windows ends a process without a signal that it could handle", "Save at regular steps."
    if threading.current_thread() is not threading.main_thread():
        return "Python handles signals on the main thread only, and training runs on another", "Train on that thread."
    return None
