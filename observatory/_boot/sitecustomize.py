"""`observatory run` puts this folder on PYTHONPATH, so that each Python process of the job begins with install()."""

import importlib.machinery
import importlib.util
import os
import sys


def _boot() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
    try:
        if hidden and hidden.loader:
            sys.modules[__name__] = theirs = importlib.util.module_from_spec(hidden)
            hidden.loader.exec_module(theirs)
    finally:
        _install()


def _install() -> None:
    is_checked = "CHECKED_BY_OBSERVATORY" in os.environ
    try:
        if importlib.util.find_spec("observatory") is None:
            problem = f"not installed for {sys.executable}"
        else:
            if is_checked:
                importlib.import_module("observatory.cli.check.boot").begin()
            importlib.import_module("observatory.autoload").install()
            return
    except Exception as error:
        problem = f"cannot start in {sys.executable} ({_describe(error)})"
    if is_checked:  # nothing would end this process, or keep it from saving
        print(f"observatory: {problem}, so this process cannot be checked.", file=sys.stderr, flush=True)
        os._exit(2)
    print(f"observatory: {problem}, so this process runs without it.", file=sys.stderr)


def _describe(error: Exception) -> str:
    try:
        return str(importlib.import_module("observatory.core.privacy").describe(error))
    except Exception:  # as in a Python that is too old for us
        return type(error).__name__


_boot()
