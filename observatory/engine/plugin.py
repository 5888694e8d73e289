"""One concern on the training thread. A plugin hears events, wraps stages and talks to its loop."""

import functools
from collections.abc import Callable, Collection
from enum import Enum
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from observatory.core.errors import ObservatoryError
from observatory.core.findings import Finding, FirstTime, Severity, finding
from observatory.core.patching import Call, Patches
from observatory.core.settings import Settings

T = TypeVar("T")


class Loop(Protocol):
    """What every framework offers. An integration implements it, and is the only code that patches that framework."""

    def hook(self, stage: Enum) -> None:
        """From now on, passes that stage's calls to `Engine.call`. Raises if the framework is not as it expects."""

    def report(self, found: Finding) -> None:
        """Sends a finding to the run, under the step under way unless it has one."""

    def report_fault(self, title: str, error: Exception) -> None:
        """Says, once, that this part of ours has been turned off."""


L = TypeVar("L", bound=Loop)


class Host(Protocol):
    """The engine, as a plugin sees it."""

    plugins: list["Plugin[Any]"]
    shared: dict[type, Any]

    def wrap(self, plugin: "Plugin[Any]", stage: Enum, wrapper: Call) -> Callable[[], None]: ...

    def listen(self, plugin: "Plugin[Any]", event: str, listens: bool | None) -> None: ...

    def blame(self, plugin: "Plugin[Any]", error: Exception) -> None: ...


class Plugin(Generic[L]):
    """If its own code raises, in an event or in a wrapper, it is turned off and the others go on.

    A new one needs a place in `order.PLUGINS`.
    """

    title: ClassVar[str]  # for the finding that says that it was turned off
    checks: ClassVar[str] = ""  # what the verdict calls unchecked without this plugin
    is_essential: ClassVar[bool] = False  # whether all others are turned off with it
    only_when_sampled: ClassVar[tuple[str, ...]] = ()  # the events that it hears only in sampled steps

    def __init__(self, host: Host, loop: L, settings: Settings) -> None:
        self._engine, self.loop, self.settings = host, loop, settings
        on_fault = functools.partial(host.blame, self)
        self.patches = Patches(on_fault)  # undone when the plugin ends
        self.train_patches = Patches(on_fault)  # and also when training starts again, as with a smaller batch
        self.optimizer_patches = Patches(on_fault)  # and also when the optimizer is replaced
        self.first_time = FirstTime()

    @property
    def is_on(self) -> bool:
        return self in self._engine.plugins

    def error_without(self, plugins: Collection[str]) -> ObservatoryError | None:
        """Asked before a fault turns off the plugins of these names. An error, if the run would then train wrongly."""
        return None

    def error_for_result(self) -> BaseException | None:
        """Asked when one of its wrappers has a fault. An error, if `call` may have returned only a partial result."""
        return None

    def wrap(self, stage: Enum, wrapper: Call, within: Patches | None = None) -> None:
        """Has `wrapper(call, ...)` called in place of that stage, until `within` is undone."""
        (within or self.patches).on_undo(self._engine.wrap(self, stage, wrapper))

    def mute(self, *events: str) -> None:
        """Stops hearing these events, until training starts again."""
        for event in events:
            self._engine.listen(self, event, False)

    def listen_at_every_step(self, event: str) -> None:
        """For an event that was muted, or was heard only in sampled steps."""
        self._engine.listen(self, event, True)

    def listen_when_sampled(self, event: str) -> None:
        """Undoes `listen_at_every_step`, for an event of `only_when_sampled`."""
        self._engine.listen(self, event, None)

    def guarded(self, work: Callable[..., T], *args: object) -> T | None:
        """For work outside events and wrappers, or whose fault must not cut the rest of a wrapper short."""
        try:
            return work(*args)
        except Exception as error:
            self._engine.blame(self, error)
            return None

    def share(self, state: T, within: Patches | None = None) -> T:
        """Offers state to the other plugins, which find it by its class, until `within` is undone."""
        shared = self._engine.shared
        shared[type(state)] = state
        (within or self.patches).on_undo(lambda: shared.pop(type(state), None))
        return state

    def find(self, kind: type[T]) -> T | None:
        """State that another plugin shares. None if that one does not run, or has been turned off."""
        return self._engine.shared.get(kind)

    def report(
        self,
        code: str,
        message: str,
        action: str,
        *,
        step: int | None = None,
        severity: Severity | None = None,
        advice: str | None = None,
        corrected: bool = False,
        **evidence: Any,
    ) -> None:
        found = finding(code, step, message, action, severity=severity, advice=advice, corrected=corrected, **evidence)
        self.loop.report(found)

    def on_attach(self) -> None:
        """The plugin has been made. This is where it wraps the stages that it needs from the start."""
