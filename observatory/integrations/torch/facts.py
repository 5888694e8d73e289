"""The answers of a loop whose steps are the script's own lines. We can run none of them again, and cannot save."""

import traceback
from collections.abc import Mapping
from typing import Any, NoReturn

from torch import nn

from observatory.core.frames import package_of
from observatory.distributed.strategy import Strategy
from observatory.integrations.torch.optimizers import user_code_in_step
from observatory.probes.batches import BatchCounter

_SCRIPT = "the training loop"


class ScriptFacts:
    """The part of `TrainingLoop`, `UserCode`, `Checkpoints` and `Evaluation` that is the same in all such loops."""

    strategy: Strategy
    scaler: Any = None  # of the latest update
    max_steps = warmup_steps = 0  # unknown
    updates_in_backward = uses_autocast = wants_outputs_on_device = can_save = False
    loss_is_mean = False  # whether a step's loss is the mean of its micro-batches', and not their sum

    @property
    def model(self) -> nn.Module:
        raise NotImplementedError

    @property
    def torch_optimizer(self) -> Any:
        raise NotImplementedError

    @property
    def optimizer(self) -> Any:
        return self.torch_optimizer

    @property
    def applying_optimizer(self) -> Any:
        return self.torch_optimizer

    @property
    def user_code(self) -> "ScriptFacts":
        return self

    @property
    def checkpoints(self) -> "ScriptFacts":
        return self

    @property
    def evaluation(self) -> "ScriptFacts":
        return self

    @property
    def is_last_micro_batch(self) -> bool:
        return True  # any may be

    @property
    def is_model_parallel(self) -> bool:
        return len({weight.device for weight in self.model.parameters()}) > 1

    @property
    def step_owner(self) -> str | None:
        return self.strategy.step_owner

    @property
    def shifts_labels(self) -> bool:
        names = (kind.__name__ for module in self.model.modules() for kind in type(module).__mro__)
        return any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in names)

    def batch_counter(self) -> BatchCounter:
        return BatchCounter.of(self.model)

    def weights_and_gradients(self) -> int:
        return sum(weight.nbytes * (1 + weight.requires_grad) for weight in self.model.parameters())

    def smaller_batch(self, parts: int) -> str:
        return f"Divide the DataLoader's batch_size by {parts}, and accumulate gradients over as many more batches."

    def stop_diverged(self) -> str | None:
        packages = (package_of(frame) for frame, _ in traceback.walk_stack(None))
        is_search = self.strategy.is_alone and "optuna" in packages
        return "The run goes on, since an error would end the whole search." if is_search else None

    def streaming_obstacle(self) -> str | None:
        return "the training loop is the script's own"

    def held_beside_model(self) -> Mapping[str, object]:
        return {}

    def follow_changes(self) -> None:
        """Each call that is followed names its own optimizer."""

    def snapshot(self, fresh: bool = False) -> None:
        return None

    def missed_batch(self) -> tuple[Any, Any]:
        return None, None

    def in_optimizer_step(self) -> str | None:
        optimizer = self.torch_optimizer
        return user_code_in_step(optimizer, optimizer) if hasattr(optimizer, "step") else None

    def in_clipping(self) -> str | None:
        return None  # the loop keeps the norm only where torch has clipped all that the optimizer gets

    def in_micro_batch(self) -> str | None:
        return _SCRIPT

    in_batches = in_forward = in_loss = between_steps = in_micro_batch

    def _cannot(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("only a loop whose steps are calls of a framework can do this")

    training_loss = to_host = unscale_gradients = stop = offload_outputs = padding_token = _cannot
    folder = save = request = set_aside = read_to_host = _cannot
