"""Whether install() is in force, and patches that wait for their library. Nothing here imports torch."""

import functools
from collections.abc import Callable, Mapping
from importlib import import_module
from types import ModuleType
from typing import Any

import wrapt

from observatory.core.patching import Patches
from observatory.core.settings import Settings
from observatory.core.signals import reraise_if_signalled

keywords: dict[str, object] | None = None  # those of install(), while it is in force
_waiting: dict[str, list[Callable[[ModuleType], None]]] = {}


def settings(own: Mapping[str, object] | None = None) -> Settings:
    """The keywords of a callback or of watch() win over those of install(), and both over the variables."""
    return Settings.load({**(keywords or {}), **(own or {})})


def when_imported(patches: Patches, library: str, ours: str) -> None:
    """Calls our `module:function` with the library's module and `patches`, now or once it has been imported.

    A script may set variables, or register a device, before it imports its libraries. So we must not import them first.
    """

    def apply(module: ModuleType) -> None:
        name, _, function = ours.partition(":")
        try:
            getattr(import_module(f"observatory.{name}"), function)(module, patches)
        except Exception as error:
            reraise_if_signalled(error)
            import_module("observatory.runtime.ambient").report_failure(f"Hooking {library}", error)

    is_first = library not in _waiting
    queue = _waiting.setdefault(library, [])
    queue.append(apply)
    patches.on_undo(lambda: queue.remove(apply))
    if is_first:
        wrapt.register_post_import_hook(functools.partial(_imported, library), library)


def _imported(library: str, module: Any) -> None:
    for apply in list(_waiting.pop(library)):
        apply(module)
