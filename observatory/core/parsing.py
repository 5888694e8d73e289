"""Setting values as people type them. Each parser raises BadValue with what it expected."""

import contextlib
import difflib
import inspect
import io
import math
import os
import re
import signal
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from urllib.parse import urlsplit

from observatory.core.errors import BadValue
from observatory.core.privacy import quoted, redacted
from observatory.core.text import name_of

_TRUE = ("true", "yes", "on", "y", "1")
_FALSE = ("false", "no", "off", "n", "0")
_PREFIXES = "kmgtp"
_SIGNALS = ("SIGUSR1", "SIGUSR2", "SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGXCPU", "SIGALRM")
_NEVER = 1e9  # seconds. A record, and time.sleep, do not take the 1e99 that people type for it.
_TIME_UNITS = {
    0.001: "ms msec msecs millisecond milliseconds",
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3600: "h hr hrs hour hours",
    86400: "d day days",
}


def flag(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in _TRUE + _FALSE:
        raise BadValue("expected true or false")
    return word in _TRUE


def unquoted(variable: str) -> str:
    """An env file passes its quotes on."""
    value = variable.strip()
    return value[1:-1] if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"" else value


def text(value: object) -> str:
    if not isinstance(value, str):
        raise BadValue("expected text")
    return value.strip()


def label(value: object) -> str:
    return redacted(text(value))


def path(value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise BadValue("expected a path")
    _refuse_switch(value, "a path")
    if re.match(r"\s*(\w{2,}://|[^/\\]*:[^\\]*@)", str(value)):
        raise BadValue("expected a path on a mounted disk, not an address")
    # An env file, or a job's YAML, passes $HOME on as it is.
    return Path(os.path.abspath(os.path.expanduser(os.path.expandvars(str(value).strip()))))


def positive(value: object) -> float:
    if isinstance(value, str) and "," in value:
        raise BadValue("a comma can mean decimals or thousands; write 1.5 or 1500")
    try:
        number = float(str(value))
    except ValueError:
        raise BadValue("expected a number") from None
    if not 0 < number < math.inf:
        raise BadValue("expected a number above 0")
    return number


def count(value: object) -> int:
    number = positive(value)
    if not number.is_integer():
        raise BadValue("expected a whole number")
    return int(number)


def port(value: object) -> int:
    number = count(value)
    if number > 65535:
        raise BadValue("expected a port from 1 to 65535")
    return number


def share(value: object) -> float:
    word = str(value).strip()
    number = positive(word[:-1]) / 100 if word.endswith("%") else positive(value)
    if number > 1:
        hint = f"; for a percentage write '{word}%'" if number <= 100 and not word.endswith("%") else ""
        raise BadValue(f"expected a share of at most 1, such as 0.85 or 85%{hint}")
    return number


def growth(value: object) -> float:
    word = str(value).strip()
    if re.fullmatch(r"0*\.?0+ *%?", word):
        return 0.0
    return positive(word[:-1]) / 100 if word.endswith("%") else share(value)


def factor(value: object) -> float:
    word = str(value).strip().lower()
    if word.endswith("%"):
        raise BadValue("a percentage can mean 'as long' or 'longer'; write a factor, such as 1.5 or 2x")
    number = positive(word.removesuffix("x").removesuffix("\N{MULTIPLICATION SIGN}"))
    if number < 1:
        raise BadValue("expected a factor of at least 1, such as 1.5 or 2x")
    return number


def seconds(value: object) -> float:
    number, unit = (0.0, ":") if ":" in str(value) else _split_unit(value)  # 1:30 can be hours or minutes
    scale = next((scale for scale, names in _TIME_UNITS.items() if (unit or "s") in names.split()), None)
    if scale is None:
        raise BadValue("expected a time, such as 5, 500ms, 5s, 2 min or 1h")
    return min(number * scale, _NEVER)


def byte_count(value: object) -> int:
    number, unit = _split_unit(value)
    if not unit and number < 1 << 20:
        raise BadValue(f"a unit is missing; write {number:g}GiB or {number:g}MiB")
    match = re.fullmatch(f"(?:([{_PREFIXES}])(i?))?b?", unit)
    if not match:
        raise BadValue("expected a size, such as 8GiB or 500 MB")
    power = _PREFIXES.index(match[1]) + 1 if match[1] else 0
    return _whole(number * (1024 if match[2] else 1000) ** power)


def flops(value: object) -> float:
    number, unit = _split_unit(value)
    if not unit and number < 1e6:
        raise BadValue(f"a unit is missing; write '{number:g} TFLOPS'")
    match = re.fullmatch(f"([{_PREFIXES}]?)(?:flops?(?:/s)?)?", unit)
    if not match:
        raise BadValue("expected a rate, such as 312e12 or '312 TFLOPS'")
    return float(_whole(number * 1000 ** (_PREFIXES.index(match[1]) + 1 if match[1] else 0)))


def _refuse_switch(value: object, expected: str) -> None:
    if isinstance(value, str) and value.strip().lower() in ("true", "false", "yes", "no", "on", "off", "none", "null"):
        raise BadValue(f"expected {expected}, not a switch; leave it empty for the default")


def url(value: object) -> str:
    _refuse_switch(address := text(value), "an address")
    if address.isdecimal():
        raise BadValue(f"a port alone is no address; write localhost:{address}")
    address = address if "://" in address else f"http://{address}"
    if re.search(r"://[^/?#]*[/?#].*@", address):  # a part of the password would pass for the host
        raise BadValue("percent-encode each /, ? and # of a password, and each @ after the host")
    with contextlib.suppress(ValueError):
        parts = urlsplit(address)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return address.rstrip("/")
    raise BadValue("expected an address, such as localhost:9091 or https://gateway.example")


def webhook(value: object) -> str:
    """Its path is the credential, so it is kept as it is, and without a scheme never sent in the clear."""
    _refuse_switch(address := text(value), "an address")
    if address.isdecimal() or not re.fullmatch(r"[!-~]+", address):
        raise BadValue("expected an address without spaces, such as https://hooks.example/services/TOKEN")
    if "://" not in address:
        address = (
            "http://" if re.match(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?(/|$)", address) else "https://"
        ) + address
    url(address)
    return address


def signal_names(value: object) -> tuple[str, ...]:
    """One or several, by name or by number, of the signals that end a job and can be caught."""
    items = value if isinstance(value, Collection) and not isinstance(value, str) else [value]
    typed = " ".join(item.name if isinstance(item, signal.Signals) else str(item) for item in items)
    return tuple(dict.fromkeys(map(_signal_name, re.findall(r"""[^\s,;'"\[\]]+""", typed.upper()))))


def _signal_name(word: str) -> str:
    word = word.removeprefix("SIGNAL.").removeprefix("-")
    name = "SIG" + word.removeprefix("SIG")
    with contextlib.suppress(ValueError):
        name = signal.Signals(int(word)).name
    if name in _SIGNALS:
        return name
    if name in ("SIGKILL", "SIGSTOP"):
        raise BadValue(f"no process can handle {name}; name the signal that comes before it, usually SIGTERM")
    if "@" in word or ":" in word:
        raise BadValue("name the signal alone, such as USR1; the time belongs in sbatch's --signal")
    raise BadValue(f"expected a signal's name or number, out of {', '.join(_SIGNALS)}")


def host(value: object) -> str:
    if re.search(r"[/@?#=]", name := text(value)):
        raise BadValue("expected a host name or an IP address, such as 0.0.0.0")
    return name


def one_of(valid: Collection[str]) -> Callable[[object], str]:
    def parse(value: object) -> str:
        word = str(value).strip().lower().replace("_", "-")
        if word not in valid:
            guess = "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(word, list(valid), n=1))
            raise BadValue(f"{quoted(word)} is unknown.{guess} Valid: {', '.join(valid)}")
        return word

    return parse


def some_of(valid: Collection[str]) -> Callable[[object], frozenset[str]]:
    def parse(value: object) -> frozenset[str]:
        items = value if isinstance(value, Iterable) and not isinstance(value, str) else [str(value)]
        words = re.findall(r"""[^\s,;'"\[\]]+""", " ".join(str(item) for item in items if item))
        return frozenset(map(one_of(valid), words))

    return parse


def having(method: str) -> Callable[[object], object]:
    def parse(value: object) -> object:
        if not callable(getattr(value, method, None)):
            raise BadValue(f"expected an OpenTelemetry provider, which has a {method}() method")
        return value

    return parse


def callables(method: str | None, argument: str) -> Callable[[object], tuple[object, ...]]:
    """For one object or a list of them, each with `method` or a plain function, which takes one argument."""
    expected = f"a function of {argument}" + (f", an object with a {method}() method" if method else "")

    def check(target: object) -> object:
        function = getattr(target, method, target) if method else target
        if isinstance(target, type):
            raise BadValue(f"{target.__name__} is a class; pass an instance of it")
        if not callable(function) or isinstance(target, io.IOBase):
            raise BadValue(f"expected {expected}, or a list of them")
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise BadValue("it is called on a thread of its own, so it cannot be async")
        if inspect.isgeneratorfunction(function) and method != "detect":  # a detector may yield its findings
            raise BadValue("it is a generator function, whose body would never run")
        try:
            with contextlib.suppress(ValueError):  # a built-in may have no signature
                inspect.signature(function).bind(None)
        except TypeError:
            raise BadValue(f"{name_of(function)}() must take one argument, {argument}") from None
        return target

    def parse(value: object) -> tuple[object, ...]:
        is_one = callable(value) or (method and hasattr(value, method)) or isinstance(value, str | dict)
        return tuple(map(check, value if isinstance(value, Collection) and not is_one else [value]))

    return parse


def _split_unit(value: object) -> tuple[float, str]:
    word = str(value).strip().lower()
    number = word.rstrip("abcdefghijklmnopqrstuvwxyz/")
    return positive(number), word[len(number) :]


def _whole(number: float) -> int:
    if not 1 <= number < math.inf:
        raise BadValue("the amount is out of range")
    return int(number)
