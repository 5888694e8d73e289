"""Follows what a script swaps or adds in mid-run, and tells the parts: the optimizer, callbacks and layers."""

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from accelerate.optimizer import AcceleratedOptimizer

from observatory.core.patching import Call, Patches
from observatory.trainer import adapter
from observatory.trainer.members import has_handler
from observatory.trainer.roster import Roster

if TYPE_CHECKING:
    from observatory.trainer.session import Session

_BEFORE_THE_UPDATE = ("on_step_begin", "on_substep_end", "on_pre_optimizer_step")
_NO_WRAPPER = SimpleNamespace(optimizer=None)
_LOOK_EVERY = 8  # steps, at what takes a walk over the model


class Changes:
    """It looks at each boundary, and wherever the script's own code has run between that and the update."""

    def __init__(self, session: "Session", roster: Roster) -> None:
        self._session, self._roster = session, roster
        self._patches = Patches(weakly=session.late)
        self.leave()

    def leave(self) -> None:
        self._patches.undo()
        self.handled: set[str] = set()  # the events before the update for which a callback has had a handler
        self._optimizer: Any = None
        self._wrapper: Any = _NO_WRAPPER
        self._wrapped: Any = None
        self._callback_count = self._next_look = 0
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
        if len(trainer.callback_handler.callbacks) != self._callback_count:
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
            self._next_look = updates + (_LOOK_EVERY if updates else 1)  # a first forward pass often adds buffers
            self._hear_callbacks()
            self._find_layers()

    def _wrap(self, owner: object, name: str, around: Call) -> None:
        self._session.run.probe(f"Following {name}", self._patches.wrap, owner, name, around)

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

    def _hear_callbacks(self) -> None:
        handler = self._session.trainer.callback_handler
        self._callback_count = len(handler.callbacks)
        for event in _BEFORE_THE_UPDATE:
            if event not in self.handled and has_handler(handler.callbacks, event):
                self.handled.add(event)
                self._roster.tell("expect_handler", True, event)
                self._wrap(handler, event, self._following)

    def _find_layers(self) -> None:
        session, layers = self._session, list[object]()
        for module in session.trainer.model.modules():
            layers += id(module), type(module), *((name, type(held)) for name, held in module._buffers.items())
        if layers != self._layers:
            self._layers = layers
            session.buffers.follow(session.trainer.model, session.meter.step)
            self._roster.tell("follow_layers")
