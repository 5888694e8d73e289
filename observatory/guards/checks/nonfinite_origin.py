"""Traces non-finite gradients to the first module whose output or gradient was not finite, and to the step's rows."""

import contextlib
import functools
import math
import sys
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from observatory.core.frames import locals_of
from observatory.core.patching import Call
from observatory.core.signals import reraise_if_signalled
from observatory.core.text import listed
from observatory.distributed import ranks
from observatory.engine.order import Stage
from observatory.engine.rows import StepRows
from observatory.guards.checks import board
from observatory.guards.checks.check import RunCheck
from observatory.guards.checks.kept_calls import KeptCall, KeptCalls
from observatory.guards.checks.lightning import lightning_trainer, training_step
from observatory.guards.checks.module_trace import ModuleTrace, Origin
from observatory.guards.checks.rewinding import rewound

_DEVICE_LAG = 2  # steps, after which the guard hears of a fault on a device
_MOST_ROWS = 1024
_RANK_WAIT = 5.0  # seconds. A rank that once did not answer is not waited for again.


class Cause(NamedTuple):
    sentences: str  # each after a space
    evidence: dict[str, Any]


class Causes(NamedTuple):
    """Shared with the gradient guard."""

    of: Callable[[int, bool], Cause | None]  # (the step, whether its update was skipped)


class NonFiniteOrigin(RunCheck):
    """The step's passes are run again, but only after a skipped update: without that the run would be dead already."""

    title = "Tracing non-finite gradients"
    only_when_sampled = ("on_step_end",)

    def on_train_start(self) -> None:
        loop, self._calls = self.loop, KeptCalls(0 if self.run.timeline.device is None else _DEVICE_LAG)
        self._ranks_answer = True
        self.share(Causes(functools.partial(self.guarded, self._cause)), self.train_patches)
        self.train_patches.on_undo(functools.partial(self._calls.end_step, math.inf))
        is_guarded = self.settings.allows("skip-update") and not loop.step_owner
        if not is_guarded or loop.strategy.is_sharded:
            self.mute("on_step_end")
        elif not loop.user_code.in_batches():
            self.wrap(Stage.MICRO_BATCH, self._micro_batch, self.train_patches)
        elif trainer := lightning_trainer(loop):
            if trainer.lightning_module.automatic_optimization:  # or its training_step would make an update
                self.wrap(Stage.FORWARD, functools.partial(self._training_step, trainer), self.train_patches)
        else:
            self._device_type = loop.device.type
            self.wrap(Stage.FORWARD, self._forward, self.train_patches)

    def on_step_end(self) -> None:
        self._calls.end_step(self.steps.meter.step)

    def _micro_batch(self, call: Call, batch: Any) -> Any:
        self._keep(self.loop.training_loss, batch)
        return call(batch)

    def _training_step(self, trainer: Any, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        self._keep(functools.partial(training_step, trainer), (args, kwargs))
        return call(*args, **kwargs)

    def _forward(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        """Only the model's own call is run again, and none of the script's lines around it."""
        if torch.is_grad_enabled() and (model := self._called_model()) is not None:
            kind = self._device_type
            autocast = (kind, torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else None
            self._keep(functools.partial(_called, model, autocast), (args, kwargs))
        return call(*args, **kwargs)

    def _called_model(self) -> nn.Module | None:
        """Without its wrappers, such as DDP."""
        if type(model := self.loop.model).forward is not nn.Module.forward:
            return model
        called = _module_under_way()
        inside = (vars(each) for each in called.modules()) if called is not None else ()
        return next((own for each in inside for own in model.children() if vars(own) is each), None)

    def _keep(self, function: Callable[[Any], Any], inputs: Any) -> None:
        steps = self.steps
        if steps.is_sampled:
            self._calls.measure(steps.meter.step, inputs, steps.meter.memory or self.run.read_memory())
        self._calls.add(steps.meter.step, steps.random_at_start, function, inputs)

    def _cause(self, step: int, was_skipped: bool) -> Cause:
        began, calls, known = time.monotonic(), self._calls.of(step) if was_skipped else [], self.find(StepRows)
        origin, rank = self._origin(calls) if calls else None, None
        rows = ((known and known.of(step)) or [])[:_MOST_ROWS] or None
        if calls and not self.loop.strategy.is_alone:
            rank, origin, rows = self._among_ranks(step, origin, rows, time.monotonic() - began)
        sentences, evidence = "", dict[str, Any](rank=rank, rows=rows)
        if origin:
            name = origin.module or type(self.loop.model).__name__
            evidence |= {"module": name, "pass": "backward" if origin.is_gradient else "forward"}
            sentences = f" The first to be so was {'a gradient in' if origin.is_gradient else 'the output of'} {name}"
            sentences += f" on rank {rank}" * (rank is not None)
            sentences += ", whose input was not finite either." if origin.came_in else "."
        if rows and (rank is not None or self.loop.strategy.is_alone):  # or each rank's finding would read otherwise
            sentences += f" The rows of the step: {listed(list(map(str, rows)), 8)}."
        return Cause(sentences, evidence)

    def _among_ranks(
        self, step: int, origin: Origin | None, rows: list[int] | None, took: float
    ) -> tuple[int | None, Origin | None, list[int] | None]:
        """All ranks skip, but the fault shows only on the one that had the rows. The lowest such rank is named."""
        strategy, key = self.loop.strategy, f"nonfinite/{self.run.info.id}/{step}"
        board.post(f"{key}/{strategy.rank}", [origin, rows])
        deadline = time.monotonic() + (2 * took + _RANK_WAIT) * self._ranks_answer
        for rank in range(strategy.world_size):
            note = board.read(f"{key}/{rank}", deadline)
            self._ranks_answer &= note is not None
            if note and note[0]:
                return rank, Origin(*note[0]), note[1]
        return None, origin, rows

    def _origin(self, calls: list[KeptCall]) -> Origin | None:
        """A micro-batch whose labels are all masked has a NaN loss and harms nothing, so that comes last."""
        first = None
        with _giving_up(), rewound(self.loop):
            if random := calls[0].random:
                random.restore()
            for call in calls:
                trace = self._traced(call)
                if trace.spoils_gradients:
                    return trace.origin
                first = first or trace.origin
        return first

    def _traced(self, call: KeptCall) -> ModuleTrace:
        for with_gradients in (True, False):  # the second needs less memory
            trace = ModuleTrace(self.loop.model)
            with _giving_up(), torch.set_grad_enabled(with_gradients):
                ranks.alone(functools.partial(trace.run, call.again))
                break
            if trace.origin:
                break
        return trace


def _called(model: nn.Module, autocast: tuple[str, torch.dtype] | None, inputs: tuple[Any, Any]) -> Any:
    with torch.autocast(*autocast) if autocast else contextlib.nullcontext():
        return model(*inputs[0], **inputs[1])


def _module_under_way() -> nn.Module | None:
    """FORWARD does not say which of several models is being called."""
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_code is not nn.Module.__call__.__code__:
        frame = frame.f_back
    return locals_of(frame).get("self") if frame else None


@contextlib.contextmanager
def _giving_up() -> Iterator[None]:
    """A pass may lack memory or its inputs, or need another rank. The finding then goes without its module."""
    try:
        yield
    except Exception as error:
        reraise_if_signalled(error)
