"""Reads from a loss's autograd graph what its last operations were. No code of the user's is run."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from observatory.compat.torch import DDP_SINK_NODE, is_saved_by_hook, saved_value

_MEAN, _SUM = 1, 2  # among the reductions of torch's losses
_MOST_NODES = 256
_JOINS = ("AddBackward", "SubBackward", "RsubBackward", "WhereBackward", "ClampBackward", "NanToNum")
_SCALES = ("MulBackward", "DivBackward")
_ZERO_3 = ("PreBackwardFunctionForModule", "PostBackwardFunctionModule")  # which only gather and free weights
_KEEPS_SCALE = ("Neg", "ToCopy", "Clone", "View", "Squeeze", "Unsqueeze", *_ZERO_3)
# The last operation of a loss for each element, where torch's loss functions are not used.
_ELEMENT_LOSSES = ("PowBackward", "AbsBackward", "LogSigmoidBackward", "SoftplusBackward", "LogBackward")


class Term(NamedTuple):
    """One summand of a loss: the node that reduces it to a number, and the factors and divisors that follow."""

    end: Any
    scalings: tuple[Any, ...]

    @property
    def is_mean(self) -> bool:
        """A sum over any divisor counts as one, although the divisor may be the same for all micro-batches."""
        is_divided = any(node.name().startswith("Div") for node in (self.end, *self.scalings))
        return _reduction(self.end) == _MEAN or (is_divided and _reduction(self.end) == _SUM)

    @property
    def is_bare_mean(self) -> bool:
        """One of torch's mean losses, or the mean of a loss for each element, with no factor before or after."""
        if self.scalings or _reduction(self.end) != _MEAN:
            return False
        if not self.end.name().startswith("Mean"):
            return not _has_element_weights(self.end)
        return _is_loss_of_elements(_inputs(self.end)[0])

    def is_divided_by(self, number: Any, or_a_multiple: bool = False) -> bool:
        """Reading a device's number waits for it, so the very tensor is looked for first.

        A divisor that cannot be read may be that number.
        """
        divisors = [divisor for node in self.scalings if (divisor := _operand(node, "Div")) is not None]
        if any(divisor is number or divisor is math.nan for divisor in divisors):
            return True
        values = [float(divisor) for divisor in divisors if torch.as_tensor(divisor).numel() == 1]
        if values and or_a_multiple and _reduction(self.end) == _SUM:
            unit = float(torch.as_tensor(number).flatten()[0])
            return not unit or any(value % unit == 0 for value in values)
        values += [1 / factor for node in self.scalings if (factor := _constant(node, "Mul"))]
        return any(math.isclose(value, torch.as_tensor(number).flatten()[0], rel_tol=1e-6) for value in values)


def terms_of(node: Any) -> list[Term]:
    return list(_terms(node))


def form_of(terms: list[Term]) -> object:
    """Equal for batches whose losses are put together alike."""
    return tuple(
        (term.is_bare_mean, _reduction(term.end), *(n.name() for n in (term.end, *term.scalings))) for term in terms
    )


def is_opaque(node: Any) -> bool:
    """Whether the graph ends in a function that hides its operations, as under torch.compile or nn.DataParallel."""
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def root_of(loss: torch.Tensor) -> Any:
    return _past_ddp(loss.grad_fn, loss.output_nr)


def beneath(node: Any, operation: str, number: float) -> Any:
    """The input of a node that multiplies ("Mul") or divides ("Div") by this plain number. None for any other node."""
    return _inputs(node)[0] if _constant(node, operation) == number else None


def _terms(root: Any) -> Iterator[Term]:
    waiting = [Term(root, ())]
    for _ in range(_MOST_NODES):
        if not waiting:
            return
        node, scalings = term = waiting.pop()
        name, edges = node.name(), [edge for edge in _inputs(node) if edge]
        if name.startswith(_KEEPS_SCALE) or _is_mean_of_a_reduced_loss(node):
            waiting += [Term(edge, scalings) for edge in edges]
        elif name.startswith(_JOINS):  # which may have a factor of their own, as torch.add's `alpha`
            scaled = saved_value(node, "alpha", 1) != 1
            waiting += [Term(edge, (*scalings, node) if scaled else scalings) for edge in edges]
        elif name.startswith(_SCALES) and len(edges) == 1:
            if _constant(node, "Mul") != 0:  # as for a batch that is left out, which shows nothing
                waiting.append(Term(edges[0], (*scalings, node)))
        else:
            yield term


def _is_loss_of_elements(node: Any) -> bool:
    while node.name().startswith(_KEEPS_SCALE):
        node = _inputs(node)[0]
    return bool(node.name().startswith(_ELEMENT_LOSSES) or (_reduction(node) == 0 and _saved(node, "weight") is None))


def _is_mean_of_a_reduced_loss(node: Any) -> bool:
    """A habit from nn.DataParallel. The loss of a single row is a scalar too."""
    is_of_a_scalar = node.name().startswith("MeanBackward") and not saved_value(node, "self_sym_sizes")
    return bool(is_of_a_scalar and not _is_loss_of_elements(_inputs(node)[0]))


def _reduction(node: Any) -> Any:
    name = node.name()
    if name.startswith(("MeanBackward", "SumBackward", "NansumBackward")):
        return _MEAN if name.startswith("Mean") else _SUM
    return saved_value(node, "reduction")


def _has_element_weights(node: Any) -> bool:
    """Cross-entropy divides by the sum of its weights. The other losses take theirs as a factor."""
    return not node.name().startswith("NllLoss") and _saved(node, "weight") is not None


def _saved(node: Any, name: str) -> Any:
    """What a hook has packed, as to offload it, may be unpacked only once. It stands as NaN."""
    return math.nan if is_saved_by_hook(node, name) else saved_value(node, name)


def _operand(node: Any, operation: str) -> Any:
    is_such = node is not None and node.name().startswith(f"{operation}Backward")
    return _saved(node, "other") if is_such and not any(edge for edge, _ in node.next_functions[1:]) else None


def _constant(node: Any, operation: str) -> float | None:
    other = _operand(node, operation)
    is_unread = other is None or (isinstance(other, torch.Tensor) and not (other.is_cpu and other.dim() == 0))
    return None if is_unread else float(other)


def _inputs(node: Any) -> list[Any]:
    return [_past_ddp(*edge) for edge in node.next_functions]


def _past_ddp(node: Any, output: int) -> Any:
    """DDP passes all of a model's outputs through one node, which has an edge for each that is a tensor."""
    is_sink = node is not None and node.name() == DDP_SINK_NODE
    is_aligned = is_sink and (output == 0 or len(node.next_functions) == len(node.needs_input_grad) - 1)
    return node.next_functions[output][0] if is_aligned else node
