"""`observatory run`: becomes the command, so that its arguments, signals and exit code are its own."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

from observatory.core.errors import ObservatoryError
from observatory.core.settings import Settings

_BOOT = Path(__file__).parents[1] / "_boot"


def launch(command: list[str]) -> NoReturn:
    Settings.load({})  # a wrong variable is named once, here, and not by each process of the job
    command = _resolved(command)
    paths = [str(_BOOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    try:
        if sys.platform == "win32":  # where exec returns to the shell at once
            sys.exit(subprocess.call(command, env=environment))
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the command would inherit that
            signal.signal(number, signal.SIG_DFL)
        os.execve(command[0], command, environment)
    except OSError as error:
        raise ObservatoryError(f"Cannot run {command[0]}: {error.strerror}.") from None


def _resolved(command: list[str]) -> list[str]:
    first = command[0]
    if first.startswith("-") or first.endswith(".py"):  # such as -m or -u
        if first.endswith(".py") and not os.path.isfile(first):
            raise ObservatoryError(f"{first} does not exist.")
        return [sys.executable, *command]
    # This environment's own programs come first, since Observatory is installed for those.
    program = shutil.which(first, path=os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]))
    if program is None:
        raise ObservatoryError(f"{first} is neither a .py file nor a program on the PATH.")
    return [program, *command[1:]]
