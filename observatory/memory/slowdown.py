"""Reports what remedies cost, and stops a run that they have made too slow."""

from observatory.core.text import duration, size
from observatory.distributed import ranks
from observatory.memory.costs import Cost, Costs
from observatory.memory.emergency import emergency_folder
from observatory.memory.plugin import MemoryPlugin


class Slowdown:
    def __init__(self, plugin: MemoryPlugin, costs: Costs) -> None:
        self._plugin, self._loop = plugin, plugin.loop
        self._stop_at: int | None = None
        self._costs = costs

    def after_step(self, at_end: bool = False) -> None:
        cost, limit = self._costs.current(at_end), self._plugin.settings.max_slowdown
        if cost and self._costs.unreported:
            self._costs.unreported = False
            self._report(cost)
        if limit is not None and not at_end and self._loop.checkpoints.can_save:
            self._enforce(cost if cost and cost.slowdown > limit else None, limit)

    def _report(self, cost: Cost) -> None:
        left = max(self._loop.max_steps - self._loop.global_step, 0) * cost.step_seconds
        about = "an estimated " if cost.estimated else ""
        outlook = f", so {duration(left)} remain" if left else ""
        for remedy, seconds in cost.seconds.items():
            own = f" and takes {duration(seconds)} a step" if seconds else ""
            self._plugin.report(
                "remedy-cost",
                f"{remedy.describe().capitalize()} saves {size(remedy.saved_bytes)}{own}. With all remedies a step "
                f"takes {duration(cost.step_seconds)}, {about}{cost.slowdown:.2f} times as long{outlook}.",
                "It stays on until there is room again.",
                severity="warning" if cost.slowdown > 2 and remedy is list(cost.seconds)[-1] else None,
                advice=self._loop.smaller_batch(2),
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
        step = self._loop.global_step
        key, distributed = f"stop/{self._loop.run.info.id}", not self._loop.strategy.is_alone
        if self._stop_at is None and too_slow and step + distributed < self._loop.max_steps:
            self._stop_at = int(ranks.agree(key, str(step + distributed)))
            self._checkpoint = emergency_folder(self._loop, self._stop_at)
            self._plugin.report(
                "slowdown-limit",
                f"Memory remedies make a step {too_slow.slowdown:.2f} times as long, and max_slowdown is {limit:g}.",
                f"The run stops after step {self._stop_at} of {self._loop.max_steps}, with a checkpoint in "
                f"{self._checkpoint}.",
                slowdown=too_slow.slowdown,
                stopped_at=self._stop_at,
            )
        elif self._stop_at is None and distributed and (agreed := ranks.look_up(key)):
            self._stop_at = int(agreed)
            self._checkpoint = emergency_folder(self._loop, self._stop_at)
        if step == self._stop_at:
            self._loop.checkpoints.request(step, self._checkpoint)
            self._loop.stop()
