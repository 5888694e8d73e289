"""One `fit()` of a Lightning Trainer. Its fetches, backward passes and updates are torch's, and are followed there."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from observatory.compat.lightning import metric_gathering
from observatory.compat.loops import lightning_logging, lightning_train_data
from observatory.core.batch_config import BatchConfig
from observatory.core.patching import Call
from observatory.integrations.lightning import resume
from observatory.integrations.lightning.preemption import LightningSaveOnSignal
from observatory.integrations.torch.loop import TorchLoop
from observatory.runtime.identity import RankInfo

_ARGUMENTS = ("max_epochs", "max_steps", "accumulate_grad_batches", "gradient_clip_val", "precision")


class LightningLoop(TorchLoop):
    calls_its_models = False
    own_plugins = (*resume.PLUGINS, LightningSaveOnSignal)

    def __init__(self, trainer: Any) -> None:
        self.trainer, self._is_planned, self._is_optimizing = trainer, False, False
        self.scaler = getattr(trainer.precision_plugin, "scaler", None)
        self.uses_autocast = "16" in str(trainer.precision)
        # With manual optimization Lightning counts the step of each optimizer.
        self._updates_per_step = 1 if trainer.lightning_module.automatic_optimization else len(trainer.optimizers)
        super().__init__(trainer.optimizers, [trainer.model], trainer.global_step // self._updates_per_step)
        self.is_certain = True
        hooks: dict[tuple[object, str], Call] = {
            (trainer.strategy, "training_step"): self._training_step,
            (trainer.fit_loop.epoch_loop.val_loop, "run"): self._validate,
            (trainer.fit_loop.epoch_loop.automatic_optimization, "run"): self._optimize,
            (trainer, "save_checkpoint"): self.saving,
            lightning_logging(trainer): self._log,
        }
        for (owner, name), method in hooks.items():
            self._plain_patches.hook(owner, name, functools.partial(self.follow, method))
        for (owner, name), phase in _chores(trainer).items():
            self._plain_patches.hook(owner, name, functools.partial(self._chore, phase))

    def _chore(self, phase: str, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        """The calls within it, such as one that saves, are still followed."""
        if self.progress.is_evaluating or not self.is_own_thread:
            return call(*args, **kwargs)
        return self.run.timeline.during(phase, call, *args, **kwargs)

    def _rank_info(self) -> RankInfo:
        return RankInfo(self.trainer.global_rank, self.trainer.local_rank, self.trainer.world_size)

    def _device(self, weights: Sequence[torch.Tensor]) -> torch.device:
        device: torch.device = self.trainer.strategy.root_device
        return device

    def _batch_config(self, loader: Any) -> BatchConfig:
        config = super()._batch_config(loader)
        return BatchConfig(config.batch, self.trainer.accumulate_grad_batches, config.world)

    def _arguments(self, optimizers: Sequence[Any]) -> dict[str, Any]:
        trainer = self.trainer
        known = super()._arguments(optimizers) | {name: getattr(trainer, name) for name in _ARGUMENTS}
        if batch_size := getattr(lightning_train_data(trainer), "batch_size", None):
            known["batch_size"] = batch_size
        return known | dict(getattr(trainer.datamodule, "hparams", {})) | dict(trainer.lightning_module.hparams)

    def smaller_batch(self, parts: int) -> str:
        batches = parts * self.trainer.accumulate_grad_batches
        return f"Divide the DataLoader's batch_size by {parts}, with Trainer(accumulate_grad_batches={batches})."

    def _training_step(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_planned:  # only now is the data set up
            self._is_planned, planned = True, self.trainer.estimated_stepping_batches
            if math.isfinite(planned) and planned > 0 and self._updates_per_step == 1:
                self.max_steps = int(planned)
                self.steps.announce_plan(self.global_step, self.max_steps)
        self.epochs.limit(self.trainer.num_training_batches)
        self.progress.end_step()  # a batch begins one, also where it comes from no DataLoader
        return self.forward(call, *args, **kwargs)

    def _optimize(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        self._is_optimizing = True
        result = call(*args, **kwargs)
        self._is_optimizing = False
        self.run.timeline.enter("other")
        return result

    def backward(self, call: Call, /, loss: Any, *args: Any, **kwargs: Any) -> Any:
        """All that Lightning then does with the gradients, such as clipping by value, is a part of the update."""
        result = super().backward(call, loss, *args, **kwargs)
        if self._is_optimizing and not self.progress.is_evaluating:
            self.run.timeline.enter("optimizer")
        return result

    def _validate(self, call: Call) -> Any:
        with self.progress.evaluating():
            results = call()
            for metrics in results or ():
                self.engine.emit("on_evaluation_end", metrics)
        return results

    def _log(self, call: Call, /, metrics: Any, *args: Any, **kwargs: Any) -> Any:
        return self.log(functools.partial(call, metrics, *args, **kwargs), metrics)

    def _let_go(self) -> None:
        super()._let_go()
        self.trainer = None


def _chores(trainer: Any) -> dict[tuple[object, str], str]:
    """What Lightning itself does around each batch, with its phase. A script's own callback may do anything."""
    chores = dict.fromkeys(metric_gathering(trainer), "log")
    chores[trainer.strategy, "batch_to_device"] = "data"
    if trainer.lr_scheduler_configs:
        chores[trainer.fit_loop.epoch_loop, "update_lr_schedulers"] = "optimizer"
    bar = trainer.progress_bar_callback
    return chores | ({(bar, "on_train_batch_end"): "log"} if bar else {})
