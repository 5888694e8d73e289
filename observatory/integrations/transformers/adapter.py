"""What differs between releases of Trainer, or can be had only from inside its loop."""

import inspect
import sys
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
import transformers.trainer
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn
from transformers import Trainer

from observatory.core.authorship import is_library_code
from observatory.core.batch_config import BatchConfig
from observatory.core.frames import locals_of
from observatory.core.patching import Call, Patches, temporarily
from observatory.engine.progress import Position
from observatory.integrations.transformers.attributes import Attributes
from observatory.memory.remedies.splitting import cloned
from observatory.probes.models import is_compiled
from observatory.probes.shards import is_dtensor
from observatory.snapshots.module_state import Bindings
from observatory.snapshots.own_generators import OwnGenerators

NO_HANDLER = ().__init__  # type: ignore[misc]  # it takes any arguments, and returns None


@dataclass(frozen=True)
class Loop:
    """What Trainer's own loop has decided. It keeps these in local variables, under these names in every release."""

    train_dataloader: Any
    max_steps: int
    num_update_steps_per_epoch: int
    num_train_epochs: int
    resume_from_checkpoint: str | None
    trial: Any
    ignore_keys_for_eval: Any
    position: Position | None  # None until the loop has worked it out


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_code.co_varnames[:1] == ("self",):
            yield frame
        frame = frame.f_back


def find_trainer(state: object) -> Any:
    """Callbacks are not handed their Trainer, but it is always up the stack."""
    owners = (locals_of(frame).get("self") for frame in _frames())
    return next((owner for owner in owners if isinstance(owner, Trainer) and vars(owner).get("state") is state), None)


def running_methods(trainer: Any) -> dict[str, dict[str, Any]]:
    """The local variables of those of Trainer's own methods that are running now."""
    stock = (frame for frame in _frames() if frame.f_code.co_filename == transformers.trainer.__file__)
    return {frame.f_code.co_name: local for frame in stock if (local := locals_of(frame)).get("self") is trainer}


def loop_of(trainer: Any) -> Loop | None:
    """None if the loop that runs is not Trainer's own, or is not as we know it."""
    local = running_methods(trainer).get("_inner_training_loop")
    if local is None or overrides(trainer, "_run_epoch"):
        return None
    names = [name for name in Loop.__dataclass_fields__ if name != "position"]
    if not local.keys() >= set(names):
        return None
    position = None
    if local.keys() >= {"epochs_trained", "steps_trained_in_current_epoch"}:
        position = Position(local["epochs_trained"], local["steps_trained_in_current_epoch"])
    return Loop(**{name: local[name] for name in names}, position=position)


def overrides(trainer: Any, method: str) -> bool:
    return getattr(type(trainer), method, None) is not getattr(Trainer, method, None)


def steps_as_stock(trainer: Any) -> bool:
    """Whether training_step runs Trainer's own code alone, which leaves the Trainer's attributes as they are."""
    methods = (getattr(trainer, name) for name in ("training_step", "compute_loss", "_prepare_inputs"))
    is_stock = all(is_library_code(method, ("transformers",)) for method in methods)
    keeps_past = getattr(trainer.args, "past_index", -1) >= 0
    return trainer.__class__ is Trainer and is_stock and not keeps_past and trainer.compute_loss_func is None


def length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, AttributeError, NotImplementedError):
        return None


