"""The loss of a few rows as training computes it, but without dropout, and with the model and the Trainer put back."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from observatory.core.patching import temporarily
from observatory.integrations.transformers.attributes import Attributes
from observatory.memory.remedies.loss_terms import NoDropout
from observatory.memory.remedies.splitting import cloned
from observatory.snapshots.buffer_slots import Copies, is_saved, slots_of
from observatory.snapshots.containers import Containers, small_containers
from observatory.snapshots.module_state import Bindings
from observatory.snapshots.own_generators import OwnGenerators
from observatory.snapshots.random_state import capture_random


class WritesBuffersError(Exception):
    """A later part of a batch would see what an earlier one wrote, as in a queue of negatives."""


def training_loss(trainer: Any, items: object, batch: Any) -> torch.Tensor:
    """Past DDP's wrapper and past the compiler, which would each take note of the call."""
    with (
        _rewound(trainer),
        torch.compiler.set_stance("force_eager"),
        trainer.compute_loss_context_manager(),
        temporarily(trainer, log=lambda *args, **kwargs: None),
        NoDropout(),
    ):
        for module in trainer.model.modules():
            # These draw their masks by other means. A cell without dropout computes the same in both modes.
            if isinstance(module, nn.RNNBase) or type(module).__name__.endswith(("DropPath", "StochasticDepth")):
                module.training = False
        inputs = trainer._prepare_inputs(cloned(batch))
        loss: torch.Tensor = trainer.compute_loss(trainer.model, inputs, num_items_in_batch=items)
    return loss


@contextlib.contextmanager
def _rewound(trainer: Any) -> Iterator[None]:
    modules = list(trainer.model.modules())
    modes = [module.training for module in modules]
    held = (value for module in modules for name, value in vars(module).items() if not name.startswith("_"))
    containers, generators = Containers(small_containers(held)), OwnGenerators.of_model(trainer.model)
    attributes, bindings, buffers = Attributes(trainer), Bindings(modules), Copies(slots_of(trainer.model))
    random, states = capture_random(trainer.args.device), generators.states()
    try:
        yield
        if any(map(is_saved, buffers.changed())):
            raise WritesBuffersError
    finally:
        buffers.restore()
        containers.restore()
        for kept in (attributes, bindings, random):
            kept.restore()
        generators.load(states)
        for module, training in zip(modules, modes, strict=True):
            module.training = training
