"""Patches that can be undone, hold their owner weakly, and vanish from a pickle."""

import contextlib
import copy
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from types import ClassMethodDescriptorType
from typing import Any, cast

from observatory.core import signatures
from observatory.core.errors import ObservatoryError
from observatory.core.isolation import OnFault, isolated, log_fault
from observatory.core.oom import is_oom
from observatory.core.signals import reraise_if_signalled

Call = Callable[..., Any]
_MISSING: Any = object()


class _Method:
    """The class's method as it is at each call, since a front end may patch the class after we have hooked."""

    def __init__(self, owner: object, name: str) -> None:
        self._owner, self._name = weakref.ref(owner), name
        found = inspect.getattr_static(type(owner), name, None)
        self._function = cast(Call, found if inspect.isfunction(found) else _MISSING)
        self._lent = None if found else getattr(owner, name)  # by a wrapper's __getattr__

    def bound(self) -> Call:
        owner = self._owner()
        found: Any = inspect.getattr_static(type(owner), self._name, self._lent)  # getattr would unwrap a static one
        is_descriptor = found is not self._lent and hasattr(type(found), "__get__")
        return cast(Call, found.__get__(owner, type(owner)) if is_descriptor else found)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        owner = self._owner()
        if getattr(type(owner), self._name, False) is self._function:
            return self._function(owner, *args, **kwargs)
        return self.bound()(*args, **kwargs)


class Hook(functools.partial[Any]):
    """Stands in an object's `__dict__` in front of a method, and calls `around(method, *args, **kwargs)`.

    It is a partial so that a call adds no Python frame but that of `around`.
    """

    __slots__ = ("below", "is_removed", "name", "owner", "shadowed")
    below: Call
    is_removed: bool
    name: str
    owner: weakref.ref[Any]
    shadowed: Any

    def __new__(cls, owner: object, name: str, around: Call) -> "Hook":
        below = shadowed = vars(owner).get(name, _MISSING)
        if shadowed is _MISSING:
            below = _Method(owner, name)
        hook = super().__new__(cls, around, below)
        hook.below, hook.shadowed, hook.is_removed = below, shadowed, False
        hook.owner, hook.name = weakref.ref(owner), name
        return hook

    def __get__(self, instance: object, kind: object = None) -> "Hook":
        return self  # as a bound method does; a partial would bind again from Python 3.14

    @property
    def __wrapped__(self) -> Call:
        return self.below.bound() if isinstance(self.below, _Method) else self.below

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    @property
    def __func__(self) -> Call:
        """A scheduler rebinds `optimizer.step` by this name, and would otherwise reach past the hook."""
        return lambda owner, /, *args, **kwargs: self(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Call, tuple[object, ...]]:
        # While its owner is being unpickled, getattr still finds the class's method.
        if self.shadowed is _MISSING:
            return getattr, (self.owner(), self.name)
        return next, (iter([self.shadowed]),)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.__wrapped__, memo)

    def remove(self) -> None:
        """If someone has wrapped this hook in turn, it stays under their wrapper and only passes calls on."""
        self.is_removed = True
        self.__setstate__((self.below, (), None, None))  # type: ignore[attr-defined,unused-ignore]
        owner = self.owner()
        if owner is None or vars(owner).get(self.name) is not self:
            return
        below = self.shadowed
        while isinstance(below, Hook) and below.is_removed:
            below = below.shadowed
        if below is _MISSING:
            del vars(owner)[self.name]
        else:
            vars(owner)[self.name] = below


