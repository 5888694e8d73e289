"""What each Python process of a checked script begins with."""

import functools
from typing import Any

import wrapt

from observatory.cli.check.outcome import Order
from observatory.cli.check.script import CheckedScript
from observatory.core.patching import Call, Patches


def begin() -> None:
    script = CheckedScript(Order.given())
    script.hook()
    wrapt.register_post_import_hook(functools.partial(_hook_engine, script), "observatory.engine.engine")
    wrapt.register_post_import_hook(_export_nothing, "observatory.runtime.delivery")


def _export_nothing(module: Any) -> None:
    """A channel or a dashboard would take the check for the training, and say that it has finished."""
    for name in ("exporters", "webhook"):
        Patches().wrap_function(module, name, lambda *_: {})


def _hook_engine(script: CheckedScript, module: Any) -> None:
    """Whichever callbacks the script has chosen, its loop must end."""

    def start(call: Call, engine: Any, plugins: Any) -> Any:
        from observatory.cli.check.dry_run import DryRun  # not before now: it imports torch
        from observatory.engine.training_plugin import TrainingPlugin

        DryRun.script = script
        own = [settings for kind, settings in plugins.items() if issubclass(kind, TrainingPlugin)]
        return call(engine, {**plugins, DryRun: own[0]} if own else plugins)

    Patches().wrap_class(module.Engine, "start", start)
