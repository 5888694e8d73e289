"""The loss of a few rows as training computes it, but without dropout, and with the model and the loop put back."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from observatory.engine.loop import TrainingLoop
from observatory.memory.remedies.loss_terms import NoDropout
from observatory.memory.remedies.splitting import cloned
from observatory.snapshots.buffer_slots import BufferSnapshot, is_saved, slots_of
from observatory.snapshots.containers import AttributeSnapshot, ContainerSnapshot, small_containers
from observatory.snapshots.own_generators import OwnGenerators
from observatory.snapshots.random_state import capture_random
from observatory.snapshots.snapshot import restoring


class WritesBuffersError(Exception):
    """A later part of a batch would see what an earlier one wrote, as in a queue of negatives."""


def trial_loss(loop: TrainingLoop, batch: Any) -> torch.Tensor:
    """Past the compiler, which would take note of the call."""
    with _rewound(loop), torch.compiler.set_stance("force_eager"), NoDropout():
        for module in loop.model.modules():
            # These draw their masks by other means. A cell without dropout computes the same in both modes.
            if isinstance(module, nn.RNNBase) or type(module).__name__.endswith(("DropPath", "StochasticDepth")):
                module.training = False
        return loop.training_loss(cloned(batch))


@contextlib.contextmanager
def _rewound(loop: TrainingLoop) -> Iterator[None]:
    modules = list(loop.model.modules())
    modes = [module.training for module in modules]
    held = (value for module in modules for name, value in vars(module).items() if not name.startswith("_"))
    buffers, generators = BufferSnapshot(slots_of(loop.model)), OwnGenerators.of_model(loop.model).snapshot()
    attributes = ContainerSnapshot(small_containers(held)), loop.snapshot(fresh=True), AttributeSnapshot(modules)
    try:
        with restoring(buffers, *attributes, capture_random(loop.device), generators):
            yield
            if any(map(is_saved, buffers.changed())):
                raise WritesBuffersError
    finally:
        for module, training in zip(modules, modes, strict=True):
            module.training = training
