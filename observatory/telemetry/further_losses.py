"""The losses that a model returns beside the one that it is trained on."""

from typing import Any

import torch

from observatory.probes import batches
from observatory.probes.outputs import OutputHook
from observatory.runtime.run import Run


class FurtherLosses:
    def __init__(self, run: Run, replicas: int) -> None:
        self._run, self._replicas = run, replicas
        self._heard: list[tuple[str, Any]] = []
        self._hooks: dict[int, Any] = {}
        self.were_seen = False

    def listen_to(self, model: Any) -> None:
        self._hooks = OutputHook(self._run.probe, "Reading losses", self._forward_ended).register(model) or {}

    def stop_listening(self) -> list[tuple[str, Any]]:
        OutputHook.remove(self._hooks)
        heard, self._heard, self._hooks = self._heard, [], {}
        self.were_seen |= bool(heard)
        return heard

    def _forward_ended(self, module: object, inputs: object, output: object) -> None:
        if self._run.timeline.phase == "forward" and torch.is_grad_enabled():  # not a teacher's pass, or a trial's
            self._heard += batches.other_losses(output, self._replicas).items()
