"""A component that the user has parked on meta, to free its memory, must not decide where the pipeline computes."""

from typing import Any

import torch

from observatory.core.errors import PlacementError
from observatory.core.findings import finding
from observatory.core.patching import Call
from observatory.integrations.diffusers import components
from observatory.integrations.diffusers.loop import PipelinePlugin, PipelineStage
from observatory.loading import moves

_SWITCH = "execution-device"


class ParkedComponents(PipelinePlugin):
    title = "Minding components on meta"

    def on_attach(self) -> None:
        self._parked: list[str] = []
        self.wrap(PipelineStage.READ_DEVICE, self._device)
        self.wrap(PipelineStage.COMPONENT, self._component)
        if self.settings.allows(_SWITCH):
            self.wrap(PipelineStage.MOVE, self._without_parked)
            self.wrap(PipelineStage.ENABLE_OFFLOAD, self._without_parked)

    def on_call_start(self) -> None:
        self._parked = components.parked(self.loop.pipe)

    def _device(self, read: Call) -> torch.device:
        """diffusers takes it from the first component, whether or not that will compute."""
        stock: torch.device = read()
        pipe, fixes = self.loop.pipe, self.settings.allows(_SWITCH)
        if not (parked := components.parked(pipe)) or not components.working(pipe):
            return stock
        with components.without(pipe, parked):
            right: torch.device = read()
        if right != stock and self.first_time(("device", *parked)):
            self.loop.run(right)  # if this finding begins the run, the run is on that device
            self.report(
                "meta-execution-device",
                f"{self._who_parked(parked[0])}, so the pipeline takes {stock} for its device.",
                f"It is {right}, where the others are." if fixes else self.settings.why_not(_SWITCH),
                corrected=fixes,
                components=parked,
                device=str(right),
            )
        return right if fixes else stock

    def _component(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        assert self.loop.component
        if (name := self.loop.component.name) in self._parked:
            message = f"This call needs {name}, but {self._who_parked(name)}, which discarded its weights."
            fixes = self.settings.allows(_SWITCH)
            action = "The call was stopped." if fixes else self.settings.why_not(_SWITCH)
            found = finding("component-on-meta", None, message, action, component=name)
            if self.first_time(("needed", name)):
                self.loop.report(found)
            if fixes:
                raise PlacementError(f"{message} {found.advice}")
        return call(*args, **kwargs)

    def _without_parked(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        with components.without(self.loop.pipe, components.parked(self.loop.pipe)):
            return call(*args, **kwargs)

    def _who_parked(self, name: str) -> str:
        if line := moves.parked_at.get(vars(self.loop.pipe)[name]):
            return f"{name} was moved to meta at {line}"
        return f"{name} was on meta before it could be seen moving there"
