"""Proves that a loss is a sum or mean of terms that each depend on one row alone, so that a batch can be split.

Comparing values would not prove it: a term that spans the rows may be small now, or lost in 16-bit rounding. So the
loss's graph must be linear in its reductions, and what those reduce must not change for one row when another row does.
"""

import math
import traceback
from collections.abc import Callable, Container
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from observatory.compat.torch import DDP_SINK_NODE, output_shape
from observatory.core.authorship import LIBRARIES
from observatory.core.frames import package_of
from observatory.memory.remedies import splitting
from observatory.probes.batches import rows_of, tensors_in

_REDUCTIONS = {
    *(torch.sum, torch.mean, torch.Tensor.sum, torch.Tensor.mean),
    *(functional.cross_entropy, functional.nll_loss, functional.kl_div),
    *(functional.binary_cross_entropy, functional.binary_cross_entropy_with_logits),
    *(functional.mse_loss, functional.l1_loss, functional.smooth_l1_loss, functional.huber_loss),
}
_LINEAR = {"Add", "Sub", "Rsub", "Neg", "ToCopy", "Clone", "View", "Squeeze", "Unsqueeze"}
# What these do to two rows tells nothing of what they do to many, as in mixup or in mining hard examples.
_DRAWS_OR_RANKS = {
    *("rand", "randint", "randperm", "multinomial"),
    *("sort", "argsort", "topk", "kthvalue", "median", "quantile"),
}
_SCALES = {"mul", "mul_", "__mul__", "__rmul__", "div", "div_", "__truediv__"}
_PARTNERS = 2
_ROUNDING = 1e-6  # of the largest entry. Experts of a mixture get other numbers of tokens, and round differently.


class NoDropout(TorchFunctionMode):
    """Turns dropout off but leaves the modules in training mode, in which a loss may have further terms."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention:
            args, kwargs = (
                ((*args[:4], 0.0, *args[5:]), kwargs) if len(args) > 4 else (args, kwargs | {"dropout_p": 0.0})
            )
        elif "training" in kwargs and ("dropout" in func.__name__ or func is functional.multi_head_attention_forward):
            kwargs = kwargs | {"training": False}
        return func(*args, **kwargs)


class _Reductions(TorchFunctionMode):
    """Notes each reduction to one number under its node in the graph: which it is, and what it took."""

    def __init__(self) -> None:
        super().__init__()
        self.by_node: dict[Any, tuple[str, list[torch.Tensor]]] = {}
        self.hides_coupling = False
        self._detached: list[torch.Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _REDUCTIONS and args and result.numel() == 1 and result.grad_fn:
            taken = [arg.detach().to("cpu", copy=True) for arg in args[:2] if isinstance(arg, torch.Tensor)]
            self.by_node[result.grad_fn] = func.__name__, taken
        name = getattr(func, "__name__", "")
        if name == "detach" and result.numel() == 1 and args[0].requires_grad:
            self._detached.append(result)
        if name in _DRAWS_OR_RANKS or (name in _SCALES and any(map(self._hides_a_term, args))):
            self.hides_coupling |= _is_users_call()
        return result

    def _hides_a_term(self, factor: object) -> bool:
        """A coefficient that is 0 for now, or one taken from the batch's own loss, whose value hides its gradient."""
        return (isinstance(factor, int | float) and factor == 0) or any(factor is each for each in self._detached)


def _is_users_call() -> bool:
    """Whether the torch function under way was called by the user's code. A library's experts rank each token alone."""
    packages = (package_of(frame) for frame, _ in traceback.walk_stack(None))
    return next(package for package in packages if package not in ("observatory", "torch")) not in LIBRARIES


def outline(loss: torch.Tensor) -> list[str]:
    """The kinds of the loss's terms. It changes when a term is added, as one may be after a warmup."""
    return sorted(node.name() for node in _terms(loss))


