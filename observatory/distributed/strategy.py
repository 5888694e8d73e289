"""What differs between one device, DDP, FSDP and DeepSpeed. Nothing else asks which of them a run uses."""

from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from observatory.compat.torch import DDP_SYNC_BUFFERS
from observatory.core.patching import Patches
from observatory.distributed import ddp, ranks

Method = tuple[object, str]  # an object, and the name of one of its methods


class Strategy:
    """One process with whole weights. The subclasses say how they differ."""

    replicas = 1  # of the model, within this process
    is_sharded = False  # whether a rank holds only a part of the weights, the gradients or the optimizer state
    reduces_in_backward = False  # whether the last backward pass of a step waits for the other ranks
    step_owner: str | None = None  # who applies the update, if that is not the loop, so that we do not see gradients
    steps_in_backward = False  # whether it takes each gradient away as it arrives, and skips bad updates by itself

    def __init__(self, rank: int = 0, world_size: int = 1) -> None:
        self.rank, self.world_size = rank, world_size

    @property
    def is_alone(self) -> bool:
        return self.world_size == 1

    def replay_obstacle(self, is_streamed: bool) -> str | None:
        """Why this rank cannot run a step again. The gradients of streamed weights are averaged by us."""
        return None if self.is_alone or is_streamed else "the ranks are joined by something other than DDP"

    def redo(self, patches: Patches) -> ddp.Redo | None:
        """What lets this rank run a step again while the others wait."""
        return None if self.is_alone else ddp.Redo(ranks.collectives_so_far)

    def collectives(self) -> list[Method]:
        """Its own methods that wait for the other ranks."""
        return []

    def updates_in_backward(self) -> list[Method]:
        return []

    def uses_scaler(self, loop_has_one: bool) -> bool:
        return loop_has_one

    def divides_loss(self, backward_options: dict[str, Any], loop_divides: bool) -> bool:
        """Whether the loss is divided by the accumulation within the loop's `backward`."""
        return loop_divides

    def has_skipped_update(self, optimizer: Any) -> bool:
        return False

    def is_true_on_any_shard(self, own: bool, device: torch.device) -> bool:
        """A collective where the weights are sharded, so only for a moment at which the ranks have one anyway."""
        if not (self.is_sharded and dist.is_initialized()):
            return own
        dist.all_reduce(count := torch.tensor(int(own), device=device))
        return bool(count)


class DataParallel(Strategy):
    def __init__(self, replicas: int) -> None:
        super().__init__()
        self.replicas = replicas

    def replay_obstacle(self, is_streamed: bool) -> str | None:
        return "a replay has not been shown to be safe under nn.DataParallel"


class DDP(Strategy):
    reduces_in_backward = True

    def __init__(self, rank: int, world_size: int, wrapper: DistributedDataParallel) -> None:
        super().__init__(rank, world_size)
        self._wrapper = wrapper

    def replay_obstacle(self, is_streamed: bool) -> str | None:
        return None

    def redo(self, patches: Patches) -> ddp.Redo | None:
        return ddp.LocalRedo(self._wrapper, ranks.collectives_so_far, patches)

    def collectives(self) -> list[Method]:
        return [(self._wrapper, DDP_SYNC_BUFFERS)]


class FSDP(Strategy):
    """Also any other model whose weights are DTensors."""

    is_sharded = True

    def replay_obstacle(self, is_streamed: bool) -> str | None:
        return "with sharded weights, as under FSDP, one rank cannot redo a step alone"


class DeepSpeed(Strategy):
    is_sharded = steps_in_backward = True
    step_owner = "DeepSpeed"

    def __init__(self, rank: int, world_size: int, engine: Any) -> None:
        super().__init__(rank, world_size)
        self._engine = engine

    def updates_in_backward(self) -> list[Method]:
        return [(self._engine, "step")]

    def uses_scaler(self, loop_has_one: bool) -> bool:
        return bool(self._engine.fp16_enabled())

    def divides_loss(self, backward_options: dict[str, Any], loop_divides: bool) -> bool:
        return bool(backward_options.get("scale_wrt_gas", True))

    def has_skipped_update(self, optimizer: Any) -> bool:
        return bool(optimizer.step_was_skipped)


class ForeignDeepSpeed(Strategy):
    """An engine that the script or Lightning steps by itself."""

    is_sharded = True
    step_owner = "DeepSpeed"


class XLA(Strategy):
    step_owner = "XLA"
