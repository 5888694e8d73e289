"""What a Trainer's public attributes say about its run."""

from collections.abc import Iterable
from typing import Any

from observatory.compat import transformers as compat
from observatory.core.batch_config import BatchConfig
from observatory.distributed import ddp
from observatory.distributed.strategy import DDP, FSDP, XLA, DataParallel, DeepSpeed, Strategy
from observatory.engine.epoch_tracker import EpochTracker
from observatory.integrations.accelerate.dataloader import DataloaderInfo, length
from observatory.integrations.torch.optimizers import unwrapped
from observatory.probes.shards import is_dtensor


def strategy_of(trainer: Any) -> Strategy:
    """The wrappers exist only once training has been set up."""
    args = trainer.args
    rank, world_size = args.process_index, args.world_size
    weights = () if trainer.model is None else trainer.model.parameters()  # a search drops it between its trials
    if trainer.is_deepspeed_enabled:
        return DeepSpeed(rank, world_size, trainer.model_wrapped)
    if trainer.is_fsdp_enabled or any(map(is_dtensor, weights)):
        return FSDP(rank, world_size)
    if args.device.type == "xla":
        return XLA(rank, world_size)
    if wrapper := ddp.find_wrapper(trainer.model_wrapped):
        return DDP(rank, world_size, wrapper)
    return DataParallel(args.n_gpu) if args.n_gpu > 1 else Strategy(rank, world_size)


def is_placed_by_strategy(trainer: Any) -> bool:
    """It can be asked while the Trainer is still being built."""
    return any(getattr(trainer, name, False) for name in ("is_fsdp_enabled", "is_deepspeed_enabled"))


def batch_config(trainer: Any, loader: Any) -> BatchConfig:
    args = trainer.args
    world = 1 if trainer.accelerator.split_batches else compat.ranks_with_own_rows(trainer, args.world_size)
    sampler = getattr(getattr(loader, "base_dataloader", loader), "batch_sampler", None)
    batch = getattr(sampler, "batch_size", None) if not trainer.accelerator.split_batches else None
    drop_last = getattr(sampler, "drop_last", args.dataloader_drop_last)
    return BatchConfig(batch or compat.batch_size(trainer), args.gradient_accumulation_steps, world, bool(drop_last))


def epoch_tracker(trainer: Any, loader: Any) -> EpochTracker:
    config = batch_config(trainer, loader)
    return EpochTracker(config, length(loader), DataloaderInfo(loader).rows_in_epoch(config.world))


def torch_optimizer(trainer: Any) -> Any:
    return unwrapped(trainer.optimizer)


def leads_to(wrapper: object, optimizer: object, depth: int = 4) -> bool:
    """Whether it is that optimizer, or holds it, as Lookahead and accelerate's wrapper do."""
    if wrapper is optimizer:
        return True
    if isinstance(wrapper, list | tuple):
        held: Iterable[object] = wrapper
    elif isinstance(wrapper, dict):
        held = wrapper.values()
    else:
        held = getattr(wrapper, "__dict__", {}).values() if hasattr(wrapper, "step") else ()
    return depth > 0 and any(leads_to(each, optimizer, depth - 1) for each in held)


def optimizer_name(args: Any) -> str:
    return str(getattr(args.optim, "value", args.optim))


def updates_in_backward(args: Any) -> bool:
    """Such an optimizer drops each gradient at once, and cannot accumulate."""
    return any(mark in optimizer_name(args) for mark in ("lomo", "layerwise"))
