"""Cross-entropy over a large vocabulary in slices of rows, with the loss and the gradients of the whole, bit for bit.

Stock holds the log-softmax and two gradients, each as large as the logits in float32. This holds the logits, in their
own type, and writes the gradient over them unless someone else still has them. It covers transformers' `loss_function`,
and the `CrossEntropyLoss` of its other models.

    sliced = self.find(SlicedLoss)      # from `on_attach` of `LanguageLoss`; ask at `on_train_start` or later
    in_order = [sliced, ...]            # first among the remedies. Its `obstacle` declines where logits are small.

It can be engaged at any time, and holds from the next loss on, so a step whose loss is already computed needs a replay.
That is rare: on an accelerator it also stands by, in any loop, with no help from a stack. It slices each loss whose
backward pass may not fit, or whose forward pass has just failed. `LanguageLoss` reports that as `oom-recovered` itself.
"""

import functools
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from observatory.compat.losses import LANGUAGE_LOSSES, is_only_holder, is_transformed, loss_table, retains_graph
from observatory.compat.saved_tensors import is_in_checkpoint
from observatory.compat.torch import version_of
from observatory.core.oom import is_oom
from observatory.core.patching import Call, Patches
from observatory.memory.failure import Failure
from observatory.memory.gauges import Gauges
from observatory.memory.remedies.lazy_logits import LazyLogits, Rows
from observatory.memory.remedies.remedy import ALREADY_ON, Remedy

_COPIES = 3  # of the logits, in the loss's type, that stock's backward pass holds at once
_WORTHWHILE = 0.1  # of the device, that those must take


class StandIn(NamedTuple):
    """A loss that was sliced without being asked to."""

    needed: int  # bytes, by stock's backward pass
    is_proven: bool  # that stock would have failed


