"""`observatory run`: becomes the command, so that its arguments, signals and exit code are its own."""

import contextlib
import errno
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

from observatory.core.errors import ObservatoryError
from observatory.core.privacy import HIDDEN
from observatory.core.settings import OPTIONS, PREFIX, Settings

_BOOT = Path(__file__).parents[1] / "_boot"


def prepared(words: list[str]) -> tuple[list[str], dict[str, str]]:
    """The command and its environment."""
    Settings.load({})  # a wrong variable is named once, here, and not by each process of the job
    paths = [str(_BOOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    return _resolved(words), os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


def not_started(command: list[str], error: OSError) -> ObservatoryError:
    return ObservatoryError(f"Cannot run {command[0]}: {_why_not_started(command[0], error)}.")


def launch(words: list[str]) -> NoReturn:
    command, environment = prepared(words)
    try:
        if sys.platform == "win32":  # where exec returns to the shell at once
            sys.exit(subprocess.call(command, env=environment))
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the command would inherit that
            signal.signal(number, signal.SIG_DFL)
        os.execve(command[0], command, environment)
    except OSError as error:
        raise not_started(command, error) from None


def _resolved(command: list[str]) -> list[str]:
    first = command[0]
    if first.startswith("--") and (name := first[2:].partition("=")[0].replace("-", "_")) in OPTIONS:
        raise ObservatoryError(f"A setting is a variable here: {PREFIX}{name.upper()}=VALUE observatory run ...")
    if first.startswith("-") or (first.endswith(".py") and os.path.isfile(first)):  # such as -m or -u
        return [sys.executable, *command]
    # This environment's own programs come first, since Observatory is installed for those.
    folders = [os.path.dirname(sys.executable), *os.get_exec_path(), os.curdir]
    program = None if first.endswith(".py") else shutil.which(first, path=os.pathsep.join(folders))
    if program is None:
        raise ObservatoryError(_why_not_found(first))
    return [program, *command[1:]]


def _why_not_found(word: str) -> str:
    if os.path.exists(word):
        return f"{word} is not executable. Name what runs it, as in `observatory run bash train.sh`."
    if assignment := re.match(r"\w+=", word):
        return f"{assignment[0]}{HIDDEN} is no program. Set a variable before `observatory run`."
    cause = "does not exist" if word.endswith(".py") else "is neither a .py file nor a program on the PATH"
    shown = re.sub(r"\s.*", " ...", word, flags=re.DOTALL)  # a command's arguments may hold a token
    return f"{shown} {cause}." + " If it is a whole command, write it without quotes." * (" " in word)


def _why_not_started(program: str, error: OSError) -> str | None:
    """The system's own words for a script are about its interpreter, and do not say so."""
    if error.errno == errno.ENOEXEC:
        return "it has no #! line, or is for another machine. Name what runs it, as in `observatory run bash train.sh`"
    with contextlib.suppress(OSError), open(program, "rb") as file:
        if error.errno == errno.ENOENT and (line := re.match(rb"#![ \t]*([^ \t\n]+)", file.read(256))):
            hint = ". Save it with Unix line endings" * line[1].endswith(b"\r")
            return f"its interpreter {os.fsdecode(line[1])!r} does not exist{hint}"
    return error.strerror
