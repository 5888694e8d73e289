"""Before the first step: undoes an offload that would not train, and streams a model that does not fit."""

import traceback
from typing import Any, NoReturn

from torch import nn

from observatory.core.errors import PlacementError
from observatory.core.isolation import user_call
from observatory.core.patching import Call
from observatory.core.text import counted, size
from observatory.distributed import ranks
from observatory.integrations.accelerate.undispatch import undispatch
from observatory.integrations.transformers import model_fit
from observatory.integrations.transformers.plugin import TrainerPlugin
from observatory.integrations.transformers.targets import TrainerStage
from observatory.loading import moves
from observatory.memory.remedies import host_gradients
from observatory.memory.remedies.paged_optimizer import is_pageable
from observatory.memory.remedies.streamed_weights import STREAMED
from observatory.memory.remedies.streaming import Streamer
from observatory.memory.retry import until_it_fits
from observatory.probes import census
from observatory.runtime import installed


class OffloadFallback(TrainerPlugin):
    title = "Placing the model"

    def on_attach(self) -> None:
        self._cause: str | None = None

    def on_before_train(self) -> None:
        trainer = self.trainer
        if trainer.model_init is None:
            self._place(trainer.model)
        self.wrap(TrainerStage.MOVE_MODEL, self._move_model)
        if not self.loop.strategy.is_alone:
            self.wrap(TrainerStage.WRAP_MODEL, self._wrap_model)

    def _move_model(self, call: Call, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self.trainer.model_init is None:
            return call(model, *args, **kwargs)
        self.guarded(self._place, model)  # train() has just made this one

        def stream(error: Exception) -> bool:
            is_barred = model_fit.forbidden_by(self.settings) or model_fit.obstacle(self.trainer, model)
            if is_barred or Streamer.of(model) or not self.loop.strategy.is_alone:
                return False
            traceback.clear_frames(error.__traceback__)
            self._rearrange(model, offloaded=False, streams=True)
            return True

        return until_it_fits(lambda: call(model, *args, **kwargs), stream)

    def _wrap_model(self, call: Call, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        """DDP takes no model on two kinds of device. `StreamedRanks` averages the gradients in its place."""
        if streamer := Streamer.of(model):
            if not kwargs.get("evaluation_mode"):
                user_call(host_gradients.broadcast, model, streamer.device)
            kwargs["evaluation_mode"] = True  # which only leaves the wrapper out
        return call(model, *args, **kwargs)

    def _place(self, model: nn.Module) -> None:
        trainer, offloaded = self.trainer, model_fit.is_offloaded(model)
        if not offloaded and (trainer.is_model_parallel or self.loop.strategy.is_sharded):
            return
        streams = Streamer.of(model) is not None or model_fit.must_stream(trainer, model, self.settings)
        if trainer.args.world_size > 1 and self.run.allocator:
            # Ranks that stream do without DDP, so all must decide alike.
            streams = ranks.agree(f"streams/{self.run.info.id}", str(streams)) == "True"
        if not (offloaded or streams):
            return
        obstacle = model_fit.obstacle(trainer, model)
        if because := model_fit.forbidden_by(self.settings):
            self.run.report(model_fit.refusal(trainer, model, because, self.settings.why_not(model_fit.SWITCH)))
            self.run.flush()
        elif obstacle and (streams or "quantized" in obstacle):
            if offloaded:
                self._refuse(model, obstacle)
            self.run.report(model_fit.refusal(trainer, model, obstacle, "The run is left to try."))
        else:
            self._rearrange(model, offloaded, streams)

    def _rearrange(self, model: nn.Module, offloaded: bool, streams: bool) -> None:
        trainer, device = self.trainer, self.trainer.args.device
        self._check_host(model, streams or device.type == "cpu")
        self._cause = model_fit.cause_of(model)
        renewed: list[str] = []
        if offloaded:
            try:
                renewed = undispatch(model)
            except PlacementError as error:
                remedy = "load it without device_map"
                if installed.keywords is None:
                    remedy += ", and call observatory.install() before"
                self._refuse(model, f"{str(error)[0].lower()}{str(error)[1:-1]}; {remedy}")
            trainer.is_model_parallel = False
        with moves.unreported():
            if streams:
                model_fit.stream(model, device)
            else:
                if streamer := Streamer.of(model):
                    streamer.release()
                model.to(device)
        self._renewed = len(renewed)

    def _check_host(self, model: nn.Module, trains_there: bool) -> None:
        table = census.table(model, model_fit.states_per_weight(self.trainer))
        needed = table.places.get("disk", 0)
        if trains_there:
            needed = (
                sum(table.places.values())
                - table.places.get("host", 0)
                + table.gradients
                + (table.optimizer_state or 0)
            )
        if self.run.host and needed > (room := self.run.host.room()):
            self._refuse(
                model, f"the host has {size(room)} free, which is {size(needed - room)} too little", needed - room
            )

    def _refuse(self, model: nn.Module, because: str, host_lacks: int | None = None) -> NoReturn:
        found = model_fit.refusal(self.trainer, model, because, "The run was not started.", host_lacks)
        self.run.report(found)
        raise PlacementError(f"{found.message} {found.advice}")

    def on_train_start(self) -> None:
        trainer = self.trainer
        if self.loop.is_late and model_fit.is_offloaded(trainer.model) and self.first_time("late"):
            if because := model_fit.forbidden_by(self.settings):
                self.run.report(
                    model_fit.refusal(trainer, trainer.model, because, self.settings.why_not(model_fit.SWITCH))
                )
            else:
                self._refuse(trainer.model, "the callback came too late; pass it to Trainer(callbacks=[...])")
        elif self._cause and self.first_time("fallback"):
            self._report(trainer.model)

    def _report(self, model: nn.Module) -> None:
        trainer, streams = self.trainer, Streamer.of(model) is not None
        optimizer, table = self.loop.torch_optimizer, census.table(model, model_fit.states_per_weight(trainer))
        weights, room = sum(table.places.values()), model_fit.room_for(model, trainer.args.device)
        paged = not streams or (is_pageable(optimizer) and self.settings.allows("replay"))
        if not paged and self.settings.exact:
            self._refuse(model, f"{type(optimizer).__name__} would step on the host, which exact=True forbids")
        message, action = f"{self._cause}.", f"All its weights were brought to {trainer.args.device}."
        if streams:
            needed = size(weights + table.gradients)
            message += f" Weights and gradients take {needed}, and {trainer.args.device} has {size(room or 0)}."
            action = STREAMED
        if not paged:
            action += f" This is inexact: {type(optimizer).__name__} steps on the host, which rounds differently."
        elif self._renewed:
            lost = counted(self._renewed, "adapter tensor")
            action += f" This is inexact: {lost} had been lost on meta, and start from other random values."
        else:
            action += " The result is that of a larger device."
        self.report(
            "offload-fallback",
            message,
            action,
            advice=None if streams else "Load a model that is to train without device_map.",
            corrected=True,
            streamed=streams,
            exact=paged and not self._renewed,
            weights_bytes=weights,
            capacity_bytes=room,
        )
