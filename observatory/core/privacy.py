"""What may be repeated of text that we did not write: exceptions, addresses and the values of settings."""

import errno
import os
import re
import socket
import urllib.error
from collections.abc import Iterator
from http import HTTPStatus

from observatory.core.errors import OwnError
from observatory.core.frames import origin

HIDDEN = "***"
_MOST_CAUSES = 16
# A Path keeps one slash of the two.
_LOGIN = re.compile(r"(?<=:/)(/?)\S*@")
_QUERY = re.compile(r"(:/[^\s?#]*[?#])\S+")
_ADDRESS = re.compile(r"(\w+://)?(?:.*@)?((?:[\w.-]+|\[[\w:.%]+\])(?::\d+)?)([/?#][^@]*)?", re.DOTALL)


def describe(error: BaseException) -> str:
    """The text of our own error. Of another, which may quote a sample or a token: its type, line and standard cause."""
    if isinstance(error, OwnError):
        return str(error).rstrip(".")
    cause = next(filter(None, map(_standard_name, _causes(error))), None)
    place = f" at {origin(error)}" if error.__traceback__ else ""
    return f"{type(error).__name__}{place}" + (f": {cause}" if cause else "")


def http_status(code: int) -> str:
    """With the standard's phrase, since a server's own may echo the request."""
    return " ".join([f"HTTP {int(code)}", *(status.phrase for status in HTTPStatus if status == code)])


def redacted(text: str) -> str:
    """Without the login and the query of each URL in it."""
    return _QUERY.sub(rf"\1{HIDDEN}", _LOGIN.sub(rf"\1{HIDDEN}@", text))


def shown_address(url: str) -> str:
    """The scheme, the server and OTLP's own path. A token can be in any other part, and anywhere if it is malformed."""
    found = _ADDRESS.fullmatch(url)
    if not found or re.search(r"[?#].*@", url, re.DOTALL):  # which may end a password, or lie in a query
        return HIDDEN
    scheme, server, rest = found.groups("")
    return scheme + server + (rest if rest in ("", "/v1/traces", "/v1/metrics") else f"/{HIDDEN}")


def quoted(value: object) -> str:
    """A value that was refused, unless it could be an address or a header."""
    if isinstance(value, list | tuple | set | frozenset):
        return f"[{', '.join(map(quoted, value))}]"
    if isinstance(value, str | os.PathLike):
        return HIDDEN if re.search(r"[:@?#=]", str(value)) else repr(str(value))
    return repr(value) if isinstance(value, int | float | None) else f"<{type(value).__name__}>"


def _causes(error: BaseException) -> Iterator[BaseException]:
    """HTTP clients wrap the socket's error several times over."""
    found = [error]
    for each in found:
        yield each
        linked = (each.__cause__, None if each.__suppress_context__ else each.__context__, *each.args)
        found += [link for link in linked if isinstance(link, BaseException)][: _MOST_CAUSES - len(found)]


def _standard_name(error: BaseException) -> str | None:
    if isinstance(error, urllib.error.HTTPError):
        return http_status(error.code)
    if isinstance(error, socket.gaierror):
        return "the host name does not resolve"
    if isinstance(error, TimeoutError):
        return "timed out"
    if isinstance(error, ModuleNotFoundError) and error.name:
        return f"no module {error.name}"
    if type(error).__module__ == "ssl":  # whose errno is not the system's
        return type(error).__name__
    if isinstance(error, OSError) and isinstance(error.errno, int) and error.errno in errno.errorcode:
        return os.strerror(error.errno)
    return None
