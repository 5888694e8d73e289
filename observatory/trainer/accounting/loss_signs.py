"""What the graph of a loss shows of whether it takes account of its window."""

import itertools
import math
import operator
from typing import Any, NamedTuple

import torch

_MEAN, _SUM = 1, 2  # among the reductions of torch's losses
_MOST_NODES = 256
_JOINS = ("AddBackward", "SubBackward", "RsubBackward", "NegBackward", "WhereBackward")
_SUMS = ("SumBackward", "NansumBackward")
_SCALES = ("MulBackward", "DivBackward")
_KEEPS_SCALE = ("ToCopy", "Clamp", "NanToNum", "Clone", "View", "Squeeze", "Unsqueeze")


class Sizes(NamedTuple):
    """The numbers that a loss may be divided by."""

    accumulation: int
    rows: int  # of a micro-batch
    world: int


def last_scaling(loss: Any, operation: str) -> float:
    """The plain number that a loss was last divided or multiplied by, else 1."""
    return _scaling(getattr(loss, "grad_fn", None), operation)


def _scaling(node: Any, operation: str) -> float:
    return 1 if (constant := _constant(node, operation)) is None else constant


def _constant(node: Any, operation: str) -> float | None:
    other = _operand(node, operation)
    is_unread = other is None or (isinstance(other, torch.Tensor) and not (other.is_cpu and other.dim() == 0))
    return None if is_unread else float(other)


def _operand(node: Any, operation: str) -> Any:
    is_such = node is not None and node.name().startswith(f"{operation}Backward")
    return node._saved_other if is_such and not any(edge for edge, _ in node.next_functions[1:]) else None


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
            if name.startswith((*_JOINS, *_KEEPS_SCALE)) or _is_mean_of_a_scalar(node):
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

    @property
    def is_surely_a_mean(self) -> bool:
        """Only one of torch's losses says so: a plain mean may be over anything."""
        return any(getattr(chain[-1], "_saved_reduction", None) == _MEAN for chain in self._chains)

    def counted(self, items: Any) -> list[bool]:
        """For each, whether it is divided by this count."""
        return [items is not None and _is_counted(chain, items) for chain in self._chains]

    def add_up_over_window(self, sizes: Sizes) -> bool:
        """Whether each is divided by the accumulation, or is a sum: plain, or divided by the rows of an update."""
        rest, rows = self._heedless(sizes), sizes.rows
        if any(_is_plain_sum(chain, rows) for chain in rest):  # beside one, no factor of another is a count
            return all(_is_plain_sum(chain, rows, any_factor=True) for chain in rest)
        return bool(self._chains) and not rest

    def may_sum_means(self, sizes: Sizes) -> bool:
        """Whether each sum is over what looks like means of the rows, such as those of several tasks."""
        ends = [chain[-1] for chain in self._heedless(sizes)]
        return bool(ends) and all(end.name().startswith(_SUMS) and _is_of_means(end, sizes) for end in ends)

    def may_be_a_sum(self, rows: int, devices: int) -> bool:
        """It is none if it is divided by a count, wherever that came from, or is just one of torch's means."""
        scalings = [node for chain in self._chains for node in chain[:-1]]
        if len(self) == 1 and self.is_surely_a_mean and all(_constant(n, "Mul") in (1, devices) for n in scalings):
            return False
        known = (node for node in scalings if node.name().startswith("Div") or _constant(node, "Mul") is not None)
        is_quotient = any(chain[-1].name().startswith("Div") for chain in self._chains)
        return not is_quotient and all(_is_coefficient(node, rows, any_factor=False) for node in known)

    def has_suspect(self, items: Any, sizes: Sizes) -> bool:
        """Whether a term shows no sign of its window, and is a mean or stands beside a counted one."""
        counted = self.counted(items)
        return any(
            (any(counted) or _is_mean(chain)) and not (is_counted or _minds_window(chain, sizes))
            for chain, is_counted in zip(self._chains, counted, strict=True)
        )

    def _heedless(self, sizes: Sizes) -> list[tuple[Any, ...]]:
        return [chain for chain in self._chains if not _minds_window(chain, sizes)]


def _minds_window(chain: tuple[Any, ...], sizes: Sizes) -> bool:
    accumulation, rows, world = sizes
    if any(_is_among(_last_divisor(node), accumulation) for node in chain):
        return True
    divisors, update = itertools.accumulate(map(_divisor, chain[-2::-1]), operator.mul), rows * accumulation
    return _reduction(chain[-1]) == _SUM and any(
        each != 1 and _is_among(each, update, update * world) for each in divisors
    )


def _is_of_means(node: Any, sizes: Sizes) -> bool:
    """Of all that goes into this node."""
    return all(_is_mean_of_rows(edge, sizes) for edge in _inputs(node) if edge)


def _is_mean_of_rows(node: Any, sizes: Sizes) -> bool:
    name, divisor, rows = node.name(), _divisor(node), sizes.rows
    if _is_among(divisor, sizes.accumulation) or not math.isfinite(divisor):
        return False
    if (divisor > 1 or _constant(node, "Div")) and _is_among(divisor / rows, round(divisor / rows)):
        return True
    if name.startswith(("Stack", "Cat", "Neg", *_SCALES, *_KEEPS_SCALE)):
        return _is_of_means(node, sizes)
    return _reduction(node) == _MEAN and 0 in getattr(node, "_saved_dim", (0,))


def _is_plain_sum(chain: tuple[Any, ...], rows: int, any_factor: bool = False) -> bool:
    return _reduction(chain[-1]) == _SUM and all(_is_coefficient(node, rows, any_factor) for node in chain[:-1])


def _is_coefficient(node: Any, rows: int, any_factor: bool) -> bool:
    """Whether it scales by a number that can hardly be a count of the batch's rows, tokens or elements."""
    if (factor := _constant(node, "Mul")) is None:
        return _constant(node, "Div") == 2 < rows
    count = 1 / abs(factor)
    return any_factor or not (math.isfinite(count) and _is_among(count, round(count)) and round(count) >= max(rows, 2))


def _is_mean(chain: tuple[Any, ...]) -> bool:
    is_divided = any(node.name().startswith("DivBackward") for node in chain)
    return _reduction(chain[-1]) == _MEAN or (_reduction(chain[-1]) == _SUM and is_divided)


def _is_mean_of_a_scalar(node: Any) -> bool:
    """A habit from nn.DataParallel."""
    return bool(node.name().startswith("MeanBackward") and not node._saved_self_sym_sizes)


def _is_counted(chain: tuple[Any, ...], items: Any) -> bool:
    count = float(torch.as_tensor(items).flatten()[0])
    divisors = (torch.as_tensor(other) for node in chain if (other := _operand(node, "Div")) is not None)
    return any(divisor.numel() == 1 and _is_among(float(divisor), count) for divisor in divisors)


def _reduction(node: Any) -> int | None:
    if node.name().startswith(("MeanBackward", *_SUMS)):
        return _MEAN if node.name().startswith("Mean") else _SUM
    return getattr(node, "_saved_reduction", None)


def _past(node: Any, *operations: str) -> Any:
    while node is not None and node.name().startswith(operations):
        node = _inputs(node)[0]
    return node


def _last_divisor(node: Any) -> float:
    """It may come before the mean."""
    return _divisor(_past(node, "Mean", *_KEEPS_SCALE))


def _divisor(node: Any) -> float:
    factor = _scaling(node, "Mul")
    return abs(_scaling(node, "Div") / factor) if factor else math.inf


def _is_among(value: float, *candidates: float) -> bool:
    return any(math.isclose(value, candidate, rel_tol=1e-6) for candidate in candidates)