class Patches:
    """A set of changes that are undone together, the last one first."""

    def __init__(self, on_fault: OnFault | None = None) -> None:
        """With `on_fault`, an error of a hook's own goes there, and the hooked call goes on without the hook."""
        self._on_fault = on_fault
        self._undo: list[Callable[[], object]] = []

    def wrap(self, owner: object, name: str, around: Call, *, takes: int = 0) -> None:
        """Hooks a method of an instance or a function of a module, which must accept `takes` positional arguments.

        `around` gives the arguments that it reads the target's names, since users call by keyword too.
        """
        self.hook(owner, name, signatures.fitted(owner, name, around, takes))

    def hook(self, owner: object, name: str, around: Call) -> None:
        """As `wrap`, for a target that has been checked before: reading a signature is slow."""
        hook = vars(owner)[name] = Hook(owner, name, self._isolated(around))
        self._undo.append(hook.remove)

    def wrap_class(self, kind: type, name: str, around: Call, *, takes: int = 0) -> None:
        """Hooks a method, class method or property where it is defined: `around(function, self, *args, **kwargs)`."""
        owner = next((base for base in kind.__mro__ if name in vars(base)), kind)
        original = vars(owner).get(name)
        is_property = isinstance(original, property)
        if takes > 1 and inspect.isfunction(original):  # it reads more than `self`
            around = signatures.fitted(owner, name, around, takes)
        elif not (is_property or isinstance(original, ClassMethodDescriptorType)):  # one in C has no signature
            signatures.check(owner, name, takes)
        self._replace(owner, name, around)

    def wrap_function(self, module: object, name: str, around: Call) -> None:
        """Hooks a module's function with a plain function, which torch.compile can trace."""
        signatures.check(module, name, 0)
        self._replace(module, name, around)

    def _replace(self, owner: object, name: str, around: Call) -> None:
        original = vars(owner).get(name)
        function: Any = getattr(original, "fget" if isinstance(original, property) else "__func__", original)
        active = [self._isolated(around)]

        @functools.wraps(function)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            return active[0](function, *args, **kwargs) if active else function(*args, **kwargs)

        kept: object = staticmethod(hooked) if isinstance(original, staticmethod) else hooked
        if isinstance(original, classmethod | ClassMethodDescriptorType):
            kept = classmethod(hooked)
        replacement = original.getter(hooked) if isinstance(original, property) else kept
        setattr(owner, name, replacement)

        def restore() -> None:
            active.clear()  # under someone else's wrapper it stays, and only passes calls on
            if vars(owner).get(name) is replacement:
                setattr(owner, name, original)

        self._undo.append(restore)

    def _isolated(self, around: Call) -> Call:
        on_fault = self._on_fault
        return functools.partial(isolated, around, functools.partial(_unless_oom, on_fault)) if on_fault else around

    def set(self, owner: object, name: str, value: object) -> None:
        """Sets an instance attribute, past any `__setattr__`."""
        previous, reference = vars(owner).get(name, _MISSING), weakref.ref(owner)
        vars(owner)[name] = value

        def restore() -> None:
            if (alive := reference()) is None:
                return
            if previous is _MISSING:
                vars(alive).pop(name, None)
            else:
                vars(alive)[name] = previous

        self._undo.append(restore)

    def lend(self, borrower: object, **values: object) -> None:
        """Sets attributes of an object of our own, which are None before and after."""
        for name, value in values.items():
            setattr(borrower, name, value)
            self._undo.append(functools.partial(setattr, borrower, name, None))

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        """An action that raises keeps no other from being done."""
        while self._undo:
            try:
                self._undo.pop()()
            except ObservatoryError:
                raise
            except Exception as error:
                reraise_if_signalled(error)
                (self._on_fault or functools.partial(log_fault, "Undoing a patch"))(error)

    def __enter__(self) -> "Patches":
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()


def _unless_oom(on_fault: OnFault, error: Exception) -> None:
    """A hook may do a part of its target's work, such as moving weights. A retry loop further up must hear of that."""
    if is_oom(error):
        raise error
    on_fault(error)


class Shared:
    """Patches that several owners need. They are made for the first, and undone with the last."""

    def __init__(self, apply: Callable[[Patches], None]) -> None:
        self._apply, self._patches, self._holders = apply, Patches(), 0
        self._lock = threading.RLock()

    def hold(self, owner: Patches) -> None:
        with self._lock:
            self._holders += 1
            owner.on_undo(self._release)
            if self._holders == 1:
                self._apply(self._patches)

    def _release(self) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self._patches.undo()


def without_hooks(attributes: dict[str, Any]) -> dict[str, Any]:
    plain = dict(attributes)
    for name in attributes:
        while isinstance(hook := plain[name], Hook):
            plain[name] = hook.shadowed
    return {name: value for name, value in plain.items() if value is not _MISSING}


@contextlib.contextmanager
def temporarily(owner: object, **values: object) -> Iterator[None]:
    with Patches() as patches:
        for name, value in values.items():
            patches.set(owner, name, value)
        yield
