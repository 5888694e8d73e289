"""What is read from a Trainer's batches and from its model's outputs."""

from typing import TYPE_CHECKING, Any

import torch

from observatory.probes import batches
from observatory.probes.outputs import OutputHook

if TYPE_CHECKING:
    from observatory.integrations.transformers.session import Session

COUNTING = "Counting samples and tokens"


def counter_for(trainer: Any) -> batches.BatchCounter:
    config = getattr(trainer.model, "config", None)
    pad, end = getattr(config, "pad_token_id", None), getattr(config, "eos_token_id", None)
    # Where padding shares its id with the end of text, only a mask can tell them apart.
    pad = pad if isinstance(pad, int) and pad not in (end if isinstance(end, list) else [end]) else None
    filler = getattr(trainer.data_collator, "pad_token_id", None)
    main_input = getattr(trainer.model, "main_input_name", "input_ids")
    return batches.BatchCounter(main_input, pad, filler if isinstance(filler, int) else None)


class FurtherLosses:
    """Those that a model returns beside the one that it is trained on."""

    def __init__(self, session: "Session") -> None:
        self._run, self._replicas = session.run, max(session.trainer.args.n_gpu, 1)
        self._heard: list[tuple[str, Any]] = []
        self._hooks: dict[int, Any] = {}
        self.were_seen = False

    def listen_to(self, model: Any) -> None:
        self._hooks = OutputHook(self._forward_ended).put_on(model) or {}

    def stop_listening(self) -> list[tuple[str, Any]]:
        OutputHook.take_off(self._hooks)
        heard, self._heard, self._hooks = self._heard, [], {}
        self.were_seen |= bool(heard)
        return heard

    def _forward_ended(self, module: object, inputs: object, output: object) -> None:
        if self._run.timeline.phase == "forward" and torch.is_grad_enabled():  # not a teacher's pass, or a trial's
            losses = self._run.probe("Reading losses", batches.other_losses, output, self._replicas)
            self._heard += (losses or {}).items()
