"""`observatory run` puts this folder on PYTHONPATH, so that each Python process of the job begins with install()."""

import importlib.machinery
import importlib.util
import os
import sys


def _boot() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if hidden and hidden.loader:
        hidden.loader.exec_module(importlib.util.module_from_spec(hidden))
    if importlib.util.find_spec("observatory") is None:
        print(f"observatory: not installed for {sys.executable}, so this process runs without it.", file=sys.stderr)
    else:
        importlib.import_module("observatory.autoload").install()


_boot()
