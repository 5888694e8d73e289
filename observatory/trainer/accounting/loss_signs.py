"""What shows whether a loss takes account of its window: its graph, and two more passes."""

import math
from typing import Any

import torch

from observatory.core.patching import temporarily
from observatory.remedies.buffers import BufferBackup
from observatory.remedies.random_state import capture_random
from observatory.trainer import adapter

_MEAN, _SUM = 1, 2  # among the reductions of torch's losses
_MOST_NODES = 256
_ADDS, _SCALES = ("AddBackward", "SubBackward"), ("MulBackward", "DivBackward")
_KEEPS_SCALE = ("ToCopy", "Clamp", "NanToNum", "Clone", "View", "Squeeze", "Unsqueeze")


def last_scaling(loss: Any, operation: str) -> float:
    """The plain number that a loss was last divided or multiplied by, else 1."""
    return _scaling(getattr(loss, "grad_fn", None), operation)


def _scaling(node: Any, operation: str) -> float:
    other = _operand(node, operation)
    return float(other) if not isinstance(other, torch.Tensor) or (other.is_cpu and other.dim() == 0) else 1


def _operand(node: Any, operation: str) -> Any:
    is_such = node is not None and node.name().startswith(f"{operation}Backward")
    return node._saved_other if is_such and not any(edge for edge, _ in node.next_functions[1:]) else 1


def _root(loss: Any) -> Any:
    return _past_ddp(getattr(loss, "grad_fn", None), getattr(loss, "output_nr", 0))


def _inputs(node: Any) -> list[Any]:
    return [_past_ddp(*edge) for edge in node.next_functions]


def _past_ddp(node: Any, output: int) -> Any:
    """DDP passes all of a model's outputs through one node, which has an edge for each that is a tensor."""
    is_sink = node is not None and node.name() == "_DDPSinkBackward"
    is_aligned = is_sink and (output == 0 or len(node.next_functions) == len(node.needs_input_grad) - 1)
    return node.next_functions[output][0] if is_aligned else node


class Terms:
    """What a loss adds up. Each term is a chain of nodes: its scalings, then what they scale."""

    def __init__(self, loss: Any) -> None:
        self._chains: list[tuple[Any, ...]] = []
        waiting: list[tuple[Any, ...]] = [(root,)] if (root := _root(loss)) else []
        for _ in range(_MOST_NODES):
            if not waiting:
                break
            *scalings, node = chain = waiting.pop()
            name, edges = node.name(), [edge for edge in _inputs(node) if edge]
            if name.startswith((*_ADDS, "NegBackward", *_KEEPS_SCALE)):
                waiting += [(*scalings, edge) for edge in edges]
            elif not (name.startswith(_SCALES) and len(edges) == 1):
                self._chains.append(chain)
            elif _scaling(node, "Mul"):  # a term is not there while its coefficient is 0
                waiting.append((*chain, edges[0]))

    def __len__(self) -> int:
        return len(self._chains)

    @property
    def form(self) -> object:
        """Equal for batches whose losses are put together alike."""
        return frozenset((*(node.name() for node in chain), _reduction(chain[-1])) for chain in self._chains)

    def counted(self, items: Any) -> list[bool]:
        """For each, whether it is divided by this count."""
        return [items is not None and _is_counted(chain, items) for chain in self._chains]

    def has_suspect(self, items: Any, accumulation: int, rows: int, world: int) -> bool:
        """Whether a term shows no sign of its window, and is a mean or stands beside a counted one."""
        counted = self.counted(items)
        return any(
            (any(counted) or _is_mean(chain)) and not (is_counted or _minds_window(chain, accumulation, rows, world))
            for chain, is_counted in zip(self._chains, counted, strict=True)
        )


def _minds_window(chain: tuple[Any, ...], accumulation: int, rows: int, world: int) -> bool:
    return any(_is_among(_last_divisor(node), accumulation) for node in chain) or any(
        _divisor(node) != 1 and _is_sum_over(node, rows * accumulation, world) for node in chain
    )


def _is_mean(chain: tuple[Any, ...]) -> bool:
    is_divided = any(node.name().startswith("DivBackward") for node in chain)
    return _reduction(chain[-1]) == _MEAN or (_reduction(chain[-1]) == _SUM and is_divided)


def _is_counted(chain: tuple[Any, ...], items: Any) -> bool:
    count = float(torch.as_tensor(items).flatten()[0])
    divisors = (torch.as_tensor(_operand(node, "Div")) for node in chain)
    return any(divisor.numel() == 1 and _is_among(float(divisor), count) for divisor in divisors)


def _reduction(node: Any) -> int | None:
    if node.name().startswith(("MeanBackward", "SumBackward")):
        return _MEAN if node.name().startswith("Mean") else _SUM
    return getattr(node, "_saved_reduction", None)


def adds_up_over_window(loss: Any, accumulation: int, rows: int, world: int) -> bool:
    """Whether each term is divided by the accumulation, or is a sum: plain, or divided by the rows of an update."""
    root = _root(loss)
    if root is not None and root.name().startswith("Mul") and _scaling(root, "Mul") == world:
        root = _inputs(root)[0]  # Trainer's own, against DDP's mean
    terms = [root]
    while terms:
        node = _past(terms.pop(), *_KEEPS_SCALE)
        if node is not None and node.name().startswith(_ADDS):
            terms += [edge for edge in _inputs(node) if edge]
        elif not _is_among(_last_divisor(node), accumulation) and not _is_sum_over(node, rows * accumulation, world):
            return False
    return True


def _past(node: Any, *operations: str) -> Any:
    while node is not None and node.name().startswith(operations):
        node = _inputs(node)[0]
    return node


def _last_divisor(node: Any) -> float:
    """It may come before the mean."""
    return _divisor(_past(node, "Mean", *_KEEPS_SCALE))


def _is_sum_over(node: Any, rows: int, world: int) -> bool:
    divisor = 1.0
    while (own := _divisor(node)) != 1:
        divisor, node = divisor * own, _past(_inputs(node)[0], *_KEEPS_SCALE)
    if node is None or _reduction(node) != _SUM:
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

    def fixed_share(self, batch: Any) -> float | None:
        """The share of the loss that does not shrink as its window grows. None if this batch cannot tell."""
        first, second = (self._loss(batch, scale) for scale in (1, 2))
        return 2 * second / first - 1 if math.isfinite(first) and first else None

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
