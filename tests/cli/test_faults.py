"""What `observatory doctor` says of the installed releases, and of a webhook."""

import os

import pytest

from observatory.cli.faults import FAULTS, sections
from observatory.core.findings import CATALOG
from observatory.core.settings import SWITCHES, Settings
from tests.support.cli import observatory
from tests.support.servers import Collector

pytestmark = pytest.mark.newest_only


def said(version, **settings):
    [(_, lines)] = sections({"transformers": version}, Settings.load(settings))
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        ("4.48.3", {"rounded down", "Trainer() raises"}),
        ("4.56.1", {"drop the last step", "Trainer() raises", "warmup"}),
        ("5.0.0.dev0", {"warmup", "weights-not-loaded"}),
        ("5.27.1+local", {"warmup", "weights-not-loaded"}),
    ],
)
def test_a_release_is_told_its_own_faults(version, expected):
    words = ("rounded down", "drop the last step", "Trainer() raises", "warmup", "weights-not-loaded")
    assert {word for word in words if word in said(version)} == expected


def test_a_correction_that_is_turned_off_is_not_promised():
    assert "steps-miscounted (<4.52; corrected)" in said("4.48.3")
    assert "steps-miscounted (<4.52; only reported" in said("4.48.3", disable="steps")
    assert "corrected" not in said("4.48.3", mode="watch")


def test_each_fault_names_a_real_finding_and_switch():
    faults = [fault for listed in FAULTS.values() for fault in listed]
    assert [f for f in faults if f.code not in CATALOG or f.switch not in (*SWITCHES, None)] == []


def test_a_webhook_is_mentioned_but_neither_shown_nor_called():
    with Collector() as server:
        os.environ["OBSERVATORY_WEBHOOK_URL"] = f"{server.url}/services/hush"
        done = observatory("doctor")
    assert "webhook: set" in done.stdout
    assert not any(part in done.stdout + done.stderr for part in ("hush", server.url.removeprefix("http://")))
    assert not server.headers
