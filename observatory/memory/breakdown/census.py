"""Sorts the tensors that are alive into weights, gradients, optimizer state, activations and logits."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

import torch

from observatory.compat.torch import sparse_values
from observatory.engine.loop import TrainingLoop
from observatory.memory.breakdown.frames import Stack
from observatory.memory.breakdown.graph import Graph
from observatory.memory.breakdown.layout import Layout, storage_of
from observatory.memory.remedies.optimizer_state import tensors_of
from observatory.probes.shards import local_part


class Census:
    """Each storage counts once, whatever views it. It holds no tensor afterwards."""

    def __init__(
        self, loop: TrainingLoop, layout: Layout, stack: Stack, seen_in: Mapping[int, str], device: torch.device
    ) -> None:
        self._layout, self._device, self._counted = layout, device, set[int]()
        weights, optimizer = list(loop.model.parameters()), loop.torch_optimizer
        self.parts = {
            "weights": self._count([*weights, *loop.model.buffers()]),
            "gradients": self._count(weight.grad for weight in weights if weight.is_leaf),
            "optimizer_state": self._count(tensors_of(optimizer) if hasattr(optimizer, "state") else ()),
            "activations": 0,
            "logits": 0,
        }
        self.layers = Counter[str]()  # on the device
        self.saved = Counter[str]()  # and those that a hook has offloaded too
        addresses = {storage.data_ptr(): id(weight) for weight in weights if (storage := storage_of(weight))}
        running = stack.modules[-1] if stack.modules else None
        roots = (stack.node, *(tensor.grad_fn for tensor in stack.tensors))
        graph = Graph(roots, layout, addresses, seen_in, running or "")
        self.module = graph.module_of(stack.node) if running is None and stack.in_backward else running
        counts, self.casts_weights = graph.logit_counts(), graph.casts_weights()
        self.is_past_layers = bool(counts) and self.module is not None and not layout.is_in_layer(self.module)
        self.logit_count = max(counts, default=0) or self._logits_of_inputs(stack)
        of_logits = {itemsize * count for count in counts for itemsize in (2, 4)}  # a box need not keep the shape
        for layer, storage in graph.kept(self._counted):
            amount, is_here = storage.nbytes(), self._is_here(storage)
            if amount in of_logits and not layout.is_in_layer(layer):
                self.parts["logits"] += amount * is_here
            else:
                self.saved[layer] += amount
                self.layers[layer] += amount * is_here
        self.parts["activations"] = self.layers.total()
        self.parts["logits"] += self._count(each for each in stack.tensors if self._is_logits(each, self.module or ""))

    def _logits_of_inputs(self, stack: Stack) -> int:
        tokens = next((stack.inputs[key] for key in ("labels", "input_ids", "0") if key in stack.inputs), None)
        return 0 if tokens is None or tokens.is_floating_point() else tokens.numel() * (self._layout.vocabulary or 0)

    def _is_logits(self, tensor: torch.Tensor, module: str) -> bool:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.dim() < 2 or self._layout.is_in_layer(module):
            return False
        return tensor.shape[-1] == self._layout.vocabulary and tensor.stride(-1) == 1

    def _is_here(self, storage: torch.UntypedStorage) -> bool:
        return storage.device.type == self._device.type and self._device.index in (None, storage.device.index)

    def _count(self, tensors: Iterable[torch.Tensor | None]) -> int:
        """A view of a flat buffer, as under sharding, counts with its own size."""
        viewed: dict[int, dict[int, int]] = defaultdict(dict)  # bytes, by the addresses of a storage and of its views
        whole = {}
        for part in (local_part(each) for each in tensors if each is not None):
            tensor = sparse_values(part) if part.is_sparse else part
            storage = storage_of(tensor)
            if storage is not None and (address := storage.data_ptr()) not in self._counted:
                viewed[address][tensor.data_ptr()] = max(tensor.nbytes, viewed[address].get(tensor.data_ptr(), 0))
                whole[address] = storage.nbytes() * self._is_here(storage)
        self._counted |= whole.keys()
        return sum(min(sum(viewed[address].values()), amount) for address, amount in whole.items())
