"""The part of `observatory check` that lives in each Python process of the script. It imports no library first."""

import builtins
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

import wrapt

from observatory.cli.check.files import FileGuard
from observatory.cli.check.outcome import Order, Outcome, end_with
from observatory.core.frames import origin, package_of
from observatory.core.patching import Call, Patches

_UPLOADS = ("create_commit", "upload_file", "upload_folder", "upload_large_folder")


class CheckedScript:
    def __init__(self, order: Order) -> None:
        self.order, self.files, self._patches = order, FileGuard(order, self.stop), Patches()
        self.end_run: Callable[[BaseException | None], None] | None = None  # of the loop that trains
        self.progress = Outcome()
        self.handled: BaseException | None = None  # as where a script trains because it found no checkpoint
        self.error: str | None = None  # that has ended a loop, with no step since
        self.pid, self._is_stopping = 0, False  # of the process that trains, whose workers inherit all this

    def hook(self) -> None:
        self.files.hook(self._patches)
        self._patches.hook(sys, "excepthook", self._uncaught)
        self._patches.wrap_function(sys, "exit", self._exit)
        if hasattr(builtins, "exit"):  # and quit
            self._patches.wrap_class(type(builtins.exit), "__call__", self._quit)
        for library, hook in {
            "torch": lambda torch: self._hook_saving(torch, "save", "f"),
            "safetensors.torch": lambda module: self._hook_saving(module, "serialize_file", "filename"),
            "huggingface_hub.hf_api": self._hook_uploads,
            "transformers.trainer": lambda module: self._patches.wrap_class(module.Trainer, "init_hf_repo", _nothing),
        }.items():
            wrapt.register_post_import_hook(hook, library)

    def stop(self, cause: str, error: BaseException | None = None) -> NoReturn:
        if error is None and (under_way := sys.exc_info()[1]) and self._is_failure(under_way):
            sys.__excepthook__(type(under_way), under_way, under_way.__traceback__)  # as from a `finally`
            error = under_way
        failure = describe_error(error) if error else self.error
        outcome = self.progress._replace(cause=failure or cause, has_failed=bool(failure))
        try:
            if self.end_run and os.getpid() == self.pid and not self._is_stopping:
                self._is_stopping = True
                self.end_run(error)
        finally:
            end_with(outcome)

    def _is_failure(self, error: BaseException) -> bool:
        """The standard library handles errors of its own by other means, as in making a folder's parents."""
        if isinstance(error, SystemExit):
            return error.code not in (None, 0)
        if error is self.handled or isinstance(error, StopIteration | GeneratorExit) or not error.__traceback__:
            return False
        return package_of(error.__traceback__.tb_frame) not in sys.stdlib_module_names

    def _exit(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        """A hand-written loop is ended on the way out, by when the code can no longer be read."""
        if args and args[0] not in (None, 0) and threading.current_thread() is threading.main_thread():
            self.error = "it exited with an error"
        return call(*args, **kwargs)

    def _quit(self, call: Call, quitter: object, code: object = None) -> Any:
        return self._exit(functools.partial(call, quitter), code)

    def _uncaught(self, call: Call, kind: type, error: BaseException, traceback: Any) -> None:
        call(kind, error, traceback)
        self.stop("", error)

    def _hook_saving(self, module: Any, name: str, keyword: str) -> None:
        def save(call: Call, *args: Any, **kwargs: Any) -> Any:
            file = kwargs.get(keyword, args[1] if len(args) > 1 else None)
            if self.files.has_trained and self.files.is_scripts_file(file):
                self.stop("it was about to save")
            file = self.files.for_saving(file)
            return (
                call(*args, **kwargs | {keyword: file})
                if keyword in kwargs
                else call(*args[:1], file, *args[2:], **kwargs)
            )

        if hasattr(module, name):
            self._patches.wrap_function(module, name, save)

    def _hook_uploads(self, module: Any) -> None:
        for name in (name for name in _UPLOADS if hasattr(module.HfApi, name)):
            self._patches.wrap_class(module.HfApi, name, self._upload)
            self._patches.set(module, name, self._upload)

    def _upload(self, /, *args: Any, **kwargs: Any) -> NoReturn:
        self.stop("it was about to upload")


def describe_error(error: BaseException) -> str:
    return f"it raised {type(error).__name__} at {origin(error)}"


def _nothing(*args: object, **kwargs: object) -> None:
    return None
