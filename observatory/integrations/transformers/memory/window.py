"""Runs the micro-batches of one accumulation window, and can run them again from its start."""

import contextlib
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from observatory.core.oom import is_oom
from observatory.core.patching import Call, Patches
from observatory.distributed import ddp, ranks
from observatory.integrations.transformers import adapter
from observatory.integrations.transformers.attributes import Attributes
from observatory.integrations.transformers.memory.callback_edits import CallbackEdits
from observatory.integrations.transformers.memory.split import Split
from observatory.memory.remedies.remedy import Remedy
from observatory.probes.batches import elements_of, shallow_copy, tensors_in
from observatory.snapshots.own_generators import OwnGenerators
from observatory.snapshots.random_state import RandomState, capture_random

if TYPE_CHECKING:
    from observatory.integrations.transformers.memory.recovery import OomRecovery

_version_of = vars(torch._C.TensorBase)["_version"].__get__  # unlike getattr, it runs no __getattr__ of the user's


_windows: list["Window"] = []


class _MicroBatch(NamedTuple):
    call: Call
    model: Any
    inputs: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    random: RandomState
    attributes: Attributes | None
    versions: list[int]


def versions_of(inputs: Any) -> list[int]:
    try:
        if type(inputs) is dict or isinstance(inputs, Mapping):
            return [*map(_version_of, inputs.values())]
    except (TypeError, RuntimeError):  # it is not flat, or a tensor was made in inference mode and has none
        pass
    return [tensor._version for tensor in tensors_in(inputs) if not tensor.is_inference()]


def _optimizer_stepped(*hook_arguments: object) -> None:
    """No method, since `datasets` hashes an optimizer with all that its class's hooks lead to."""
    for window in _windows:
        if window.is_running:
            window.note_optimizer_step()


