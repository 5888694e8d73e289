"""A language model's head and its cross-entropy as one operation, in slices of rows, so that the logits never exist.

    fused = self.find(FusedLoss)        # as `SlicedLoss`
    in_order = [..., fused, split]      # after all exact remedies. `exact=True` must bar it, and `caveat()` says why.

It works within `micro_batch()`, from the head's forward pass on, so the step that failed needs a replay. Its `obstacle`
declines wherever code of the user's could read the logits, and so in each loop that is written by hand.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from observatory.core.patching import Call, Patches
from observatory.memory.failure import Failure
from observatory.memory.gauges import Gauges
from observatory.memory.head import output_head
from observatory.memory.remedies.lazy_logits import LazyLogits, Rows
from observatory.memory.remedies.remedy import ALREADY_ON, Remedy


class FusedLoss(Remedy):
    switch = "fused-loss"
    label = "a loss that never forms the logits"
    exact = False

    def __init__(self, gauges: Gauges, model: Callable[[], nn.Module], unfit: Callable[[Failure], str | None]) -> None:
        """`unfit` says why it cannot serve this model and loop."""
        super().__init__(gauges)
        self._model, self._unfit = model, unfit
        self._is_engaged = self.were_read = False

    def obstacle(self, failure: Failure) -> str | None:
        if self.were_read:
            return "the model does more with its logits than to take their cross-entropy"
        if self._is_engaged:
            return ALREADY_ON
        head = output_head(self._model())
        if type(head) is not nn.Linear or "forward" in vars(head):
            return "the model's head is not a plain linear layer"
        return self._unfit(failure)

    def caveat(self) -> str:
        return "the head's gradient is summed over slices of rows, which rounds differently"

    def engage(self) -> None:
        self._is_engaged = True

    def lift(self) -> None:
        self._is_engaged = False

    @contextlib.contextmanager
    def micro_batch(self) -> Iterator[None]:
        with Patches() as patches:
            if isinstance(head := output_head(self._model()), nn.Linear) and not self.were_read:
                patches.hook(head, "forward", functools.partial(self._head_forward, head))
            yield

    def _head_forward(self, head: nn.Linear, call: Call, hidden: Tensor) -> Any:
        if not (torch.is_grad_enabled() and hidden.dim() > 1 and head.weight.device == hidden.device):
            return call(hidden)
        kind, shape = hidden.device.type, (*hidden.shape[:-1], head.out_features)
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype
        self.saved_bytes = 2 * dtype.itemsize * torch.Size(shape).numel()
        # A view of a weight that is streamed from the host is one of its copy on the device.
        weight, bias = head.weight.view(head.out_features, -1), None if head.bias is None else head.bias.view(-1)
        return LazyLogits.of(_Unformed(self, hidden.flatten(0, -2), weight, bias), shape, dtype, hidden.device)


class _Unformed:
    def __init__(self, remedy: FusedLoss, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self._remedy, self._inputs = remedy, (hidden, weight, bias)
        self._formed = functools.cache(functools.partial(functional.linear, hidden, weight, bias))

    def whole(self) -> Tensor:
        self._remedy.were_read, self._remedy.saved_bytes = True, 0
        return self._formed()

    def losses(self, rows: Rows) -> Tensor:
        apply: Call = _HeadAndLoss.apply
        losses: Tensor = apply(*self._inputs, rows, self._remedy)
        return losses


class _HeadAndLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, rows: Rows, remedy: Remedy) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias)
        ctx.rows, ctx.remedy = rows, remedy
        return torch.cat([rows.losses(functional.linear(hidden[chosen], weight, bias), part) for part, chosen in rows])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        start, (hidden, weight, bias), rows = perf_counter(), ctx.saved_tensors, ctx.rows
        # Summed in float32, or each slice would add a rounding of its own.
        of_weight, of_bias = (
            torch.zeros_like(each, dtype=torch.promote_types(each.dtype, torch.float32)) if is_needed else None
            for each, is_needed in zip((weight, bias), ctx.needs_input_grad[1:3], strict=True)
        )
        of_hidden = torch.zeros_like(hidden)
        for part, chosen in rows:
            with rows.autocast():
                logits = functional.linear(hidden[chosen], weight, bias).requires_grad_()
            with torch.enable_grad():
                (of_logits,) = torch.autograd.grad(rows.losses(logits, part), logits, upstream[part])
            with rows.autocast():
                of_hidden[chosen] = (of_logits @ weight).to(hidden.dtype)
            if of_weight is not None:
                of_weight.addmm_(of_logits.to(of_weight.dtype).T, hidden[chosen].to(of_weight.dtype))
            if of_bias is not None:
                of_bias += of_logits.sum(0, dtype=of_bias.dtype)
        ctx.remedy.seconds += perf_counter() - start
        return of_hidden, of_weight, of_bias, None, None
