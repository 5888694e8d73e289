"""Sees that a resume, and load_best_model_at_end, really load the weights.

transformers 5 saves many models under their older key names, and Trainer loads them back without converting those.
"""

import copy
import functools
from pathlib import Path
from typing import Any

import torch

from observatory.compat import transformers as compat
from observatory.core.errors import CheckpointError, OwnError
from observatory.core.patching import Call
from observatory.core.signals import reraise_if_signalled
from observatory.core.text import counted, describe, listed
from observatory.integrations.transformers.plugin import TrainerPlugin
from observatory.integrations.transformers.targets import TrainerStage
from observatory.snapshots.random_state import capture_random

_SWITCH = "resume"


class LoadedWeights(TrainerPlugin):
    title = "Checking the loaded weights"

    def on_attach(self) -> None:
        self._resumes_from: str | None = None
        self.wrap(TrainerStage.LOAD_WEIGHTS, self._load_weights)
        self.wrap(TrainerStage.AFTER_LOADING_WEIGHTS, self._after_load)

    def _load_weights(self, call: Call, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> Any:
        self._resumes_from = resume_from_checkpoint
        try:
            return call(resume_from_checkpoint, *args, **kwargs)
        finally:
            self._resumes_from = None

    def _after_load(self, call: Call, load_result: Any, *args: Any, **kwargs: Any) -> Any:
        return None if self.guarded(self._mend, load_result) else call(load_result, *args, **kwargs)

    def _mend(self, result: Any) -> bool:
        """Keys that are missing with none left over were not saved, which may be on purpose."""
        folder = self._resumes_from or self.trainer.state.best_model_checkpoint
        if not (folder and getattr(result, "unexpected_keys", None)) or self.loop.strategy.is_sharded:
            return False
        if not (missed := self._missed(set(result.missing_keys))):
            return False
        if not self.settings.allows(_SWITCH):
            self._name(folder, missed, self.settings.why_not(_SWITCH), mended=False)
            return False
        try:
            self.trainer.model.load_state_dict(self._converted(folder, missed), False)
        except Exception as error:
            reraise_if_signalled(error)
            self._give_up(folder, missed, describe(error))
            return False
        self._name(folder, missed, "They were converted and loaded, as from_pretrained does.", mended=True)
        return True

    def _missed(self, missing: set[str]) -> dict[str, torch.Tensor]:
        """A tied weight is saved, and loaded, under one of its names."""
        tensors = self.trainer.model.state_dict(keep_vars=True)
        loaded = {id(tensor) for name, tensor in tensors.items() if name not in missing}
        unsaved = compat.unsaved_keys(self.trainer.model)
        return {name: tensor for name, tensor in tensors.items() if id(tensor) not in loaded and name not in unsaved}

    def _converted(self, folder: str, missed: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        model, random = self.trainer.model, capture_random()
        floats = (tensor.dtype for tensor in missed.values() if tensor.is_floating_point())
        widest = functools.reduce(torch.promote_types, floats, model.dtype)
        dtype = {compat.dtype_keyword(model): widest}
        try:
            twin, loading = type(model).from_pretrained(
                folder, config=copy.deepcopy(model.config), output_loading_info=True, **dtype
            )
        finally:
            random.restore()
        if absent := sorted(missed.keys() & set(loading["missing_keys"])):
            raise OwnError(f"from_pretrained does not find {listed(absent)} either")
        converted = twin.state_dict()
        return {name: converted[name] for name in missed}

    def _give_up(self, folder: str, missed: dict[str, torch.Tensor], cause: str) -> None:
        stops = self._resumes_from is not None and any(tensor.requires_grad for tensor in missed.values())
        effect = "The run was not started." if stops else "They stay as they were."
        failure = f"They could not be converted ({cause})."
        message = self._name(folder, missed, f"{failure} {effect}", mended=False)
        if stops:
            advice = f'To go on without them, pass disable="{_SWITCH}" to the callback.'
            raise CheckpointError(f"{message} {failure} {advice}")

    def _name(self, folder: str, missed: dict[str, torch.Tensor], action: str, mended: bool) -> str:
        names = list(missed)
        message = (
            f"Trainer did not load {counted(len(names), 'tensor')} from {Path(folder).name}, whose keys have other "
            f"names: {listed(names)}."
        )
        self.report(
            "weights-not-loaded",
            message,
            action,
            severity=None if mended else "error",
            corrected=mended,
            tensors=names[:20],
        )
        return message
