"""What the memory parts share: seeing a failure, making room, and putting both into the user's terms."""

import traceback
from typing import Any

from observatory.core.oom import is_host_oom, requested_bytes
from observatory.core.text import size
from observatory.integrations.transformers import adapter
from observatory.integrations.transformers.part import Part
from observatory.memory.failure import Failure
from observatory.memory.gauges import Gauges
from observatory.memory.remedies.reclaim import Reclaimed, reclaim
from observatory.probes.shards import own_part

_DOING = {
    "data": "Moving a batch",
    "forward": "The forward pass",
    "backward": "The backward pass",
    "clipping": "Clipping the gradients",
    "optimizer": "The optimizer step",
    "evaluate": "Evaluation",
}
_NOTE = "_observatory_failure"


class MemoryPart(Part):
    def failure_of(self, error: BaseException, phase: str, elements: int = 0) -> Failure:
        """Measures what the failed attempt holds, then lets go of it: the traceback keeps its activations alive."""
        allocator = self.session.run.allocator
        memory = allocator.read_at(error) if allocator else None
        gradients = (own_part(weight.grad) for weight in self.trainer.model.parameters() if weight.grad is not None)
        held = sum(
            gradient.nbytes for gradient in gradients if not gradient.is_sparse and gradient.is_cpu == (memory is None)
        )
        failure = Failure(phase, is_host_oom(error) or memory is None, requested_bytes(error), memory, elements, held)
        traceback.clear_frames(error.__traceback__)
        vars(error)[_NOTE] = failure
        if failure.shortfall and self.session.began:
            self.session.buffers.make_room(failure.shortfall)
        return failure

    def reclaim(self, collect: bool = True) -> Reclaimed:
        run = self.session.run
        return reclaim(run.allocator, run.host, collect) if self.settings.allows("reclaim") else Reclaimed(0, 0, 0)

    def used(self) -> int:
        run = self.session.run
        memory = run.allocator.read() if run.allocator else None
        return memory.allocated if memory else run.host.private_bytes() if run.host else 0

    def host_room(self) -> int:
        host = self.session.run.host
        return host.room() if host else 0

    def room(self) -> int:
        """Free where the model computes."""
        memory = self.session.run.allocator and self.session.run.allocator.read()
        return memory.capacity - memory.allocated if memory and memory.capacity is not None else self.host_room()

    @property
    def gauges(self) -> Gauges:
        run = self.session.run
        return Gauges(run.device, run.allocator, run.host, self.settings.allows("reclaim"))

    def what_happened(self, failure: Failure) -> str:
        place = "the host" if failure.on_host else str(self.session.run.device)
        text = f"{_DOING.get(failure.phase, 'Trainer')} ran out of memory on {place}"
        if failure.requested:
            text += f", asking for {size(failure.requested)} more"
        if not failure.on_host and (memory := failure.memory) and memory.capacity is not None:
            text += f" with {size(memory.allocated)} of {size(memory.capacity)} in use"
            if failure.is_fragmentation:
                text += f". Another {size((memory.reserved or 0) - memory.allocated)} was free, but fragmented"
        return text + "."

    def advice_for(self, failure: Failure, parts: int = 2) -> str:
        args = self.trainer.args
        if failure.is_fragmentation:
            return "Set PYTORCH_ALLOC_CONF=expandable_segments:True, or pad batches to a few fixed lengths."
        if failure.phase == "evaluate":
            smaller = max(args.per_device_eval_batch_size // parts, 1)
            return f"per_device_eval_batch_size={smaller}, eval_accumulation_steps=1."
        if failure.phase == "optimizer":
            return 'An optimizer with less state, such as optim="adafactor", or fewer trained parameters, as with LoRA.'
        return smaller_batch(args, parts)


def noted_failure(error: BaseException) -> Failure | None:
    """Takes our note off an error, before the user sees it."""
    failure: Failure | None = vars(error).pop(_NOTE, None)
    return failure


def smaller_batch(args: Any, parts: int) -> str:
    """Arguments that keep the rows of an update."""
    batch = args.per_device_train_batch_size
    if batch == 1:
        return "Shorter rows, bf16=True, or fewer trained parameters, as with LoRA."
    smaller = max(size for size in range(1, max(batch // parts, 1) + 1) if batch % size == 0)
    if adapter.updates_in_backward(args):
        return f"per_device_train_batch_size={smaller}."
    accumulation = args.gradient_accumulation_steps * batch // smaller
    return f"per_device_train_batch_size={smaller}, gradient_accumulation_steps={accumulation}."
