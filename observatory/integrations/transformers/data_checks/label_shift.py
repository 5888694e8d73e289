"""Under label smoothing Trainer computes the loss itself, and knows a causal model only by its class's name.

Any other is taught to copy its input. The proof is from one forward pass: each label is the token that was embedded
at its own position, and the logits are the output layer's, unmoved.
"""

from collections.abc import Mapping
from typing import Any

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer_pt_utils import LabelSmoother

from observatory.compat.architectures import LOSS_SHIFTS_LABELS
from observatory.core.authorship import is_library_code
from observatory.core.patching import Call, Patches
from observatory.data.checks.check import DataCheck
from observatory.data.checks.tokens import IGNORED
from observatory.engine.order import Stage
from observatory.engine.rows import HostBatch
from observatory.integrations.transformers.plugin import TrainerPlugin
from observatory.integrations.transformers.targets import TrainerStage

_SWITCH = "shift-labels"
_MOST_PASSES = 16  # that are watched. A compute_loss of the script's may never come to the smoother.
_CAUSAL = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


class LabelShift(DataCheck, TrainerPlugin):
    title = "Shifting the labels"
    in_evaluation = True  # or its loss would be that of copying

    def on_attach(self) -> None:
        self._model: Any = None
        self._shifts: bool | None = None  # once it is decided
        self._embedded: Any = None
        self._best: Any = None  # the likeliest tokens, as the output layer has them
        self._counting, self._passes = Patches(), 0
        if type(self.trainer.label_smoother) is LabelSmoother and self.trainer.compute_loss_func is None:
            super().on_attach()
            self.patches.on_undo(self._counting.undo)
            self.wrap(TrainerStage.LOSS, self._compute_loss)
            self.wrap(Stage.EVAL_BATCH, self._eval_batch)
            self.patches.wrap_class(LabelSmoother, "__call__", self._smooth)

    def on_batch(self, batch: HostBatch) -> None:
        self.finish()
        self._look_ahead(batch.data)

    def _eval_batch(self, call: Call, batch: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._look_ahead(batch)
        return call(batch, *args, **kwargs)

    def _look_ahead(self, batch: Any) -> None:
        """Trainer counts the labels before the forward pass. With none but its own code, the batch is proof enough."""
        if self._shifts is not None or not (self.settings.allows(_SWITCH) and isinstance(batch, Mapping)):
            return
        model = _unknown_causal_model(self.trainer.model)
        ids: Any = batch.get("input_ids")
        labels: Any = batch.get("labels")
        is_stock = model is not None and is_library_code(model.forward) and self.loop.user_code.in_forward() is None
        are_tensors = isinstance(ids, torch.Tensor) and isinstance(labels, torch.Tensor)
        if is_stock and are_tensors and ids.shape == labels.shape and _copies(labels, ids):
            self._count_shifted()

    def _count_shifted(self) -> None:
        if hasattr(self.trainer, LOSS_SHIFTS_LABELS):
            self._counting.set(self.trainer, LOSS_SHIFTS_LABELS, True)

    def _compute_loss(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if self._shifts is None:
            self._model, self._passes = _unknown_causal_model(self.trainer.model), self._passes + 1
            if self._model is None or self._passes > _MOST_PASSES:
                self._shifts = False
                self._counting.undo()
        if self._shifts is not None:
            return call(*args, **kwargs)
        with Patches() as hooks:
            hooks.on_undo(self._model.get_input_embeddings().register_forward_pre_hook(self._embedding).remove)
            hooks.on_undo(self._model.get_output_embeddings().register_forward_hook(self._output_layer).remove)
            hooks.lend(self, _embedded=None, _best=None)
            return call(*args, **kwargs)

    def _embedding(self, module: object, inputs: tuple[Any, ...]) -> None:
        if inputs and self._embedded is None:
            self._embedded = inputs[0]

    def _output_layer(self, module: object, inputs: object, logits: Any) -> None:
        self._best = logits.argmax(-1, keepdim=True) if isinstance(logits, torch.Tensor) else None

    def _smooth(self, call: Call, smoother: Any, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 2 and "shift_labels" not in kwargs and smoother is self.trainer.label_smoother:
            if self._shifts is None and self._model is not None:
                self._decide(*args)
            if self._shifts:
                kwargs["shift_labels"] = True
        return call(smoother, *args, **kwargs)

    def _decide(self, output: Any, labels: torch.Tensor) -> None:
        logits, ids, best = output["logits"] if isinstance(output, dict) else output[0], self._embedded, self._best
        is_proven: bool | None = False
        if ids is not None and best is not None and ids.shape == labels.shape == best.shape[:-1] == logits.shape[:-1]:
            # Casts and soft caps keep the likeliest token among the likeliest.
            is_unmoved = best.max() < logits.size(-1) and logits.gather(-1, best).equal(logits.amax(-1, keepdim=True))
            is_proven = bool(is_unmoved) and _copies(labels, ids.to(labels.device))
        if is_proven is None:
            return
        self._shifts = is_proven and self.settings.allows(_SWITCH)
        if self._shifts:
            self._count_shifted()
        else:
            self._counting.undo()
        if is_proven:
            self.report(
                "labels-not-shifted",
                f"With label smoothing, Trainer shifts the labels only for the class names that it knows, and "
                f"{type(self._model).__name__} is not one. Its loss would be that of copying each token.",
                "The labels are shifted, as for any causal model." if self._shifts else self.settings.why_not(_SWITCH),
                corrected=self._shifts,
            )


def _copies(labels: torch.Tensor, ids: torch.Tensor) -> bool | None:
    """None if these labels are too few to tell: they could as well have been shifted by the script."""
    ignored = labels == IGNORED
    if not ((labels == ids) | ignored).all():
        return False
    return None if ((labels[..., :-1] == ids[..., 1:]) | ignored[..., :-1]).all() else True


def _unknown_causal_model(model: Any) -> Any:
    """Also within a wrapper of the script's, whose name Trainer does not know either."""
    known = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    if type(model).__name__ in known:
        return None
    for part in model.modules():
        names = (kind.__name__ for kind in type(part).__mro__ if not kind.__module__.startswith("peft."))
        if hasattr(part, "get_output_embeddings") and any(name in known or name.endswith(_CAUSAL) for name in names):
            is_causal = not getattr(getattr(part, "config", None), "is_encoder_decoder", True)
            return part if is_causal and part.get_output_embeddings() is not None else None
    return None
