"""What the memory plugins of a training loop share: seeing a failure, and putting it into the user's terms."""

import functools
from dataclasses import replace

from observatory.core.isolation import ErrorCopy
from observatory.core.oom import is_oom
from observatory.engine.training_plugin import TrainingPlugin
from observatory.memory.failure import Breakdown, Failure, Inspector
from observatory.memory.gauges import Gauges
from observatory.probes.shards import local_part

_SUBJECTS = {
    "data": "Moving a batch",
    "forward": "The forward pass",
    "backward": "The backward pass",
    "clipping": "Clipping the gradients",
    "optimizer": "The optimizer step",
    "evaluate": "Evaluation",
}
_NOTE = "_observatory_failure"


class MemoryPlugin(TrainingPlugin):
    _latest_oom: ErrorCopy | None = None

    @property
    def is_splitting(self) -> bool:
        """Whether its wrappers may call the loop with a part of a batch."""
        return False

    def error_for_result(self) -> BaseException | None:
        """The error that the split had saved the run from."""
        return self._latest_oom.rebuilt() if self._latest_oom and self.is_splitting else None

    @functools.cached_property
    def gauges(self) -> Gauges:
        return Gauges(self.run.device, self.run.allocator, self.run.host, self.settings.allows("reclaim"))

    def failure_of(self, error: BaseException, phase: str, elements: int = 0) -> Failure:
        """It is also noted on the error, for the plugin that explains one from which there was no recovery."""
        noted = noted_failure(error)  # within the operator, before autograd freed the activations
        breakdown = (noted and noted.breakdown) or self.breakdown_of(error)
        self._latest_oom = ErrorCopy.of(error) if is_oom(error) else self._latest_oom
        gradients = (local_part(weight.grad) for weight in self.loop.model.parameters() if weight.grad is not None)
        on_host = self.gauges.read() is None
        held = sum(gradient.nbytes for gradient in gradients if not gradient.is_sparse and gradient.is_cpu == on_host)
        failure = replace(self.gauges.failure_of(error, phase, elements, held=held), breakdown=breakdown)
        note_failure(error, failure)
        if failure.shortfall and self.steps.has_started:
            self.steps.buffers.make_room(failure.shortfall)
        return failure

    def breakdown_of(self, error: BaseException) -> Breakdown | None:
        """Before the error's frames are cleared."""
        return inspector.measure(error) if (inspector := self.find(Inspector)) else None

    def what_happened(self, failure: Failure) -> str:
        return self.gauges.what_happened(failure, _SUBJECTS.get(failure.phase, "The training loop"))

    def advice_for(self, failure: Failure, parts: int = 2) -> str:
        if failure.is_fragmentation:
            return "Set PYTORCH_ALLOC_CONF=expandable_segments:True, or pad batches to a few fixed lengths."
        if failure.phase == "evaluate":
            return self.loop.evaluation.smaller_batch(parts)
        if failure.phase == "optimizer":
            return "Use an optimizer with less state, such as Adafactor, or train fewer parameters, as with LoRA."
        return self.loop.smaller_batch(parts)


def note_failure(error: BaseException, failure: Failure) -> None:
    vars(error)[_NOTE] = failure


def noted_failure(error: BaseException) -> Failure | None:
    """Takes our note off an error, before the user sees it."""
    failure: Failure | None = vars(error).pop(_NOTE, None)
    return failure
