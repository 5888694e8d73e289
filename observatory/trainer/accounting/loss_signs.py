"""What shows whether a loss takes account of its window: its graph, and two more passes."""

import math
from typing import Any

import torch

from observatory.core.patching import temporarily
from observatory.remedies.buffers import BufferBackup
from observatory.remedies.random_state import capture_random
from observatory.trainer import adapter

_SUM = 2  # among the reductions of torch's losses
_KEEPS_SCALE = ("ToCopy", "Clamp", "NanToNum", "Clone", "View", "Squeeze", "Unsqueeze")


def last_scaling(loss: Any, operation: str) -> float:
    """The plain number that a loss was last divided or multiplied by, else 1."""
    return _scaling(getattr(loss, "grad_fn", None), operation)


def _scaling(node: Any, operation: str) -> float:
    if node is None or not node.name().startswith(operation) or any(edge for edge, _ in node.next_functions[1:]):
        return 1
    other = node._saved_other
    return float(other) if not isinstance(other, torch.Tensor) or (other.is_cpu and other.dim() == 0) else 1


def adds_up_over_window(loss: Any, accumulation: int, rows: int, world: int) -> bool:
    """Whether each term is divided by the accumulation, or is a sum: plain, or divided by the rows of an update."""
    root = getattr(loss, "grad_fn", None)
    if root is not None and root.name().startswith("Mul") and _scaling(root, "Mul") == world:
        root = root.next_functions[0][0]  # Trainer's own, against DDP's mean
    terms = [root]
    while terms:
        node = _past(terms.pop(), *_KEEPS_SCALE)
        if node is not None and node.name().startswith(("AddBackward", "SubBackward")):
            terms += [edge for edge, _ in node.next_functions if edge]
        elif not _is_among(_last_divisor(node), accumulation) and not _is_sum_over(node, rows * accumulation, world):
            return False
    return True


def _past(node: Any, *operations: str) -> Any:
    while node is not None and node.name().startswith(operations):
        node = node.next_functions[0][0]
    return node


def _last_divisor(node: Any) -> float:
    """It may come before the mean."""
    return _divisor(_past(node, "Mean", *_KEEPS_SCALE))


def _is_sum_over(node: Any, rows: int, world: int) -> bool:
    divisor = 1.0
    while (own := _divisor(node)) != 1:
        divisor, node = divisor * own, _past(node.next_functions[0][0], *_KEEPS_SCALE)
    if node is None or not (node.name().startswith("SumBackward") or getattr(node, "_saved_reduction", None) == _SUM):
        return False
    return _is_among(divisor, 1, rows, rows * world)


def _divisor(node: Any) -> float:
    factor = _scaling(node, "Mul")
    return _scaling(node, "Div") / factor if factor else math.inf


def _is_among(value: float, *candidates: float) -> bool:
    return any(math.isclose(value, candidate, rel_tol=1e-6) for candidate in candidates)


class Trials:
    """Further forward passes, which leave no trace."""

    def __init__(self, trainer: Any, buffers: BufferBackup, items: Any, window: int, compiles: bool) -> None:
        self._trainer, self._buffers, self._items, self._window = trainer, buffers, items, window
        self._compiles = compiles

    def is_plain_mean(self, batch: Any) -> bool | None:
        """None if this batch cannot tell."""
        first, second = (self._loss(batch, scale) for scale in (1, 2))
        return math.isclose(first, second, rel_tol=1e-3) if math.isfinite(first) and first else None

    def _loss(self, batch: Any, scale: int) -> float:
        """As if the window were `scale` times as long."""
        trainer, args = self._trainer, self._trainer.args
        random = capture_random(args.device)
        try:
            with (
                self._buffers.preserved(),
                temporarily(args, gradient_accumulation_steps=args.gradient_accumulation_steps * scale),
                temporarily(trainer, current_gradient_accumulation_steps=self._window * scale),
            ):
                count = None if self._items is None else torch.as_tensor(self._items).flatten()[0] * scale
                return float(adapter.loss_without_trace(trainer, batch, count, self._compiles))
        finally:
            random.restore()
