"""Offers an `Explainer` to the plugins that report an out-of-memory error.

`MemoryPlugin.failure_of` measures, within the failing operator or after the error has reached Python, and puts the
result into `Failure.breakdown`. Ask for the advice at the end of the step, when all of it has been seen:

    advice = self.find(Explainer).advise(failure)  # `find` gives None if this plugin is off
    self.report(
        "oom-recovered", f"{self.what_happened(failure)} {failure.breakdown}", ..., advice=advice.text,
        fragmented=failure.is_fragmentation, **failure.breakdown.evidence(), **advice.evidence(),
    )

Measuring walks the graph, so it is for a step's first failure and for each error that is raised, and not for each
retried operator. It allocates nothing on the device, runs no unpack hook and keeps no tensor. It looks into the box of
a saved-tensor hook, two references deep and through no list or set, so that what is offloaded counts for the advice.

While operator retry is on, it calls `note_operator()` for each operator of the forward pass. Without that, a module
that has no weights is named in the backward pass only by the module around it.
"""

from typing import Any

from observatory.core.patching import Call, Patches
from observatory.engine.order import Stage
from observatory.memory.breakdown.explainer import Explainer
from observatory.memory.failure import Inspector
from observatory.memory.plugin import MemoryPlugin


class MemoryBreakdown(MemoryPlugin):
    title = "Finding what holds the memory"
    in_evaluation = True
    only_when_sampled = ("on_step_start",)

    def on_attach(self) -> None:
        self._explainer, self._watching = self.share(Explainer(self, self._watch_step)), Patches()
        self.share(Inspector(self._explainer.measure))
        self.patches.on_undo(self._watching.undo)

    def on_model_change(self) -> None:
        self._explainer.follow_model()

    def on_step_start(self) -> None:
        self._watching.undo()
        memory = self.gauges.read()
        self._explainer.start_step(memory.allocated if memory else None)

    def _watch_step(self) -> None:
        """An early failure shows only the first layers. If the step gets further, its loss shows them all."""
        if self.steps.in_step:
            self._watching.undo()
            self.wrap(Stage.BACKWARD, self._backward, self._watching)
            self.steps.sample_closely()

    def _backward(self, call: Call, loss: Any, *args: Any, **kwargs: Any) -> Any:
        self._watching.undo()
        self._explainer.see_forward_pass(loss)
        return call(loss, *args, **kwargs)
