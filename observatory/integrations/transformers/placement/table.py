"""Records where the parameters are when training begins, and whether all that training takes will fit."""

from observatory.integrations.transformers.part import Part
from observatory.integrations.transformers.placement import plan
from observatory.probes import census


class PlacementTable(Part):
    title = "The placement table"

    def begin(self) -> None:
        trainer = self.trainer
        is_unknown = trainer.is_model_parallel or trainer.is_deepspeed_enabled  # which has buffers of its own
        room = None if is_unknown else plan.room_for(trainer.model, trainer.args.device)
        self.session.run.emit(census.table(trainer.model, plan.states_per_weight(trainer), room))
