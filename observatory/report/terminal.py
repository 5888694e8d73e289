"""A summary as terminal text: the verdict, then the evidence, then each finding with its next step."""

import textwrap
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from observatory.core.text import counted, listed, printable
from observatory.detectors.summary import Summary
from observatory.report.facts import facts
from observatory.report.job import whole

_WIDTH = 110
_BRIEF_PER_CODE = 2


def render(summary: Summary, *, brief: bool = False, logged: Collection[tuple[str, str]] = ()) -> str:
    """`logged` has the code and severity of the findings that were shown as they happened. Each gets a short line."""
    lines = [_wrapped(f"Observatory: {whole(summary)['verdict']}", "", "  ")]
    lines += [_wrapped(value, f"  {label:<8}", " " * 10) for label, value in facts(summary)]
    shown: Counter[str] = Counter()
    follows_a_reminder = False
    for found in whole(summary)["findings"]:
        shown[found["code"]] += 1
        if brief and shown[found["code"]] > _BRIEF_PER_CODE:
            continue
        if (found["code"], found["severity"]) in logged:
            lines += [""] * (not follows_a_reminder) + [printable(_reminder(found, len(summary["ranks"])))]
        else:
            lines += ["", render_finding(found, len(summary["ranks"]))]
            lines += [] if brief else [f"    {printable(line)}" for line in stack_lines(found)]
        follows_a_reminder = (found["code"], found["severity"]) in logged
    if brief and (hidden := sum(max(count - _BRIEF_PER_CODE, 0) for count in shown.values())):
        lines += ["", f"{counted(hidden, 'more finding')} of the same kinds: see `observatory report`."]
    return "\n".join(lines)


def _reminder(found: Mapping[str, Any], ranks: int) -> str:
    return f"{title_of(found, ranks)}: {'corrected, ' * bool(found.get('corrected'))}see the log"


def render_finding(found: Mapping[str, Any], ranks: int) -> str:
    body = [_wrapped(text, "  ", "  ") for text in (found["message"], found["action"], advice_of(found)) if text]
    attempt = f"  (attempt {found['attempt']}{', superseded' * found['superseded']})" if "attempt" in found else ""
    return "\n".join([printable(title_of(found, ranks) + attempt), *body])


def title_of(found: Mapping[str, Any], ranks: int) -> str:
    title: str = found["code"] if found["step"] is None else f"step {found['step']}  {found['code']}"
    return title + (f"  (rank {listed(list(map(str, found['ranks'])), 8)})" if len(found["ranks"]) < ranks else "")


def advice_of(found: Mapping[str, Any]) -> str:
    return "" if not found["advice"] or found["advice"].startswith("Nothing") else f"To avoid it: {found['advice']}"


def stack_lines(found: Mapping[str, Any]) -> list[str]:
    stacks = found["evidence"].get("stacks")
    threads = [item for item in stacks.items() if isinstance(item[1], list)] if isinstance(stacks, dict) else []
    return [line for thread, frames in threads for line in (f"{thread}:", *(f"  {frame}" for frame in frames))]


def _wrapped(text: str, first: str, rest: str) -> str:
    return textwrap.fill(
        printable(text), _WIDTH, initial_indent=first, subsequent_indent=rest, break_long_words=False,
        break_on_hyphens=False,
    )  # fmt: skip
