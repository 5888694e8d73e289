"""The parts of a session: who hears which event, and who has been turned off."""

from collections.abc import Callable
from typing import Any

from observatory.core.errors import ObservatoryError
from observatory.core.oom import is_oom
from observatory.core.patching import Call
from observatory.core.signals import reraise_if_signalled
from observatory.integrations.transformers.part import Part


class Roster:
    def __init__(self, on_fault: Callable[[str, Exception], None]) -> None:
        self.parts: dict[type[Part], Part] = {}
        self._on_fault = on_fault
        self._deaf: set[tuple[Part, str]] = set()
        self._eager: set[tuple[type[Part], str]] = set()
        # Bound methods by event, for steps that are not sampled and for all else.
        self._listeners: tuple[dict[str, list[Any]], ...] = ({}, {})
        self.hears_routine_steps = True  # whether any part does

    def tell(self, event: str, is_sampled: bool = True, *args: object) -> None:
        if (listeners := self._listeners[is_sampled].get(event)) is None:
            listeners = self._listeners[is_sampled][event] = self._find_listeners(event, is_sampled)
        for listener in listeners:
            try:
                listener(*args) if args else listener()
            except ObservatoryError:
                raise
            except Exception as error:
                self.blame(listener.__self__, error)

    def guarded(self, part: Part, work: Call, *args: object) -> Any:
        """A part's own fault turns that part off. Only the errors we raise on purpose reach the user."""
        try:
            return work(*args)
        except ObservatoryError:
            raise
        except Exception as error:
            self.blame(part, error)
            return None

    def stop_telling(self, part: Part, *events: str) -> None:
        """For a part that has nothing more to do at these, until the loop begins again."""
        self._deaf.update((part, event) for event in events)
        self._relist()

    def tell_at_every_step(self, part: Part, event: str) -> None:
        """For a part that has heard it only in sampled steps so far, or no longer."""
        self._deaf.discard((part, event))
        self._eager.add((type(part), event))
        self._relist()

    def begin_again(self) -> None:
        for part in reversed(self.parts.values()):
            part.leave_loop()
        self._deaf = set()
        self._relist()

    def hook_optimizer(self) -> None:
        for part in reversed(self.parts.values()):
            part.optimizer_patches.undo()
        self.tell("hook_optimizer")

    def dismiss(self) -> None:
        for kind, part in reversed(list(self.parts.items())):
            part.leave_loop()
            part.patches.undo()
            self.parts.pop(kind, None)  # it may have been turned off just now
            vars(part).clear()  # a part's hooks make cycles, which must not hold a model until gc comes
        self.begin_again()

    def _relist(self) -> None:
        self._listeners = ({}, {})
        self.hears_routine_steps = any(self._find_listeners(event, False) for event in ("boundary", "step_end"))

    def _find_listeners(self, event: str, is_sampled: bool) -> list[Any]:
        return [
            getattr(part, event)
            for part in self.parts.values()
            if getattr(type(part), event) is not getattr(Part, event)
            and (part, event) not in self._deaf
            and (is_sampled or event not in part.only_when_sampled or (type(part), event) in self._eager)
        ]

    def blame(self, part: Part, error: Exception) -> None:
        """Turns it off, unless memory was merely short."""
        reraise_if_signalled(error)
        if not is_oom(error) and type(part) in self.parts:
            del self.parts[type(part)]
            self._relist()
            part.leave_loop()
            part.patches.undo()
            self._on_fault(part.title, error)
