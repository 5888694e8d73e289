"""Hooks `Optimizer.__init__`, and nothing else until a script has built an optimizer."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from observatory.core.patching import Call, Patches
from observatory.integrations.torch.script import TITLE, script
from observatory.runtime import ambient


def hook(torch_module: object, patches: Patches) -> None:
    own, hooked = Patches(), set[type]()
    patches.on_undo(own.undo)
    script.openers.insert(0, _open)
    own.on_undo(functools.partial(script.openers.remove, _open))
    patches.on_undo(lambda: script.end(_error_under_way()))

    def hook_class(kind: type) -> None:
        from observatory.integrations.torch import calls

        if not hooked:
            calls.hook(own)
        if (owner := next(base for base in kind.__mro__ if "step" in vars(base))) not in hooked:
            hooked.add(owner)
            own.wrap_class(owner, "step", calls.step)

    def init(call: Call, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        call(optimizer, *args, **kwargs)
        if not torch.compiler.is_compiling():
            ambient.observing(TITLE, hook_class, type(optimizer))
            ambient.observing(TITLE, script.note_optimizer, optimizer)

    own.wrap_class(Optimizer, "__init__", init)
    for kind in _in_use(Optimizer):
        hook_class(kind)


def _open(optimizers: Sequence[Any]) -> Any:
    from observatory.integrations.torch.loop import TorchLoop

    return TorchLoop(optimizers)


def _in_use(kind: type[object]) -> list[type]:
    """Those that the script may have built before `install()`. torch marks their `step`."""
    inner = [each for child in kind.__subclasses__() for each in _in_use(child)]
    return [kind, *inner] if hasattr(vars(kind).get("step"), "hooked") else inner


def _error_under_way() -> BaseException | None:
    """As where `uninstall()` stands in a `finally`."""
    error = sys.exc_info()[1]
    return None if isinstance(error, GeneratorExit) else error
