"""Posts a JSON object with a Slack-compatible `text` when a run warns, stalls, diverges, dies or ends."""

import base64
import json
import re
import threading
import time
import urllib.error
import urllib.request
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from observatory.core.events import Event, RunEnd
from observatory.core.findings import CATALOG, Finding
from observatory.core.privacy import describe, redacted
from observatory.core.text import counted, duration, printable
from observatory.core.version import VERSION
from observatory.detectors.summary import summarize
from observatory.detectors.totals import RankTotals
from observatory.sinks.base import OnFailure

Claim = Callable[[str], bool]  # whether this rank is the one to post about that subject

_TIMEOUT, _PAUSE, _HEAD_START = 5.0, 0.3, 0.7  # seconds
_LONGEST_TEXT, _MOST_CODES = 3000, 100
_EVENTS = {"stall": "stalled", "training-diverged": "diverged", "nonfinite-weights": "diverged"}
_MENTION = re.compile(r"@(?=\w)")


class _Allowance:
    """Ten posts at once, and then two a minute."""

    _BURST, _EVERY = 10, 30.0

    def __init__(self) -> None:
        self._whole_at = time.monotonic()

    def take(self) -> bool:
        now = time.monotonic()
        if is_left := self._whole_at - now <= (self._BURST - 1) * self._EVERY:
            self._whole_at = max(self._whole_at, now) + self._EVERY
        return is_left


# By address and event, for all runs of the process. So no number of warnings can crowd out a death.
_allowances: dict[tuple[str, str], _Allowance] = defaultdict(_Allowance)
_said_outside_training: dict[str, Counter[str]] = defaultdict(Counter)  # a script may call predict() a thousand times
_said_in_loads: deque[tuple[str, str]] = deque(maxlen=_MOST_CODES)  # whose findings the next run takes over


class _Post(NamedTuple):
    event: str
    subject: str | None  # on which the ranks agree who posts. None if it is rank 0.
    lines: list[str]
    fields: dict[str, Any]


class WebhookSink:
    def __init__(self, url: str, totals: RankTotals, claim: Claim, on_failure: OnFailure) -> None:
        self._url, self._totals, self._info, self._claim, self._on_failure = url, totals, totals.info, claim, on_failure
        self._said: Counter[str] = Counter() if self._info.kind == "train" else _said_outside_training[url]
        self._posts: SimpleQueue[_Post | None] = SimpleQueue()
        self._last: _Post | None = None
        self._held_back = 0
        self._thread = threading.Thread(target=self._send_all, name="observatory-webhook", daemon=True)
        self._thread.start()

    def write(self, events: Sequence[Event]) -> None:
        for event in events:
            if isinstance(event, Finding) and event.severity != "info":
                self._warn(event)
            elif isinstance(event, RunEnd) and (event.status != "finished" or self._info.kind == "train"):
                self._last = self._admitted(self._of_the_end(event))

    def close(self) -> None:
        """The end does not wait long behind the warnings, which it names anyway."""
        self._posts.put(None)
        self._thread.join(_HEAD_START)
        if self._last:
            self._send(self._last)
        self._thread.join()

    def _warn(self, found: Finding) -> None:
        event, code = _EVENTS.get(found.code, "warning"), found.code
        if (code in self._said and event != "stalled") or len(self._said) >= _MOST_CODES:
            return
        if (code, found.message) in _said_in_loads:
            return
        if self._info.kind == "load":
            _said_in_loads.append((code, found.message))
        self._said[code] += 1
        is_rank_0s = code in CATALOG and CATALOG[code].on_every_rank
        title = code if found.step is None else f"{code} at step {found.step}"
        advice = "" if not found.advice or found.advice.startswith("Nothing") else f"To avoid it: {found.advice}"
        fields = {"step": found.step, "code": code, "severity": found.severity}
        subject = None if is_rank_0s else f"{code}/{self._said[code]}"
        if post := self._admitted(_Post(event, subject, [title, found.message, found.action, advice], fields)):
            self._posts.put(post)

    def _of_the_end(self, end: RunEnd) -> _Post:
        summary = summarize([self._totals])
        step, loss = summary["global_step"], summary["loss"]
        facts = [f"step {step}" * bool(step), "" if loss is None else f"loss {loss:.4g}", duration(end.at)]
        lines = [summary["verdict"], ", ".join(filter(None, facts))]
        if self._held_back:
            lines.append(f"{counted(self._held_back, 'post')} went over the rate limit.")
        fields = {"step": step, "status": end.status, "error": end.error}
        if end.status == "finished":
            return _Post("finished", None, lines, fields)
        return _Post("died", "death", lines, fields)

    def _admitted(self, post: _Post) -> _Post | None:
        if post.subject is None and self._info.rank != 0:
            return None
        if _allowances[self._url, post.event].take():
            return post
        self._held_back += 1
        return None

    def _send_all(self) -> None:
        while post := self._posts.get():
            self._send(post)

    def _send(self, post: _Post) -> None:
        try:
            if post.subject is None or self._claim(post.subject):
                _post(self._url, self._body(post))
        except Exception as error:
            self._on_failure(describe(error))

    def _body(self, post: _Post) -> dict[str, Any]:
        info, (title, *lines) = self._info, post.lines
        rank = f", rank {info.rank}" * (info.world_size > 1 and post.subject not in (None, "death"))
        lines = [f"{info.name[:200]}{rank}: {title}", *filter(None, lines), f"run {info.id}"]
        text = "\n".join(printable(redacted(line.replace(self._url, "***"))) for line in lines)
        common = {"event": post.event, "run": info.name, "run_id": info.id, "rank": info.rank}
        return {"text": _as_text(text[:_LONGEST_TEXT]), "mrkdwn": False, "unfurl_links": False} | common | post.fields


def _as_text(text: str) -> str:
    """A name must not become a link, or notify a whole channel."""
    escaped = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return _MENTION.sub("@\N{ZERO WIDTH SPACE}", escaped)


class _NoRedirect(urllib.request.HTTPRedirectHandler):
    """urllib would go on with a GET, and take the lost post for a success."""

    def redirect_request(self, *args: object, **kwargs: object) -> None:
        return None


def _post(url: str, body: dict[str, Any]) -> None:
    """With urllib, since urllib3 logs each path, which here is the credential."""
    parts = urlsplit(url)
    login, _, server = parts.netloc.rpartition("@")
    headers = {"Content-Type": "application/json", "User-Agent": f"observatory/{VERSION}"}
    if login:
        headers["Authorization"] = f"Basic {base64.b64encode(unquote(login).encode()).decode()}"
    request = urllib.request.Request(parts._replace(netloc=server).geturl(), json.dumps(body).encode(), headers)
    opener = urllib.request.build_opener(_NoRedirect)
    try:
        opener.open(request, timeout=_TIMEOUT).close()
    except urllib.error.HTTPError as error:
        if error.code not in (429, 500, 502, 503, 504):
            raise
        time.sleep(_PAUSE)
        opener.open(request, timeout=_TIMEOUT).close()
