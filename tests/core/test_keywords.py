"""The public interface as an editor, a type checker and help() see it."""

import inspect
import pydoc
import re
import subprocess
import sys
from pathlib import Path

import pytest

import observatory
from observatory.core.settings import OPTIONS

pytestmark = pytest.mark.newest_only

TAKE_SETTINGS = ["install", "watch", *(name for name in observatory.__all__ if name.endswith("Callback"))]
DOCUMENTED = sorted(set(observatory.__all__) - {"__version__", "Event"})  # these two can have no __doc__


@pytest.mark.parametrize("name", TAKE_SETTINGS)
def test_the_signature_and_help_show_each_setting_with_its_default(name):
    parameters = inspect.signature(getattr(observatory, name)).parameters.values()
    shown = {each.name: each.default for each in parameters if each.name != "pipe"}
    assert shown == {name: option.default for name, option in OPTIONS.items()}
    assert "max_skips: int" in pydoc.render_doc(getattr(observatory, name), renderer=pydoc.plaintext)


@pytest.mark.parametrize("name", DOCUMENTED)
def test_each_public_object_has_an_example_and_explains_its_arguments(name):
    public = getattr(observatory, name)
    text = inspect.cleandoc(public.__doc__)
    compile(inspect.cleandoc("\n" + re.search(r"Example:\n +```python\n(.*?)```", text, re.DOTALL)[1]), name, "exec")
    arguments = inspect.getfullargspec(public).args if inspect.isfunction(public) else []
    fields = set(getattr(public, "__dataclass_fields__", ())) - {"phases", "lengths", "pauses", "trace_id"}
    assert not [each for each in (*arguments, *fields) if f"\n    {each}: " not in text]


PROGRAM = """
from collections.abc import Sequence
import observatory as o

class Mine:
    def detect(self, event: o.Event) -> o.Finding | None: ...
    def write(self, events: Sequence[o.Event]) -> None: ...

o.ObservatoryCallback(mode="watch", max_skips=3, detectors=[Mine()], sinks=Mine(), on_finding=print)
o.install(host_memory_limit="8GiB", detectors=lambda event: None)
o.ObservatoryCallback(max_skip=3)  # wrong
o.GcCallback(mode="observe")  # wrong
o.install(detectors=[3])  # wrong
o.watch(object(), vae_tiling="perhaps")  # wrong
"""


def test_mypy_rejects_the_wrong_settings_and_no_others(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    public = ["autoload", "integrations.transformers.callbacks", "integrations.diffusers.watching", "core.*"]
    followed = ",".join(f"observatory.{name}" for name in public)
    # Only the modules that define the signatures are read: torch and transformers would take minutes.
    (config := tmp_path / "mypy.ini").write_text(
        f"[mypy]\nfollow_imports = skip\ncache_dir = {tmp_path}\n[mypy-observatory,{followed}]\nfollow_imports = silent"
    )
    command = [sys.executable, "-m", "mypy", "--config-file", config, "--disable-error-code=empty-body", program]
    done = subprocess.run(command, cwd=Path(observatory.__file__).parents[1], capture_output=True, text=True)
    rejected = {int(line) for line in re.findall(r"program\.py:(\d+): error", done.stdout)}
    wrong = {number for number, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert rejected == wrong, done.stdout + done.stderr