class SlicedLoss(Remedy):
    switch = "sliced-loss"
    label = "the cross-entropy in slices"
    exact = True

    def __init__(self, gauges: Gauges, unfit: Callable[[], str | None]) -> None:
        """`unfit` says why it cannot serve this model."""
        super().__init__(gauges)
        self._unfit, self._patches = unfit, Patches()
        self._is_hooked = self._is_engaged = self._has_sliced = False
        self._on_stand_in: Callable[[StandIn], object] | None = None
        self._roomy_count = 0  # of logits, for which there was room to spare
        self._needed: int | None = None  # by the latest loss

    def obstacle(self, failure: Failure) -> str | None:
        if self._is_engaged or self._has_sliced:
            return ALREADY_ON
        if unfit := self._unfit():
            return unfit
        capacity = None if failure.on_host or not failure.memory else failure.memory.capacity
        return "the logits take little of the memory" if capacity and not self.are_logits_large(capacity) else None

    def are_logits_large(self, capacity: int) -> bool:
        """False too while no forward pass has got as far as the loss."""
        return (self._needed or 0) >= _WORTHWHILE * capacity

    def engage(self) -> None:
        self._hook()
        self._is_engaged = True

    def lift(self) -> None:
        self._is_engaged = False

    def stand_by(self, on_stand_in: Callable[[StandIn], object]) -> None:
        """That is called within the backward pass."""
        self._hook()
        self._on_stand_in = on_stand_in

    def look_again(self) -> None:
        """The room may have shrunk."""
        self._roomy_count = 0

    def close(self) -> None:
        self._patches.undo()
        self._is_hooked, self._is_engaged, self._on_stand_in = False, False, None

    def _hook(self) -> None:
        if self._is_hooked:
            return
        self._is_hooked, table = True, loss_table()
        self._patches.wrap_class(nn.CrossEntropyLoss, "forward", self._of_module)
        for name, function in list(table.items()):
            if getattr(function, "__name__", "") in LANGUAGE_LOSSES:
                table[name] = hooked = self._around(function)
                self._patches.on_undo(functools.partial(_put_back, table, name, hooked, function))

    def _around(self, function: Call) -> Call:
        @functools.wraps(function)
        def hooked(logits: Any, *args: Any, **kwargs: Any) -> Any:
            if is_transformed() or not self._is_candidate(logits):
                return function(logits, *args, **kwargs)
            return self._loss(lambda given: function(given, *args, **kwargs), logits, 4)

        return hooked

    def _of_module(self, call: Call, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_transformed() or not (args and self._is_candidate(args[0])):
            return call(module, *args, **kwargs)
        return self._loss(lambda given: call(module, given, *args[1:], **kwargs), args[0], args[0].itemsize)

    def _is_candidate(self, logits: Any) -> bool:
        is_asked = self._is_engaged or self._on_stand_in is not None
        if not (is_asked and type(logits) is Tensor and logits.requires_grad and logits.dim() > 1):
            return False
        self._has_sliced = False
        if not self._is_engaged and (logits.numel() <= self._roomy_count or is_in_checkpoint()):
            return False  # a checkpoint must take the same path both times, whatever the room is then
        return logits.is_contiguous()

    def _loss(self, compute: Callable[[Tensor], Any], logits: Tensor, itemsize: int) -> Any:
        self._needed = needed = _COPIES * itemsize * logits.numel()
        has_failed = False
        if not (self._is_engaged or self._may_not_fit(logits)):
            try:
                return compute(logits)
            except RuntimeError as error:
                if not (has_failed := is_oom(error)):
                    raise
        before_backward = functools.partial(self._judge, needed, logits.nbytes, has_failed)
        might_fit = not (self._is_engaged or has_failed) and self.gauges.room() + logits.nbytes >= needed
        rows = logits.view(-1, logits.shape[-1])
        source = _Formed(rows, self, None if self._is_engaged else before_backward, is_copied=might_fit)
        self._has_sliced, self.saved_bytes = True, max(needed - 2 * logits.nbytes, 0)
        return compute(LazyLogits.of(source, logits.shape, logits.dtype, logits.device))

    def _may_not_fit(self, logits: Tensor) -> bool:
        """With one more copy, in float32: mixed precision hands one to the script, which may keep it."""
        memory, most = self.gauges.read(), 4 * (_COPIES + 1) * logits.numel()
        device = self.gauges.device
        is_here = logits.device.type == device.type and device.index in (None, logits.device.index)
        if not (memory and memory.capacity and is_here):
            return False
        room = memory.capacity - memory.allocated
        if room >= 2 * most:
            self._roomy_count = logits.numel()
        return room < most and self.are_logits_large(memory.capacity)

    def _judge(self, needed: int, of_logits: int, has_failed: bool) -> None:
        """Only now is it known what the forward pass has left. Stock might have freed the logits."""
        if self._on_stand_in:
            self._on_stand_in(StandIn(needed, has_failed or needed > self.gauges.room(fresh=True) + of_logits))


def _put_back(table: dict[str, Any], name: str, hooked: Call, function: Call) -> None:
    if table.get(name) is hooked:
        table[name] = function


class _Formed(NamedTuple):
    logits: Tensor
    remedy: Remedy
    before_backward: Callable[[], None] | None
    is_copied: bool  # where stock might fit, since it lets a script write to the logits before the backward pass

    def whole(self) -> Tensor:
        return self.logits

    def losses(self, rows: Rows) -> Tensor:
        link: Call = _Link.apply
        apply: Call = _LossOfEachRow.apply
        kept = self.logits.detach().clone() if self.is_copied else self.logits.detach()
        losses: Tensor = apply(link(self.logits), kept, rows, self.remedy, self.before_backward)
        return losses


class _Link(torch.autograd.Function):
    """Zeros in the place of a tensor in the graph. They take no memory, and pass its gradient on."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.new_zeros(()).expand_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class _LossOfEachRow(torch.autograd.Function):
    """It keeps the logits itself, out of reach of saved-tensor hooks, so that it can tell who else holds them."""

    @staticmethod
    def forward(ctx: Any, link: Tensor, logits: Tensor, rows: Rows, remedy: Remedy, before_backward: Any) -> Tensor:
        ctx.link, ctx.logits, ctx.version = link, logits, version_of(logits)
        ctx.rows, ctx.remedy, ctx.before_backward = rows, remedy, before_backward
        return torch.cat([rows.losses(logits[selected], part) for part, selected in rows])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        logits, rows, is_last = ctx.logits, ctx.rows, not retains_graph()
        if logits is None:
            raise RuntimeError("Trying to backward through the graph a second time. Specify retain_graph=True.")
        if version_of(logits) != ctx.version:
            raise RuntimeError(
                "The logits were modified by an inplace operation after their loss was computed. Memory is short, so "
                "Observatory computes that loss in slices, which needs them again. Write `logits = logits / 2`, say."
            )
        if is_last:
            ctx.logits = None
        if ctx.before_backward:
            ctx.before_backward()
        start, is_differentiated = perf_counter(), torch.is_grad_enabled()
        is_spare = is_last and not is_differentiated and is_only_holder(logits)
        gradient = logits.data if is_spare else torch.empty_like(logits)
        for part, selected in rows:
            some = logits[selected] + ctx.link[selected] if is_differentiated else logits[selected].requires_grad_()
            with torch.enable_grad():
                losses = rows.losses(some, part)
            (gradient[selected],) = torch.autograd.grad(losses, some, upstream[part], create_graph=is_differentiated)
        rows.zero_the_others(gradient)
        ctx.remedy.seconds += perf_counter() - start
        return gradient, None, None, None, None
