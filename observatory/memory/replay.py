"""Runs the micro-batches of one step, and can run them again from its start."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from observatory.compat.torch import is_in_backward, post_accumulate_hooks, version_of
from observatory.core.patching import Call, Patches
from observatory.engine.loop import LoopSnapshot, optimized_parameters
from observatory.engine.order import Stage
from observatory.engine.training_plugin import TrainingPlugin
from observatory.memory.callback_edits import CallbackEdits
from observatory.memory.remedies.remedy import Remedy
from observatory.memory.split import Split
from observatory.probes.batches import elements_of, shallow_copy, tensors_in
from observatory.snapshots.own_generators import OwnGenerators
from observatory.snapshots.random_state import RandomState, capture_random
from observatory.snapshots.snapshot import Snapshot, Snapshots

_replays: list["StepReplay"] = []


class MicroBatch(NamedTuple):
    call: Call
    inputs: Any
    random: RandomState
    loop_state: LoopSnapshot | None
    versions: list[int]

    def restore(self) -> None:
        Snapshots(self.random, self.loop_state).restore()


def versions_of(batch: Any) -> list[int]:
    """They change when one of its tensors is written to."""
    return [version_of(tensor) for tensor in tensors_in(batch) if not tensor.is_inference()]


def _optimizer_stepped(*hook_arguments: object) -> None:
    """No method, since `datasets` hashes an optimizer with all that its class's hooks lead to."""
    for replay in _replays:
        if replay.is_running:
            replay.note_optimizer_step()


