"""Trainer's evaluation loop, as the engine's `Evaluation`."""

import functools
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import transformers.trainer

from observatory.compat import transformers as compat
from observatory.core.patching import Call, Patches
from observatory.integrations.transformers import user_code
from observatory.integrations.transformers.snapshot import TrainerSnapshot


class TrainerEvaluation:
    def __init__(self, trainer: Callable[[], Any], was_joined_late: bool) -> None:
        self._trainer, self._was_joined_late = trainer, was_joined_late
        self._containers: weakref.WeakSet[Any] = weakref.WeakSet()  # of outputs
        self._thread = threading.get_ident()

    @property
    def wants_outputs_on_device(self) -> bool:
        trainer = self._trainer()
        return trainer.preprocess_logits_for_metrics is not None or trainer.args.batch_eval_metrics

    def smaller_batch(self, parts: int) -> str:
        smaller = max(self._trainer().args.per_device_eval_batch_size // parts, 1)
        return f"per_device_eval_batch_size={smaller}, eval_accumulation_steps=1."

    def offload_outputs(self) -> None:
        for container in list(self._containers):
            container.to_cpu_and_numpy()

    def padding_token(self, options: Mapping[str, Any]) -> int | None:
        trainer = self._trainer()
        given = options or compat.generation_options(trainer)
        config = given.get("generation_config") or getattr(trainer.model, "generation_config", None)
        tokens = (given.get(name, getattr(config, name, None)) for name in ("pad_token_id", "eos_token_id"))
        token = next((token for token in tokens if token is not None), None)
        return None if token is None else int(token[0] if isinstance(token, list | tuple) else token)

    def snapshot(self) -> TrainerSnapshot | None:
        trainer = self._trainer()
        is_stock = user_code.steps_as_stock(trainer) and not compat.overrides(trainer, "prediction_step")
        return None if is_stock else TrainerSnapshot(trainer)

    def missed_batch(self) -> tuple[Any, Any]:
        local = compat.running_methods(self._trainer()).get("evaluation_loop", {}) if self._was_joined_late else {}
        return local.get("inputs"), local.get("losses")

    def hook_containers(self, around_add: Call, patches: Patches) -> None:
        """Each evaluation makes its own."""
        patches.wrap(transformers.trainer, "EvalLoopContainer", functools.partial(self._new_container, around_add))

    def _new_container(self, around_add: Call, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        container = call(*args, **kwargs)
        if threading.get_ident() == self._thread:  # the class is shared with the Trainers of other threads
            Patches().hook(container, "add", around_add)  # it ends with the container
            self._containers.add(container)
        return container