def ranks_with_own_rows(trainer: Any, ranks: int) -> int:
    for kind in ("tp", "cp", "sp"):  # the ranks of such a group share their rows
        ranks = max(ranks // getattr(trainer, f"get_{kind}_size", lambda: 1)(), 1)
    return ranks


def shape_of(trainer: Any, loader: Any) -> BatchConfig:
    args = trainer.args
    world = 1 if trainer.accelerator.split_batches else ranks_with_own_rows(trainer, args.world_size)
    base = getattr(loader, "base_dataloader", loader)
    sampler = getattr(base, "batch_sampler", None)
    batch = getattr(sampler, "batch_size", None) if not trainer.accelerator.split_batches else None
    drop_last = getattr(sampler, "drop_last", args.dataloader_drop_last)
    return BatchConfig(batch or trainer._train_batch_size, args.gradient_accumulation_steps, world, bool(drop_last))


def set_step(trainer: Any, step: int) -> None:
    """Before the first step of a resumed run."""
    trainer.state.global_step = trainer._globalstep_last_logged = step
    if hasattr(trainer, "_initial_global_step"):
        trainer._initial_global_step = step


def torch_optimizer(trainer: Any) -> Any:
    optimizer = trainer.optimizer
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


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


def optimized_parameters(trainer: Any) -> list[nn.Parameter]:
    groups = getattr(torch_optimizer(trainer), "param_groups", [])
    return [parameter for group in groups for parameter in group["params"]]


def step_owner(trainer: Any) -> str | None:
    """Who, if not Trainer, applies the update, so that gradients are out of our sight."""
    if trainer.is_deepspeed_enabled:
        return "DeepSpeed"
    if trainer.args.device.type == "xla":
        return "XLA"
    return f'optim="{optimizer_name(trainer.args)}"' if updates_in_backward(trainer.args) else None


def optimizer_name(args: Any) -> str:
    return str(getattr(args.optim, "value", args.optim))


def updates_in_backward(args: Any) -> bool:
    """Such an optimizer drops each gradient at once, and cannot accumulate."""
    return any(mark in optimizer_name(args) for mark in ("lomo", "layerwise"))


def is_sharded(trainer: Any) -> bool:
    weights = () if trainer.model is None else trainer.model.parameters()  # a search drops it between its trials
    dtensors = any(is_dtensor(weight) for weight in weights)
    return bool(trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or dtensors)


def uses_scaler(trainer: Any) -> bool:
    if trainer.is_deepspeed_enabled:
        return bool(trainer.model_wrapped.fp16_enabled())
    scaler = trainer.accelerator.scaler
    return scaler is not None and bool(scaler.is_enabled())


def backward_divides(trainer: Any, options: dict[str, Any]) -> bool:
    """Whether `accelerator.backward(loss, **options)` divides by the accumulation itself."""
    if trainer.is_deepspeed_enabled:
        return bool(options.get("scale_wrt_gas", True))
    return bool(trainer.accelerator.gradient_accumulation_steps != 1)


def is_in_search(trainer: Any) -> bool:
    """Whether this run is a trial of Trainer's search or of the user's Optuna study, which an error would end."""
    packages = (str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in traceback.walk_stack(None))
    return trainer.hp_search_backend is not None or (trainer.args.world_size == 1 and "optuna" in packages)


def loading_to_host(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """With several ranks Trainer reads the optimizer's file straight to its device, even to "cpu:0", which fails."""
    with Patches() as patches:
        patches.hook(torch, "load", lambda load, *args, **kwargs: load(*args, **kwargs | {"map_location": "cpu"}))
        return call(*args, **kwargs)


def is_being_pruned(trainer: Any) -> bool:
    """Asked at on_train_end, which a hyperparameter search calls just before it raises."""
    return "_report_to_hp_search" in running_methods(trainer)


def is_pruning(error: BaseException | None) -> bool:
    return type(error).__name__ == "TrialPruned"  # Optuna's way to stop a trial early


def has_compiled_loss(trainer: Any) -> bool:
    """Whether the model is compiled, or one of the functions that we know to lead to the loss."""
    held = (vars(module).get(name) for module in trainer.model.modules() for name in ("forward", "_loss_function"))
    kinds = set(map(type, trainer.model.modules()))
    of_classes = (inspect.getattr_static(kind, "forward") for kind in kinds)  # TorchScript's cannot be read otherwise
    return is_compiled(trainer.model) or any(
        hasattr(function, "_torchdynamo_orig_callable") and not getattr(function, "_torchdynamo_disable", False)
        for function in (trainer.compute_loss_func, trainer.compute_loss, *held, *of_classes)
    )


def loss_without_trace(trainer: Any, batch: Any, items: object, compiles: bool = False) -> torch.Tensor:
    """The loss of a batch, past DDP's wrapper and past the compiler, which would each take note of the call."""
    compiler = torch.compiler.set_stance("force_eager") if compiles or has_compiled_loss(trainer) else torch.no_grad()
    attributes = Attributes(trainer)
    bindings = Bindings(() if is_sharded(trainer) else trainer.model.modules())  # sharding keeps counters of its own
    states = (generators := OwnGenerators.of_model(trainer.model)).states()
    try:
        with (
            torch.no_grad(),
            compiler,
            trainer.compute_loss_context_manager(),
            temporarily(trainer, log=lambda *args, **kwargs: None),
        ):
            inputs = trainer._prepare_inputs(cloned(batch))
            loss: torch.Tensor = trainer.compute_loss(trainer.model, inputs, num_items_in_batch=items)
    finally:
        attributes.restore()
        generators.load(states)
        bindings.restore()
    return loss.float().mean()
