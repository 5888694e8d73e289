"""Hooks on a library that outlive any run, such as those on `from_pretrained` and `Module.to`."""

from observatory.core.patching import Patches
from observatory.runtime import ambient


def isolated_hooks(title: str, owner: Patches) -> Patches:
    """A group of hooks that lasts until `owner` is undone.

    If our code in one of them raises, the hooked call goes on as on stock, the group comes off, and one `probe-failed`
    finding names it by `title`.
    """
    has_failed = False

    def turn_off(error: Exception) -> None:
        nonlocal has_failed
        hooks.undo()
        if not has_failed:  # hooks nest, so the outer ones may fail too
            has_failed = True
            ambient.report_failure(title, error)

    hooks = Patches(turn_off)
    owner.on_undo(hooks.undo)
    return hooks
