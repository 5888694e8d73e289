"""Follows what a script swaps or adds in mid-run, and tells the parts: the optimizer, callbacks and layers."""

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from accelerate.optimizer import AcceleratedOptimizer
from torch.optim import Optimizer

from observatory.core.patching import Call, Patches, without_hooks
from observatory.integrations.transformers import adapter
from observatory.integrations.transformers.members import has_handler
from observatory.integrations.transformers.roster import Roster

if TYPE_CHECKING:
    from observatory.integrations.transformers.session import Session

_BEFORE_THE_UPDATE = ("on_step_begin", "on_substep_end", "on_pre_optimizer_step")
_NO_WRAPPER = SimpleNamespace(optimizer=None)
_PLAIN_SAVING = (None, Optimizer.state_dict, AcceleratedOptimizer.state_dict)
_LOOK_EVERY = 8  # steps, at what takes a walk over the model


class Changes:
    """It looks at each boundary, and wherever the script's own code has run between that and the update."""

    def __init__(self, session: "Session", roster: Roster) -> None:
        self._session, self._roster = session, roster
        self._patches, self._optimizer_patches = Patches(), Patches()
        self.leave()

    def leave(self) -> None:
        self._patches.undo()
        self._optimizer_patches.undo()
        self.handled: set[str] = set()  # the events before the update for which a callback has had a handler
        self._optimizer: Any = None
        self._wrapper: Any = _NO_WRAPPER
        self._wrapped: Any = None
        self._callbacks: list[object] = []
        self._next_look = 0
        self._layers: list[object] | None = None
        self.steps_as_stock = True

    def begin(self) -> None:
        """After the parts have."""
        trainer = self._session.trainer
        self._hook_optimizer()
        self._hear_callbacks()
        for name in ("add_callback", "pop_callback", "remove_callback"):
            self._wrap(trainer.callback_handler, name, self._changing_callbacks)
        self.follow_patches()

    def follow(self) -> None:
        trainer = self._session.trainer
        if trainer.optimizer is not self._optimizer or self._wrapper.optimizer is not self._wrapped:
            self._hook_optimizer()
            self._next_look = 0  # it is often made for new layers
            self._session.sample_closely()
        if trainer.callback_handler.callbacks != self._callbacks:
            self._hear_callbacks()

    def follow_patches(self) -> bool:
        """Returns whether the script has only now been found to run code of its own in training_step."""
        if is_new := self.steps_as_stock and not adapter.steps_as_stock(self._session.trainer):
            self.steps_as_stock = False
            self._wrap(self._session.trainer, "training_step", self._following)
        return is_new

    def look_closely(self) -> None:
        """At the boundary of a sampled step."""
        self.follow_patches()
        if (updates := self._session.ledger.updates) >= self._next_look:
            self._next_look = updates + (_LOOK_EVERY if updates else 1)
            self._hear_callbacks()
            if self._find_layers() or updates == 1:  # a first forward pass often makes buffers and generators
                self._roster.tell("follow_layers")

    def _wrap(self, owner: object, name: str, around: Call, patches: Patches | None = None) -> None:
        self._session.run.probe(f"Following {name}", (patches or self._patches).wrap, owner, name, around)

    def _following(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        self.follow()
        return result

    def _changing_callbacks(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        self._hear_callbacks()
        return result

    def _hook_optimizer(self) -> None:
        optimizer = self._optimizer = self._session.trainer.optimizer
        self._wrapper = optimizer if isinstance(optimizer, AcceleratedOptimizer) else _NO_WRAPPER
        self._wrapped = self._wrapper.optimizer
        self._roster.hook_optimizer()
        self._optimizer_patches.undo()
        for saving in (optimizer, self._wrapped):
            if getattr(type(saving), "state_dict", None) not in _PLAIN_SAVING and not _shares_attributes(saving):
                self._wrap(saving, "state_dict", _unhooked, self._optimizer_patches)

    def _hear_callbacks(self) -> None:
        handler = self._session.trainer.callback_handler
        self._callbacks = list(handler.callbacks)
        for event in _BEFORE_THE_UPDATE:
            if event not in self.handled and has_handler(handler.callbacks, event):
                self.handled.add(event)
                self._roster.tell("expect_handler", True, event)
                self._wrap(handler, event, self._following)

    def _find_layers(self) -> bool:
        """Returns whether they have changed."""
        session, layers = self._session, list[object]()
        for module in session.trainer.model.modules():
            layers += id(module), type(module), *((name, type(held)) for name, held in module._buffers.items())
        if is_new := layers != self._layers:
            self._layers = layers
            session.buffers.follow(session.trainer.model, session.meter.step)
        return is_new


def _unhooked(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """Many a wrapper gives its `__dict__` as its state."""
    state = call(*args, **kwargs)
    return without_hooks(state) if type(state) is dict else state


def _shares_attributes(wrapper: object) -> bool:
    """With what it wraps, whose calls a hook would then catch too."""
    own = getattr(wrapper, "__dict__", {})
    return any(getattr(held, "__dict__", None) is own for held in own.values())
