"""Hooks on a library that outlive any run, such as those on `from_pretrained` and `Module.to`."""

from observatory.core.findings import FirstTime
from observatory.core.patching import Patches
from observatory.runtime import ambient


def isolated_hooks(title: str, owner: Patches, reported: FirstTime | None = None) -> Patches:
    """A group of hooks that lasts until `owner` is undone.

    If our code in one of them raises, the hooked call goes on as on stock, the group comes off, and one `probe-failed`
    finding names it by `title`. Groups that are put on again and again share `reported`, and so that one finding.
    """
    first_time = FirstTime() if reported is None else reported

    def turn_off(error: Exception) -> None:
        hooks.undo()
        if first_time(title):
            ambient.report_failure(title, error)

    hooks = Patches(turn_off)
    owner.on_undo(hooks.undo)
    return hooks