def outline_if_rowwise(batch: splitting.Batch, loss_of: Callable[[Any], torch.Tensor]) -> list[str] | None:
    """The loss's `outline` if one row gives the same terms whichever row it is batched with, and else None."""
    row, *partners = _unlike_rows(batch)
    form, alone = _reduced(loss_of, splitting.taken(batch, [row, row]))
    if not (partners and alone):
        return None
    for partner in partners:
        for is_first in (True, False):
            pair = splitting.taken(batch, [row, partner] if is_first else [partner, row])
            beside = _reduced(loss_of, pair)[1]
            if len(beside) != len(alone) or not all(map(_agree, alone, beside, [is_first] * len(alone))):
                return None
    return form


def _reduced(loss_of: Callable[[Any], torch.Tensor], batch: Any) -> tuple[list[str], list[torch.Tensor]]:
    """The outline, and the tensors that the terms reduce. There are none if the terms may need different weighings."""
    keeping_nothing = torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda packed: packed)
    with torch.enable_grad(), keeping_nothing, _Reductions() as seen:
        loss = loss_of(batch)
    terms = _terms(loss, seen.by_node)
    if seen.hides_coupling or not all(node in seen.by_node for node in terms):
        return [], []
    found = [seen.by_node[node] for node in terms]
    are_alike = len({(name, taken[0].shape) for name, taken in found}) == 1
    return outline(loss), [tensor for _, taken in found for tensor in taken] if are_alike else []


def _terms(loss: torch.Tensor, known: Container[Any] = ()) -> list[Any]:
    """Follows the loss's graph through linear operations on scalars, and returns the nodes at which that ends."""
    terms, waiting = [], [(loss.grad_fn, loss.output_nr)] if loss.grad_fn else list[tuple[Any, int]]()
    while waiting:
        node, output = waiting.pop()
        kind, edges = node.name().partition("Backward")[0], node.next_functions
        if is_ddp := node.name() == DDP_SINK_NODE:  # it passes each of the model's outputs on
            edges = edges[output : output + 1]
        below = [(source, slot) for source, slot in edges if source]
        shapes = [output_shape(source, slot) for source, slot in below]
        scales = len(below) == 1 and (is_ddp or kind == "Mul" or (kind == "Div" and edges[0][0] is not None))
        is_linear = (kind in _LINEAR or scales) and node not in known and all(math.prod(shape) == 1 for shape in shapes)
        if is_linear or (kind in ("Sum", "Mean") and not any(shapes)):  # of a scalar
            waiting += below
        else:
            terms.append(node)
    return terms


def _agree(twice: torch.Tensor, beside: torch.Tensor, is_first: bool) -> bool:
    """Whether the row that both batches share has the same entries in both. A mask may have left it any number."""
    if not (twice.dim() and beside.dim()) or len(twice) % 2 or not (half := len(twice) // 2):
        return False
    own = slice(None, half) if is_first else slice(-half, None)
    right, got = twice[own].float(), beside[own].float()
    largest = float(right.nan_to_num(0, 0, 0).abs().max())
    return right.shape == got.shape and torch.allclose(got, right, rtol=0, atol=_ROUNDING * largest, equal_nan=True)


def _unlike_rows(batch: splitting.Batch) -> list[int]:
    """Indices of rows that differ. The most padded is first: attention uses another kernel if no row has padding."""
    singles = [[tensor.cpu() for tensor in tensors_in(row)] for row in splitting.cut(batch, rows_of(batch) or 1)]
    mask, labels = batch.get("attention_mask"), batch.get("labels")
    order = list(range(len(singles)))
    if isinstance(labels, torch.Tensor) and labels.dim():
        order.sort(key=lambda index: bool((labels[index].cpu() == splitting.IGNORED_LABEL).all()))
    if isinstance(mask, torch.Tensor) and mask.dim():
        order.sort(key=lambda index: float(mask[index].cpu().sum()))
    row, *others = order
    return [row, *[index for index in others if not all(map(torch.equal, singles[row], singles[index]))][:_PARTNERS]]
