"""A run that Observatory did not see, or in which a part turned itself off, would meet any target of cost."""

import contextlib
import os
import tempfile

from tests.support import toys


@contextlib.contextmanager
def watched(ours, steps):
    """Raises unless its block leaves a whole record. `ours` is False for stock's run, which leaves none."""
    os.environ["OBSERVATORY_DIR"] = tempfile.mkdtemp()
    yield
    if ours is False:
        return
    if failed := toys.findings("probe-failed"):
        raise RuntimeError(failed[0]["message"])
    if (seen := toys.report()["steps"]) != steps:
        raise RuntimeError(f"Observatory recorded {seen} of {steps} steps.")
