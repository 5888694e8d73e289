"""Reports what remedies cost, and stops a run that they have made too slow."""

from observatory.core.text import duration, size
from observatory.distributed import ranks
from observatory.integrations.transformers.memory.costs import Cost, Costs
from observatory.integrations.transformers.memory.emergency import EmergencyCheckpoint
from observatory.integrations.transformers.memory.scene import MemoryPart, smaller_batch


class Slowdown:
    def __init__(self, part: MemoryPart) -> None:
        self._part = part
        self._stop_at: int | None = None
        self.costs = Costs()

    def after_step(self, at_end: bool = False) -> None:
        cost, limit = self.costs.current(at_end), self._part.settings.max_slowdown
        if cost and self.costs.unreported:
            self.costs.unreported = False
            self._report(cost)
        if limit is not None and not at_end:
            self._enforce(cost if cost and cost.slowdown > limit else None, limit)

    def _report(self, cost: Cost) -> None:
        trainer = self._part.trainer
        left = max(trainer.state.max_steps - trainer.state.global_step, 0) * cost.step_seconds
        about = "an estimated " if cost.estimated else ""
        outlook = f", so {duration(left)} remain" if left else ""
        for remedy, seconds in cost.seconds.items():
            own = f" and takes {duration(seconds)} a step" if seconds else ""
            self._part.say(
                "remedy-cost",
                f"{remedy.describe().capitalize()} saves {size(remedy.saved_bytes)}{own}. With all remedies a step "
                f"takes {duration(cost.step_seconds)}, {about}{cost.slowdown:.2f} times as long{outlook}.",
                "It stays on until there is room again.",
                severity="warning" if cost.slowdown > 2 and remedy is list(cost.seconds)[-1] else None,
                advice=smaller_batch(trainer.args, 2),
                remedy=remedy.switch,
                saved_bytes=remedy.saved_bytes,
                remedy_seconds=seconds or None,
                step_seconds=cost.step_seconds,
                slowdown=cost.slowdown,
                estimated=cost.estimated,
                seconds_to_finish=left,
            )

    def _enforce(self, too_slow: Cost | None, limit: float) -> None:
        """Ranks must stop together. None is more than a step ahead, so all will have heard by the end of the next."""
        trainer, step = self._part.trainer, self._part.trainer.state.global_step
        key, distributed = f"stop/{self._part.session.run.info.id}", trainer.args.world_size > 1
        if self._stop_at is None and too_slow and step + distributed < trainer.state.max_steps:
            self._stop_at = int(ranks.agree(key, str(step + distributed)))
            self._checkpoint = EmergencyCheckpoint(self._part, self._stop_at)
            self._part.say(
                "slowdown-limit",
                f"Memory remedies make a step {too_slow.slowdown:.2f} times as long, and max_slowdown is {limit:g}.",
                f"The run stops after step {self._stop_at} of {trainer.state.max_steps}, with a checkpoint in "
                f"{self._checkpoint.folder}.",
                slowdown=too_slow.slowdown,
                stopped_at=self._stop_at,
            )
        elif self._stop_at is None and distributed and (agreed := ranks.look_up(key)):
            self._stop_at = int(agreed)
            self._checkpoint = EmergencyCheckpoint(self._part, self._stop_at)
        if step == self._stop_at:
            self._checkpoint.request()
            trainer.control.should_training_stop = True