class Window:
    def __init__(self, recovery: "OomRecovery", patches: Patches) -> None:
        self.recovery = recovery
        self._session = session = recovery.session
        self._timeline = session.run.timeline
        self._noted: list[tuple[Any, ...]] = []  # the fields of each _MicroBatch, which only a failure needs by name
        self.stepped_inside = False
        self.is_updated = False  # by the optimizer's step, until the next window begins
        device, self._buffers = session.trainer.args.device, session.buffers
        self._device = None if device.type == "cpu" else device
        self._changes = session.changes
        self.is_running = False
        self.why_inexact: str | None = None  # known once the window has been rewound
        self._edits = CallbackEdits(session)
        self._generators: OwnGenerators | None = None
        self._generator_states: dict[str, Any] = {}
        self._is_past_backward = False  # in a training_step that has not returned
        self._sees_backward = not adapter.overrides(session.trainer, "training_step")  # until one has passed our hook
        if not self._sees_backward:
            patches.wrap(session.trainer.accelerator, "backward", self._backward)
        self.before_fetch = capture_random(self._device)  # what a checkpoint of the step before would hold
        wrapper = ddp.find_wrapper(session.trainer.model_wrapped)
        self._redo = ddp.Redo(ranks.collectives_so_far) if session.trainer.args.world_size > 1 else None
        if wrapper:
            self._redo = ddp.LocalRedo(wrapper, ranks.collectives_so_far, patches)
        self._has_more = self._redo is not None  # to do when a window begins
        _windows.append(self)
        patches.on_undo(functools.partial(_windows.remove, self))
        patches.on_undo(register_optimizer_step_pre_hook(_optimizer_stepped).remove)
        patches.on_undo(self._noted.clear)

    def expect_handler(self, event: str, patches: Patches) -> None:
        if event in ("on_step_begin", "on_substep_end"):
            self._has_more = True
            self._edits.watch(event, patches)
        if event == "on_step_begin":
            patches.wrap(self._session.trainer.callback_handler, event, self._on_step_begin)

    def follow_layers(self) -> None:
        self._generators = OwnGenerators.of_model(self._session.trainer.model) or None
        self._has_more |= bool(self._buffers.has_any or self._generators)

    @property
    def _batches(self) -> list[_MicroBatch]:
        return list(map(_MicroBatch._make, self._noted))

    @property
    def is_distributed(self) -> bool:
        return self._redo is not None

    @property
    def has_earlier_batches(self) -> bool:
        return len(self._noted) > 1

    @property
    def elements(self) -> int:
        return max((elements_of(batch.inputs) for batch in self._batches), default=0)

    def newest(self) -> tuple[Any, Any]:
        batch = _MicroBatch(*self._noted[-1])
        return batch.inputs, batch.args[0] if batch.args else batch.kwargs.get("num_items_in_batch")

    def begin(self) -> None:
        self._noted.clear()
        self.stepped_inside = self.is_updated = False
        self.why_inexact = None
        self.before_fetch = capture_random(self._device)
        if not self._has_more:
            return
        self._edits.seen = None
        if self._buffers.has_any:
            self._buffers.capture(self._session.meter.step)
        if self._generators is not None:
            self._generator_states = self._generators.states()
        if self._redo:
            self._redo.begin_window()

    def run_next(self, call: Call, model: Any, inputs: Any, args: Any, kwargs: Any) -> Any:
        attributes = None if self._changes.steps_as_stock else self._note_attributes()
        # The step may pop or replace entries. The loop must see that, as it counts tokens after, and a replay must not.
        kept = inputs.copy() if (is_plain := type(inputs) is dict) else shallow_copy(inputs)
        noted = call, model, kept, args, kwargs, capture_random(self._device), attributes, versions_of(inputs)
        self._noted.append(noted)
        bookmark = len(self._timeline.marks)
        try:
            if self.recovery.is_wary or attributes or self._redo or not is_plain:
                return self.run(_MicroBatch(*noted), self.recovery.ladder.engaged, original=inputs)
            self.is_running = True
            return call(model, inputs, *args, **kwargs)
        except Exception as error:
            if not (is_oom(error) or self.recovery.retries.misfit(error)):
                raise
            raised = [error]
        finally:
            self.is_running = False
        return self.recovery.replay(raised, bookmark)

    def _note_attributes(self) -> Attributes:
        if self.has_earlier_batches and (last := _MicroBatch(*self._noted[-1]).attributes):
            last.forget_containers()  # a replay fills them again from those of the first
        return Attributes(self._session.trainer)

    def note_optimizer_step(self) -> None:
        """A device's backward pass has a thread of its own. Any other thread is another Trainer's."""
        self.stepped_inside |= self._session.is_on_this_thread() or torch._C._current_graph_task_id() != -1

    @property
    def has_gradient_hooks(self) -> bool:
        """Those that run once a gradient is whole mostly update its weight, which through `.data` leaves no trace."""
        return any(weight._post_accumulate_grad_hooks for weight in self._session.trainer.model.parameters())

    def rewind(self, in_forward: bool = False) -> str | None:
        """Goes back to before the first micro-batch, or says why it cannot. A failed backward pass leaves gradients."""
        if self.stepped_inside:
            return "an optimizer has stepped inside training_step"
        if self._is_past_backward:
            return "this training_step had made a backward pass already, and may have changed the weights since"
        if obstacle := self._redo and self._redo.obstacle():
            return obstacle
        if any(versions_of(batch.inputs) != batch.versions for batch in self._batches):
            self.why_inexact = "the step writes to its batch, and a replay gets it as it was left"
        if self.has_gradient_hooks and not (in_forward and len(self._noted) == 1):
            self.why_inexact = "hooks run as the gradients arrive, and a weight that they update is updated twice"
        trainer = self._session.trainer
        if not self._sees_backward and any(weight.grad is not None for weight in trainer.model.parameters()):
            self.why_inexact = "this training_step calls backward() itself, and may have changed the weights since"
        if edit := self._edits.seen:
            self.why_inexact = f"a callback changes {edit}, which a replay does not call"
        if self._changes.follow_patches() and self._noted:
            self.why_inexact = "the step has just been given code of the script's own, which may keep a count"
        if not OwnGenerators.of_model(trainer.model).are_among(self._generators):
            self.why_inexact = "a module has a new random generator, whose state was not kept"
        if self._generators:
            self._generators.load(self._generator_states)
        trainer.model.zero_grad(set_to_none=True)
        for weight in adapter.optimized_parameters(trainer):
            weight.grad = None
        torch.clear_autocast_cache()
        self._buffers.restore()
        if not self._buffers.had_all():
            self.why_inexact = "a buffer that the model changes could not be restored"
        if self._noted:
            self._batches[0].random.restore()
        if self._redo:
            self._redo.rewind()
        return None

    def run_earlier(self, remedies: list[Remedy]) -> _MicroBatch:
        """Returns the newest micro-batch, which is next."""
        *earlier, newest = self._batches
        for batch in earlier:
            self._restore(batch)
            self.run(batch, remedies, syncs=False)
        self._restore(newest)
        return newest

    def run_all(self, remedies: list[Remedy]) -> None:
        """From outside training_step, where the loop has moved on."""
        now = Attributes(self._session.trainer)
        self.run(self.run_earlier(remedies), remedies)
        now.restore()

    def _restore(self, batch: _MicroBatch) -> None:
        batch.random.restore()
        if batch.attributes:
            batch.attributes.restore()

    def run(self, batch: _MicroBatch, remedies: list[Remedy], syncs: bool = True, original: Any = None) -> Any:
        self.is_running = True
        try:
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
                        self._weigh(stack.enter_context(Patches()), split, weight, len(parts))
                    given = original if original is not None and inputs is batch.inputs else shallow_copy(inputs)
                    loss = batch.call(batch.model, given, *batch.args, **batch.kwargs)
                    self._is_past_backward = False
                losses.append(loss if weight == 1 else loss * weight)
            return sum(losses[1:], losses[0])
        finally:
            self.is_running = False

    def _weigh(self, patches: Patches, split: Split, weight: float, parts: int) -> None:
        before = split.gauges.used()

        def backward(call: Call, loss: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            split.check(loss)
            split.saved_bytes = max(split.gauges.used() - before, 0) * (parts - 1)
            if weight != 1:  # on the gradient, since the graph tells LossWeight what Trainer did to the loss
                loss.register_hook(lambda gradient: gradient * weight)
            return call(loss, *args, **kwargs)

        patches.wrap(self._session.trainer.accelerator, "backward", backward)

    def _backward(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        """An adversarial step perturbs the weights between its two passes, through `.data`, which leaves no trace."""
        self._sees_backward = True
        result = call(*args, **kwargs)
        self._is_past_backward = self.is_running
        return result

    def _on_step_begin(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        """A replay begins after this event, in which a callback may have set a buffer or a seed."""
        control = call(*args, **kwargs)
        if not self._noted:
            self._generator_states = self._generators.states() if self._generators else {}
            if self._buffers.has_any:
                self._buffers.outdate()
                self._buffers.capture(self._session.meter.step)
        return control
