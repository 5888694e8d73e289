"""What a training loop offers to the plugins that measure, guard and recover."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn

from observatory.core.patching import Call
from observatory.distributed.strategy import Strategy
from observatory.engine.plugin import Loop
from observatory.engine.steps import Steps
from observatory.probes.batches import BatchCounter
from observatory.runtime.run import Run
from observatory.snapshots.snapshot import Snapshot


class UserCode(Protocol):
    """Where the script has code of its own. Each method names it, or returns None. What it does is never guessed."""

    def in_batches(self) -> str | None:
        """That makes the batches within a step."""

    def in_micro_batch(self) -> str | None:
        """That runs a micro-batch's forward and backward pass."""

    def in_forward(self) -> str | None:
        """That calls the model and computes the loss."""

    def in_loss(self) -> str | None:
        """That, or a loss function."""

    def in_clipping(self) -> str | None: ...

    def in_optimizer_step(self) -> str | None: ...

    def between_steps(self) -> str | None:
        """Any that runs while an update's gradients are still there."""


class Checkpoints(Protocol):
    @property
    def can_save(self) -> bool:
        """False where the script saves in its own way. None of the methods can be called then."""

    def folder(self, step: int) -> Path:
        """Where the loop saves the checkpoint of that step."""

    def save(self, folder: Path) -> None:
        """A whole checkpoint, now. It rotates no other away, and is not uploaded."""

    def request(self, step: int, folder: Path) -> None:
        """As `save`, but at the end of that step, which is under way."""

    def set_aside(self, folder: Path) -> AbstractContextManager[None]:
        """The checkpoint that is saved within goes into that folder, keeps only itself there, and is not the best."""

    def read_to_host(self, load: Call) -> Any:
        """Calls `load` so that what it reads from a checkpoint does not pass through the device."""


class Evaluation(Protocol):
    @property
    def wants_outputs_on_device(self) -> bool:
        """Whether a function of the user's gets them batch by batch."""

    def smaller_batch(self, parts: int) -> str:
        """Advice: the arguments that divide a batch into this many parts."""

    def offload_outputs(self) -> None:
        """Moves those that the loop has kept for the metrics to the host."""

    def padding_token(self, options: Mapping[str, Any]) -> int | None:
        """What generation puts after a text that ends early. `options` are the keywords of EVAL_BATCH."""

    def snapshot(self) -> Snapshot | None:
        """As the loop's own, for the evaluation of a batch."""

    def missed_batch(self) -> tuple[Any, Any]:
        """The batch that came before the plugins did, and its loss. Both are None if none did."""


class LoopSnapshot(Snapshot, Protocol):
    def forget_containers(self) -> None:
        """Lets go of the contents of lists and dicts, which may be tensors, where an earlier snapshot has them."""


class TrainingLoop(Loop, Protocol):
    run: Run
    steps: Steps

    @property
    def user_code(self) -> UserCode: ...

    @property
    def checkpoints(self) -> Checkpoints: ...

    @property
    def evaluation(self) -> Evaluation: ...

    @property
    def strategy(self) -> Strategy: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def model(self) -> nn.Module: ...

    @property
    def wrapped_model(self) -> nn.Module:
        """As the loop calls it, such as within DDP."""

    @property
    def train_loader(self) -> Any:
        """The framework's data loader that the loop trains from, such as accelerate's. None if it has none."""

    @property
    def is_model_parallel(self) -> bool: ...

    @property
    def optimizer(self) -> Any:
        """The one of OPTIMIZER_STEP."""

    @property
    def torch_optimizer(self) -> Any:
        """That one, without the framework's wrappers."""

    @property
    def applying_optimizer(self) -> Any:
        """The one of APPLY_UPDATE. It stays the same when the script puts a wrapper, such as Lookahead, around it."""

    @property
    def step_owner(self) -> str | None:
        """Who applies the update, if that is not the loop, so that we do not see the gradients."""

    @property
    def updates_in_backward(self) -> bool:
        """Whether the optimizer does, as LOMO does. It drops each gradient at once, and cannot accumulate."""

    @property
    def uses_autocast(self) -> bool: ...

    @property
    def scaler(self) -> torch.amp.GradScaler | None: ...

    @property
    def is_last_micro_batch(self) -> bool: ...

    @property
    def global_step(self) -> int: ...

    @property
    def max_steps(self) -> int: ...

    @property
    def warmup_steps(self) -> int: ...

    @property
    def shifts_labels(self) -> bool:
        """Whether the model is a causal language model."""

    def follow_changes(self) -> None:
        """Looks whether the script has swapped the optimizer or added a callback, and emits the events of that."""

    def batch_counter(self) -> BatchCounter: ...

    def snapshot(self, fresh: bool = False) -> LoopSnapshot | None:
        """Of what the loop's object keeps. None while no code of the user's runs in a micro-batch to change it.

        Without `fresh`, such code that is new may not have been seen yet.
        """

    def held_beside_model(self) -> Mapping[str, object]:
        """By name: what else a step may change, such as a teacher."""

    def training_loss(self, batch: Any) -> torch.Tensor:
        """Of these rows, as the micro-batch under way would have it, without a log entry or a collective of DDP's."""

    def to_host(self, batch: Any) -> Any: ...

    def unscale_gradients(self) -> None: ...

    def streaming_obstacle(self) -> str | None:
        """Why the model cannot be trained with its weights on the host."""

    def weights_and_gradients(self) -> int:
        """In bytes, if every trained weight gets a gradient."""

    def smaller_batch(self, parts: int) -> str:
        """Advice: the arguments that divide the micro-batch into this many parts, and keep the rows of an update."""

    def stop(self) -> None:
        """Ends training after this step."""

    def stop_diverged(self) -> str | None:
        """Where the script has a way on without this run's weights: stops if it can, and says both. Else None."""


def optimized_parameters(loop: TrainingLoop) -> list[nn.Parameter]:
    return [weight for group in getattr(loop.torch_optimizer, "param_groups", []) for weight in group["params"]]