class StepReplay:
    def __init__(self, plugin: TrainingPlugin) -> None:
        self._plugin, self._loop, self._steps, patches = plugin, plugin.loop, plugin.steps, plugin.train_patches
        self._device, self._thread = plugin.loop.device, threading.get_ident()
        self._batches: list[MicroBatch] = []
        self.is_running = False  # a micro-batch
        self.stepped_inside = False  # whether an optimizer has stepped within one
        self.is_updated = False  # by the optimizer's step, until the next step starts
        self.why_inexact: str | None = None  # known once the step has been rewound
        self.has_start_callback = False
        self._edits = CallbackEdits(self._loop)
        self._generators = OwnGenerators()
        self._generator_states: Snapshot | None = None
        self._is_past_backward = False  # in a micro-batch that has not returned
        self._sees_backward = not self._loop.user_code.in_micro_batch()  # until one has passed our wrapper
        if not self._sees_backward:
            plugin.wrap(Stage.BACKWARD, self._backward, patches)
        self._redo = self._loop.strategy.redo(patches)
        _replays.append(self)
        patches.on_undo(functools.partial(_replays.remove, self))
        patches.on_undo(register_optimizer_step_pre_hook(_optimizer_stepped).remove)
        patches.on_undo(self._batches.clear)
        patches.lend(self._steps, random_at_start=capture_random(self._device))

    def follow_callback(self, stage: Stage) -> None:
        wrap = functools.partial(self._plugin.wrap, stage, within=self._plugin.train_patches)
        if stage in (Stage.STEP_START_CALLBACKS, Stage.MICRO_BATCH_CALLBACKS):
            wrap(functools.partial(self._edits.watching, stage))
        if stage is Stage.STEP_START_CALLBACKS:
            self.has_start_callback = True
            wrap(self._after_start_callbacks)

    def follow_model(self) -> None:
        self._generators = OwnGenerators.of_model(self._loop.model)

    @property
    def is_distributed(self) -> bool:
        return self._redo is not None

    @property
    def has_earlier_batches(self) -> bool:
        return len(self._batches) > 1

    @property
    def elements(self) -> int:
        return max((elements_of(batch.inputs) for batch in self._batches), default=0)

    @property
    def has_gradient_hooks(self) -> bool:
        """Those that run once a gradient is whole mostly update its weight, which through `.data` leaves no trace."""
        return any(post_accumulate_hooks(weight) for weight in self._loop.model.parameters())

    def newest_batch(self) -> Any:
        return self._batches[-1].inputs

    def start_step(self) -> None:
        self._batches.clear()
        self.stepped_inside = self.is_updated = False
        self.why_inexact = self._edits.seen = None
        self._steps.random_at_start = capture_random(self._device)
        self._take_snapshots()
        if self._redo:
            self._redo.start_step()

    def add(self, call: Call, inputs: Any) -> MicroBatch:
        if self.has_earlier_batches and (earlier := self._batches[-1].loop_state):
            earlier.forget_containers()  # a replay fills them again from those of the first
        # The step may pop or replace entries. The loop must see that, as it counts tokens after, and a replay must not.
        random, loop_state = capture_random(self._device), self._loop.snapshot()
        self._batches.append(MicroBatch(call, shallow_copy(inputs), random, loop_state, versions_of(inputs)))
        return self._batches[-1]

    def note_optimizer_step(self) -> None:
        """A device's backward pass has a thread of its own. Any other thread is another loop's."""
        self.stepped_inside |= threading.get_ident() == self._thread or is_in_backward()

    def rewind(self, in_forward: bool = False) -> str | None:
        """Goes back to before the first micro-batch, or says why it cannot. A failed backward pass leaves gradients."""
        if self.stepped_inside:
            return "an optimizer has stepped inside training_step"
        if self._is_past_backward:
            return "this training_step had made a backward pass already, and may have changed the weights since"
        if obstacle := self._redo and self._redo.obstacle():
            return obstacle
        self.why_inexact = next(self._reasons_for_inexactness(in_forward), self.why_inexact)
        self._loop.model.zero_grad(set_to_none=True)
        for weight in optimized_parameters(self._loop):
            weight.grad = None
        torch.clear_autocast_cache()
        random = self._batches[0].random if self._batches else None
        Snapshots(self._generator_states, self._steps.buffers, random).restore()
        if not self._steps.buffers.had_all():
            self.why_inexact = "a buffer that the model changes could not be restored"
        if self._redo:
            self._redo.rewind()
        return None

    def _reasons_for_inexactness(self, in_forward: bool) -> Iterator[str]:
        model = self._loop.model
        if not OwnGenerators.of_model(model).are_among(self._generators):
            yield "a module has a new random generator, whose state was not kept"
        if self._loop.snapshot(fresh=True) and not all(batch.loop_state for batch in self._batches):
            yield "the step has just been given code of the script's own, which may keep a count"
        if self._edits.seen:
            yield f"a callback changes {self._edits.seen}, which a replay does not call"
        if not self._sees_backward and any(weight.grad is not None for weight in model.parameters()):
            yield "this training_step calls backward() itself, and may have changed the weights since"
        if self.has_gradient_hooks and not (in_forward and len(self._batches) == 1):
            yield "hooks run as the gradients arrive, and a weight that they update is updated twice"
        if any(versions_of(batch.inputs) != batch.versions for batch in self._batches):
            yield "the step writes to its batch, and a replay gets it as it was left"

    def run_earlier(self, remedies: list[Remedy]) -> MicroBatch:
        """Returns the newest micro-batch, which is next."""
        *earlier, newest = self._batches
        for batch in earlier:
            batch.restore()
            self.run(batch, remedies, syncs=False)
        newest.restore()
        return newest

    def run_all(self, remedies: list[Remedy]) -> None:
        """From outside a micro-batch, where the loop has moved on."""
        now = self._loop.snapshot()
        self.run(self.run_earlier(remedies), remedies)
        Snapshots(now).restore()

    def run(self, batch: MicroBatch, remedies: list[Remedy], syncs: bool = True, original: Any = None) -> Any:
        """`original` is the loop's own object for this batch, which the first attempt is to get."""
        self.is_running = True
        try:
            if remedies or self._redo:
                return self._run_parts(batch, remedies, syncs, original)
            return self._run_pass(batch, batch.inputs, original)
        finally:
            self.is_running = False

    def _run_parts(self, batch: MicroBatch, remedies: list[Remedy], syncs: bool, original: Any) -> Any:
        split = next((remedy for remedy in remedies if isinstance(remedy, Split)), None)
        parts = split.cut(batch.inputs) if split else [(batch.inputs, 1.0)]
        losses = []
        for index, (inputs, weight) in enumerate(parts):
            with contextlib.ExitStack() as stack:
                if self._redo:
                    stack.enter_context(self._redo.counting())
                    if not syncs or index < len(parts) - 1:
                        stack.enter_context(self._redo.unsynced())
                for remedy in remedies:
                    stack.enter_context(remedy.micro_batch())
                if split and len(parts) > 1:
                    weigh = split.weighing(weight, len(parts))
                    self._plugin.wrap(Stage.BACKWARD, weigh, stack.enter_context(Patches()))
                loss = self._run_pass(batch, inputs, original)
            losses.append(loss if weight == 1 else loss * weight)
        return sum(losses[1:], losses[0])

    def _run_pass(self, batch: MicroBatch, inputs: Any, original: Any) -> Any:
        loss = batch.call(original if original is not None and inputs is batch.inputs else shallow_copy(inputs))
        self._is_past_backward = False
        return loss

    def _take_snapshots(self) -> None:
        if self._steps.buffers.has_any:
            self._steps.buffers.capture(self._steps.meter.step)
        self._generator_states = self._generators.snapshot() if self._generators else None

    def _backward(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        """An adversarial step perturbs the weights between its two passes, through `.data`, which leaves no trace."""
        self._sees_backward = True
        result = call(*args, **kwargs)
        self._is_past_backward = self.is_running
        return result

    def _after_start_callbacks(self, call: Call) -> Any:
        """A replay begins after these, which may have set a buffer or a seed."""
        result = call()
        if not self._batches:
            self._steps.buffers.outdate()
            self._take_snapshots()
        return result
