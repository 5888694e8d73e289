"""A script's own loop over what it has given to `Accelerator.prepare`."""

import functools
import weakref
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Any

import accelerate.data_loader
import torch
from accelerate.utils import DistributedType

from observatory.compat.loops import prepared_models
from observatory.core.batch_config import BatchConfig
from observatory.core.patching import Call
from observatory.distributed.strategy import DeepSpeed, Strategy
from observatory.engine.order import Stage
from observatory.integrations.accelerate import resume
from observatory.integrations.accelerate.preemption import AccelerateSaveOnSignal
from observatory.integrations.accelerate.stages import AccelerateStage
from observatory.integrations.torch.loop import TorchLoop
from observatory.integrations.torch.optimizers import steps_taken
from observatory.probes.devices import with_index
from observatory.runtime.identity import RankInfo


class AccelerateLoop(TorchLoop):
    own_plugins = (*resume.PLUGINS, AccelerateSaveOnSignal)

    def __init__(self, accelerator: Any, optimizers: Sequence[Any], config: dict[str, Any] | None) -> None:
        self._accelerator, self._config = weakref.ref(accelerator), config or {}
        self._gradient_state, self.scaler = accelerator.gradient_state, accelerator.scaler
        self.uses_autocast = accelerator.mixed_precision in ("bf16", "fp16")
        self.loss_is_mean = accelerator.gradient_accumulation_steps > 1
        self._is_deepspeed = accelerator.distributed_type == DistributedType.DEEPSPEED
        # DeepSpeed's optimizer holds flat copies of the weights, by which the model cannot be found.
        super().__init__(optimizers, prepared_models(accelerator) if self._is_deepspeed else ())

    @property
    def accelerator(self) -> Any:
        """None once the script has dropped it."""
        return self._accelerator()

    def _rank_info(self) -> RankInfo:
        accelerator = self.accelerator
        return RankInfo(accelerator.process_index, max(accelerator.local_process_index, 0), accelerator.num_processes)

    def _strategy(self, rank: int, world_size: int) -> Strategy:
        if self._is_deepspeed:
            return DeepSpeed(rank, world_size, self.models.wrapped)
        return super()._strategy(rank, world_size)

    def _device(self, weights: Sequence[torch.Tensor]) -> torch.device:
        return with_index(self.accelerator.device)

    def _batch_config(self, loader: Any) -> BatchConfig:
        world = self.strategy.world_size
        rows = getattr(loader, "total_batch_size", None) if hasattr(loader, "base_dataloader") else None
        batch = max(rows // world, 1) if rows else super()._batch_config(loader).batch
        return BatchConfig(batch, self._gradient_state.num_steps, world)

    def _arguments(self, optimizers: Sequence[Any]) -> dict[str, Any]:
        own = {name: getattr(self.accelerator, name) for name in ("gradient_accumulation_steps", "mixed_precision")}
        given = {name: value for name, value in self._config.items() if value is not None}
        return self._config | super()._arguments(optimizers) | own | given

    @property
    def is_last_micro_batch(self) -> bool:
        return bool(self._gradient_state.sync_gradients)

    def smaller_batch(self, parts: int) -> str:
        steps = parts * self._gradient_state.num_steps
        return f"Divide the DataLoader's batch_size by {parts}, with Accelerator(gradient_accumulation_steps={steps})."

    def hook(self, stage: Enum) -> None:
        if stage is Stage.MOVE_BATCH and self._first_time(stage):
            self._patches.hook(accelerate.data_loader, "send_to_device", self._move_batch)
        super().hook(stage)

    def _other_collectives(self) -> list[tuple[object, str]]:
        return [(self.accelerator, "gather"), (self.accelerator, "reduce")]

    def _move_batch(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        is_ours = self.epochs.is_fetching and self.is_own_thread
        return self.engine.call(Stage.MOVE_BATCH, call, *args, **kwargs) if is_ours else call(*args, **kwargs)

    def iterate(self, call: Call, loader: Any) -> Iterator[Any]:
        iterator: Iterator[Any] = self.engine.call(Stage.ITERATE, call, loader)
        return iterator

    def save_state(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        saving = functools.partial(self.engine.call, AccelerateStage.SAVE_STATE, call, *args, **kwargs)
        with self.progress.saving():
            return self.stage(Stage.SAVE_CHECKPOINT, saving)

    def load_state(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        before, self.is_certain = self.global_step, True
        result = self.stage(AccelerateStage.LOAD_STATE, call, *args, **kwargs)
        if self.global_step == before and not self.progress.has_trained:  # no plugin knew better
            self.resume_at(max(map(steps_taken, self.optimizers), default=0))
        return result

    def deepspeed_step(self, call: Call, optimizer: Any) -> Any:
        """The engine has stepped within `backward`."""
        step = functools.partial(call, optimizer)
        return self.update(step, optimizer) if self.is_last_micro_batch else step()
