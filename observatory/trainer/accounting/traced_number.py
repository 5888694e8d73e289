"""A number that notices being used."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

_MOVES = {"to", "clone", "detach", "contiguous", "cuda", "cpu"}
_LOOKS = {"__get__", "dim", "size", "numel", "is_floating_point", "is_complex", "__repr__", "__hash__", "record_stream"}


class Trace:
    def __init__(self) -> None:
        self.is_used = self.met_compiler = False
        self._copies: list[torch.Tensor] = []

    @contextlib.contextmanager
    def lasting(self) -> Iterator[None]:
        """The compiler may fail on another type, so the number turns into a plain tensor when it starts."""
        compiler = torch._dynamo.callback.callback_handler
        compiler.register_start_callback(self._compiling)
        try:
            yield
        finally:
            self._end()
            with contextlib.suppress(ValueError):  # torch.compiler.reset() has removed it
                compiler.remove_start_callback(self._compiling)

    def of(self, value: Any) -> torch.Tensor:
        traced = torch.as_tensor(value).as_subclass(_Traced)
        traced.noted_in = self
        self._copies.append(traced)
        return traced

    def _compiling(self, _: object) -> None:
        self.met_compiler = True
        self._end()

    def _end(self) -> None:
        while self._copies:
            traced = self._copies.pop()
            traced.__class__ = torch.Tensor
            del vars(traced)["noted_in"]


class _Traced(torch.Tensor):
    noted_in: Trace

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        return self.clone()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        for traced in torch.utils._pytree.tree_leaves((args, kwargs)):
            if isinstance(traced, cls):
                if name in _MOVES and traced is args[0]:
                    return result if isinstance(result, cls) else traced.noted_in.of(result)
                traced.noted_in.is_used |= name not in _LOOKS
        return result
