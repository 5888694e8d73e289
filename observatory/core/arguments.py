"""A run's arguments as a JSON object of bounded size, without secrets."""

import argparse
import dataclasses
import functools
import math
import numbers
import os
import re
from collections.abc import Collection, Iterator, Mapping
from enum import Enum
from itertools import islice
from typing import Any

from observatory.core.privacy import HIDDEN, redacted, shown_address
from observatory.core.signals import reraise_if_signalled
from observatory.core.text import name_of

_MOST_CHARACTERS, _LONGEST_TEXT, _LONGEST_NAME, _MOST_ITEMS, _DEEPEST = 16_000, 200, 100, 32, 4
_MOST_NAMES, _SHORTEST_SECRET = 400, 8
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_WORD = re.compile(
    r".*(token|secrets?|passwords?|passwd|passphrase|credentials?|apikeys?|accesskey|privatekey|webhook)"
    r"|key|pass|pwd|pw|pat|auth|authorization|bearer|cookies?|creds|dsn|headers|signature|env|environ|environment"
)
# Tokens whose issuers mark them, secrets within an option string or a header, and addresses without a scheme.
_SECRET_TEXT = re.compile(
    r"\b(hf_|gh[opsu]_|github_pat_|glpat-|sk-|xox[a-z]-|wandb_v\d_|eyJ|AKIA|AIza)(?=[\w-]*[A-Z\d])[\w-]{16}"
    r"|(?i:(token|secret|password|passwd|pwd|api.?key|access.?key|account.?key)[\"']?\s*[=:]|--\S*(token|key|password) "
    r"|\b(bearer|basic) \S{8}|PRIVATE KEY)|^[^\s:/]+:[^\s/]+@|^hooks\.slack\.com/|^[\w.-]+/api/webhooks/"
)
_WEB_ADDRESS = re.compile(r"https?://\S+", re.IGNORECASE)


def recordable(arguments: object) -> dict[str, Any]:
    """Of a mapping, a dataclass or a namespace. Any other object in it is given by its class's name."""
    return _Copier().members(_members(arguments) or {}, 0)


class _Copier:
    def __init__(self) -> None:
        self._room = _MOST_CHARACTERS
        variables = (os.environ.get(name, "") for name in os.environ if any(_secret_words(name)[-1:]))
        self._secrets = [value for value in variables if len(value) >= _SHORTEST_SECRET and not value.startswith("/")]

    def members(self, members: Mapping[Any, object], depth: int) -> dict[str, Any]:
        copy = {}
        # Numbers and flags first, so that no large table crowds out the learning rate.
        for key, value in sorted(_readable(members), key=lambda item: not isinstance(item[1], numbers.Real)):
            name = key if isinstance(key, str) else str(self._value(key, _DEEPEST))
            if self._room > 0 and not name.startswith("_"):
                shown = self._text(name)[:_LONGEST_NAME]
                copy[shown] = HIDDEN if _is_secret(name, value) else self._value(value, depth + 1)
                self._room -= len(shown) + 10
        return dict(sorted(copy.items()))

    def _value(self, value: object, depth: int) -> Any:
        value = value.value if isinstance(value, Enum) else value
        self._room -= 2
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, numbers.Integral):
            return int(value) if abs(int(value)) < 1e19 else "<int>"
        if isinstance(value, numbers.Real):
            self._room -= 10
            return float(value) if math.isfinite(value) else str(float(value))
        if isinstance(value, str | os.PathLike) or type(value).__name__ in ("dtype", "device"):
            self._room -= len(text := self._text(str(value)))
            return text
        if depth < _DEEPEST and (members := _members(value)) is not None:
            return self.members(members, depth)
        is_list = isinstance(value, list | tuple | set | frozenset) or type(value).__name__ == "ListConfig"
        if depth < _DEEPEST and is_list and isinstance(value, Collection):
            if len(value) > _MOST_ITEMS:
                return f"<{len(value)} items>"
            items = [self._value(item, depth + 1) for item in _without_option_secrets(value) if self._room > 0]
            return sorted(items, key=str) if isinstance(value, set | frozenset) else items
        self._room -= len(name := name_of(value)[:_LONGEST_NAME])
        return f"<{name}>"

    def _text(self, text: str) -> str:
        if len(text) > _LONGEST_TEXT:  # a prompt or a template
            return f"<{len(text)} characters>"
        if _SECRET_TEXT.search(text) or any(secret in text for secret in self._secrets):
            return HIDDEN
        return redacted(_WEB_ADDRESS.sub(lambda found: shown_address(found[0]), text)) if ":/" in text else text


def _members(value: object) -> Mapping[Any, object] | None:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return vars(value) if isinstance(value, argparse.Namespace) or type(value).__name__ == "SimpleNamespace" else None


def _readable(members: Mapping[Any, object]) -> Iterator[tuple[Any, object]]:
    """A lazy config, such as Hydra's, raises for a value that the script has never set and never reads."""
    for key in islice(members, _MOST_NAMES):
        try:
            yield key, members[key]
        except Exception as error:
            reraise_if_signalled(error)


def _without_option_secrets(items: Collection[object]) -> list[object]:
    """As in a command line, or a pair, where the name comes before its value."""
    before = [None, *items]
    return [
        HIDDEN if isinstance(name, str) and (name[:1] == "-" or len(items) == 2) and _is_secret(name, item) else item
        for name, item in zip(before, items, strict=False)
    ]


def _is_secret(name: str, value: object) -> bool:
    """A number is one only under a name that ends so, in the singular: `pad_token_id` and `max_tokens` are none."""
    words = _secret_words(name[-_LONGEST_NAME:])
    if value is None or isinstance(value, bool):
        return False
    if isinstance(value, numbers.Real):
        return any(words[-1:])
    return any(words) or name.lower().endswith(("keys", "tokens"))


@functools.lru_cache(1024)
def _secret_words(name: str) -> tuple[bool, ...]:
    return tuple(bool(_SECRET_WORD.fullmatch(word.lower())) for word in _WORD.findall(name))
