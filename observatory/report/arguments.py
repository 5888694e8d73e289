"""The arguments in which runs differ."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from observatory.core.text import printable

UNSET = "-"
_NAMING_A_RUN = ("output_dir", "logging_dir", "run_name")  # they differ in every sweep


def differing(runs: Sequence[Mapping[str, Any]]) -> dict[str, list[str]]:
    """Each run's value as text, by dotted name. Those that all runs have come first, and then the most varied.

    A run that has recorded no arguments does not count as different.
    """
    flat = [dict(_flattened(arguments, "")) for arguments in runs]
    known, found = [each for each in flat if each], []
    for name in set().union(*known).difference(_NAMING_A_RUN):
        values = [each.get(name, ...) for each in known]
        if values.count(values[0]) < len(values):
            shown = [_shown(each[name]) if name in each else UNSET for each in flat]
            found.append((... in values, -len(set(shown)), name, shown))
    return {printable(name): shown for _, _, name, shown in sorted(found)}


def _flattened(arguments: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in arguments.items():
        if type(value) is dict and value:
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _shown(value: object) -> str:
    if isinstance(value, list | dict):
        return printable(json.dumps(value, separators=(",", ":"), ensure_ascii=False))
    return printable(str(value))
