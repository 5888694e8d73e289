"""Puts back all that an extra pass of the model may change."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from observatory.engine.loop import TrainingLoop
from observatory.snapshots.buffer_slots import BufferSnapshot, own_elements, slots_of
from observatory.snapshots.containers import AttributeSnapshot, ContainerSnapshot, small_containers
from observatory.snapshots.own_generators import OwnGenerators
from observatory.snapshots.random_state import capture_random
from observatory.snapshots.snapshot import restoring

_BUDGET = 64 << 20  # bytes, on the host


class _TensorSnapshot:
    """Of tensors that a pass may write to in place, such as a metric's sum or a codebook. The smallest come first."""

    def __init__(self, values: Iterable[Any]) -> None:
        plain = {value for value in values if type(value) in (torch.Tensor, torch.nn.Parameter) and _is_state(value)}
        self._copies, room = [], _BUDGET
        for tensor in sorted(plain, key=lambda each: each.nbytes):
            if (room := room - tensor.nbytes) >= 0:
                self._copies.append((tensor, tensor.detach().to("cpu", copy=True)))

    def restore(self) -> None:
        for tensor, copy in self._copies:
            if tensor.shape == copy.shape:
                tensor.data[own_elements(tensor)].copy_(copy[own_elements(tensor)])


def _is_state(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
    return is_dense and not (tensor.requires_grad or tensor.is_inference())


@contextlib.contextmanager
def rewound(loop: TrainingLoop) -> Iterator[None]:
    """The pass also goes past the compiler, and warns of nothing."""
    model, modules = loop.model, list(loop.model.modules())
    held = [value for module in modules for name, value in vars(module).items() if not name.startswith("_")]
    tensors = BufferSnapshot(slots_of(model)), _TensorSnapshot([*held, *model.parameters()])
    attributes = ContainerSnapshot(small_containers(held)), loop.snapshot(fresh=True), AttributeSnapshot(modules)
    generators = capture_random(loop.device), OwnGenerators.of_model(model).snapshot()
    with restoring(*tensors, *attributes, *generators), torch.compiler.set_stance("force_eager"):  # noqa: SIM117
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
