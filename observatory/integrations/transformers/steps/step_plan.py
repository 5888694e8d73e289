"""How many steps a run is to take, and whether we may correct that. The plugins of steps and resume share it."""

from typing import Any

from observatory.compat.transformers import TrainerPlan
from observatory.core import batch_config
from observatory.core.settings import Settings
from observatory.integrations.accelerate.dataloader import DataloaderInfo, length
from observatory.integrations.transformers import facts


class StepPlan:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.obstacle: str | None = None  # what puts the corrections of this run out of reach
        self.advice: str | None = None  # on that, in place of the usual
        self.resumed_epoch: int | None = None  # which the loop takes from its start, and we from a checkpoint
        self.schedule_offset = 0  # how far the step is ahead of the schedule, after a change of the batch size
        self.has_stopped_early = False  # by the evaluation that a resume has made up for

    @property
    def corrects(self) -> bool:
        return self._settings.allows("steps") and self.obstacle is None

    def why_not(self) -> str:
        if not self._settings.allows("steps"):
            return self._settings.why_not("steps")
        return f"Nothing was changed, because {self.obstacle}."

    def step_aside(self, obstacle: str, advice: str | None = None) -> None:
        if not self.obstacle:
            self.obstacle, self.advice = obstacle, advice

    def right_total(self, trainer: Any, plan: TrainerPlan) -> int:
        """The steps that the arguments promise. Where that cannot be the same on all ranks, it steps aside."""
        args, batches = trainer.args, length(plan.train_dataloader)
        config = facts.batch_config(trainer, plan.train_dataloader)
        if args.max_steps > 0 or not batches:
            return plan.max_steps
        lengths = DataloaderInfo(plan.train_dataloader).uneven_lengths
        if lengths and len({*map(config.updates_for, lengths)}) > 1:
            self.step_aside(
                "with even_batches=False an epoch has more updates on some ranks than on others",
                "Set max_steps, or leave even_batches on. Else the ranks can wait for each other for good.",
            )
        elif batch_config.is_rounded_down(plan.max_steps, config, batches, args.num_train_epochs):
            return batch_config.promised_updates(config, batches, args.num_train_epochs)
        return plan.max_steps
