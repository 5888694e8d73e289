"""Records where the parameters are when training begins, and whether all that training takes will fit."""

from observatory.integrations.transformers import model_fit
from observatory.integrations.transformers.plugin import TrainerPlugin
from observatory.probes import census


class PlacementTable(TrainerPlugin):
    title = "The placement table"

    def on_train_start(self) -> None:
        trainer = self.trainer
        is_unknown = trainer.is_model_parallel or self.loop.strategy.steps_in_backward  # which takes buffers of its own
        room = None if is_unknown else model_fit.room_for(trainer.model, trainer.args.device)
        self.run.emit(census.table(trainer.model, model_fit.states_per_weight(trainer), room))
