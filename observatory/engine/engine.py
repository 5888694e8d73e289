"""Runs the plugins of one loop in their order, and turns off one that raises."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from enum import Enum
from typing import Any, NamedTuple

from observatory.core.errors import ObservatoryError
from observatory.core.isolation import Call, isolated
from observatory.core.oom import is_oom
from observatory.core.settings import Settings
from observatory.core.signals import reraise_if_signalled
from observatory.engine.order import NESTED_AT, PLUGINS, RAISING_OOM
from observatory.engine.plugin import Loop, Plugin
from observatory.runtime.inbox import failure_of


class _Wrapper(NamedTuple):
    place: int
    function: Call
    on_fault: Callable[[Exception], None]


class Engine:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self.plugins: list[Plugin[Any]] = []
        self._made: list[Plugin[Any]] = []  # with those that have been turned off
        self._blamed: list[Plugin[Any]] = []
        self.shared: dict[type, Any] = {}
        self._wrappers: dict[Enum, tuple[_Wrapper, ...]] = {}  # the innermost first
        self._listens: dict[tuple[Plugin[Any], str], bool] = {}  # where a plugin has asked for more or less
        self._listeners: dict[tuple[str, bool], list[Plugin[Any]]] = {}

    def start(self, plugins: Mapping[type[Plugin[Any]], Settings]) -> None:
        self.plugins = [kind(self, self._loop, plugins[kind]) for kind in sorted(plugins, key=_place_of)]
        self._made, self._listeners = self.plugins, {}
        self.emit("on_attach")

    def emit(self, event: str, *args: object, sampled: bool = True) -> None:
        """Calls the method of that name of each plugin that has one."""
        if (listeners := self._listeners.get((event, sampled))) is None:
            listeners = self._listeners[event, sampled] = [p for p in self.plugins if self._hears(p, event, sampled)]
        for plugin in listeners:
            if plugin not in self.plugins:  # it was turned off within this event
                continue
            try:
                getattr(plugin, event)(*args)
            except Exception as error:
                self.blame(plugin, error)

    def call(self, stage: Enum, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        """Calls the framework's own `call` within the plugins' wrappers of that stage."""
        for _, wrapper, on_fault in self._wrappers.get(stage, ()):
            call = functools.partial(isolated, wrapper, on_fault, call)
        return call(*args, **kwargs)

    def restart_training(self) -> None:
        for plugin in reversed(self.plugins):
            plugin.optimizer_patches.undo()
            plugin.train_patches.undo()
        self._listens, self._listeners = {}, {}

    def change_optimizer(self) -> None:
        for plugin in reversed(self.plugins):
            plugin.optimizer_patches.undo()
        self.emit("on_optimizer_change")

    def close(self) -> None:
        while self.plugins:
            self._end(self.plugins[-1])
        for plugin in self._made:
            vars(plugin).clear()  # its wrappers make cycles, which must not hold a model until gc comes
        self._made, self._blamed, self._listens = [], [], {}

    # For the plugins.

    def wrap(self, plugin: Plugin[Any], stage: Enum, wrapper: Call) -> Callable[[], None]:
        """Returns what undoes it."""
        self._loop.hook(stage)
        name = _listed_name(type(plugin))
        place = PLUGINS.index(NESTED_AT.get((name, stage), name))
        new = _Wrapper(place, wrapper, functools.partial(self._wrapper_failed, plugin))
        self._wrappers[stage] = tuple(sorted((*self._wrappers.get(stage, ()), new), key=lambda each: each.place))

        def undo() -> None:
            self._wrappers[stage] = tuple(each for each in self._wrappers[stage] if each is not new)

        return undo

    def listen(self, plugin: Plugin[Any], event: str, listens: bool | None) -> None:
        if listens is None:
            self._listens.pop((plugin, event), None)
        else:
            self._listens[plugin, event] = listens
        self._listeners = {}

    def blame(self, plugin: Plugin[Any], error: Exception) -> None:
        """Turns it off, unless memory was merely short. Only the errors that we raise on purpose reach the user."""
        if isinstance(error, ObservatoryError):
            raise error
        reraise_if_signalled(error)
        if is_oom(error) or plugin not in self._made or plugin in self._blamed:
            return
        self._blamed.append(plugin)
        going = [each for each in self.plugins if each is plugin or (plugin.is_essential and plugin.is_on)]
        names = [type(each).__name__ for each in going]
        fatal = next(filter(None, (each.error_without(names) for each in self.plugins)), None)
        self._report(plugin, error, [each.title for each in going if each is not plugin])
        for each in reversed(going or [plugin]):
            self._end(each)
        if fatal:
            raise fatal

    def _wrapper_failed(self, plugin: Plugin[Any], error: Exception) -> None:
        if is_oom(error) and _listed_name(type(plugin)) in RAISING_OOM:
            raise error
        instead = plugin.error_for_result() if plugin in self._made else None
        self.blame(plugin, error)
        if instead:
            raise instead from None

    def _report(self, plugin: Plugin[Any], error: Exception, others: list[str]) -> None:
        if not others:
            self._loop.report_fault(plugin.title, error)
            return
        found = failure_of(plugin.title, error)
        action = "All measuring, correcting and recovering depend on it, and are off for the rest of this run."
        self._loop.report(replace(found, action=action, evidence={**found.evidence, "also_off": others}))

    def _end(self, plugin: Plugin[Any]) -> None:
        self.plugins, self._listeners = [other for other in self.plugins if other is not plugin], {}
        for patches in (plugin.optimizer_patches, plugin.train_patches, plugin.patches):
            patches.undo()

    def _hears(self, plugin: Plugin[Any], event: str, sampled: bool) -> bool:
        handler = getattr(type(plugin), event, None)
        if handler is None or getattr(handler, "__module__", "").startswith("observatory.engine."):  # a declaration
            return False
        return self._listens.get((plugin, event), sampled or event not in plugin.only_when_sampled)


def _listed_name(kind: type) -> str:
    """Plugins whose order among themselves does not matter share the place of their base class."""
    return next((each.__name__ for each in kind.__mro__ if each.__name__ in PLUGINS), kind.__name__)


def _place_of(kind: type) -> int:
    return PLUGINS.index(_listed_name(kind))
