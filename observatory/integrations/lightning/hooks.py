"""Makes each `fit()` of a Lightning Trainer one run, in the process that trains."""

from typing import Any

from observatory.compat.loops import LIGHTNING_RUN, LIGHTNING_RUN_STAGE
from observatory.core.patching import Call, Patches
from observatory.integrations.torch.script import TITLE, script
from observatory.runtime import ambient


def hook(module: Any, patches: Patches) -> None:
    patches.wrap_class(module.Trainer, LIGHTNING_RUN, _run)
    patches.wrap_class(module.Trainer, LIGHTNING_RUN_STAGE, _run_stage)


def _run(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    with script.leaving_to_a_framework():
        return call(*args, **kwargs)


def _run_stage(call: Call, trainer: Any) -> Any:
    """By now the ranks are connected, the optimizers exist and a checkpoint has been loaded."""
    is_nested = hasattr(script.loop, "trainer") and script.loop.is_open
    if is_nested or not (trainer.training and trainer.optimizers) or not ambient.observing(TITLE, _open, trainer):
        return call(trainer)
    try:
        result = call(trainer)
    except BaseException as error:
        script.end(error, is_final=True)
        raise
    script.end()
    return result


def _open(trainer: Any) -> bool:
    from observatory.integrations.lightning.loop import LightningLoop

    script.end()
    script.loop = LightningLoop(trainer)
    return True
