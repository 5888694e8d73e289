"""The webhook, against a server on loopback."""

import json
import logging
import os
import signal
import threading
import time
import uuid
from pathlib import Path

import pytest
import torch

import observatory
from observatory import Finding
from observatory.core.settings import Settings
from tests.support import processes
from tests.support.any_loop import LOOPS, with_trainer
from tests.support.patience import be_patient
from tests.support.servers import Collector, eventually
from tests.support.toys import AfterStep, Toy, finding, findings, rows, trained, trainer

pytestmark = pytest.mark.newest_only


@pytest.fixture
def server():
    with Collector() as collector:
        collector.token = uuid.uuid4().hex  # each address has its own rate limit
        os.environ.update(OBSERVATORY_WEBHOOK_URL=f"{collector.url}/services/{collector.token}", no_proxy="127.0.0.1")
        yield collector


def posts(server, *keys, least=0):
    """On a busy host a run may end before its last posts have arrived."""
    eventually(lambda: len(server.pushes) >= least)
    bodies = [json.loads(body) for body in list(server.pushes)]
    return sorted(tuple(body.get(key) for key in keys) for body in bodies) if keys else bodies


def saying(*codes):
    return lambda event: [Finding(code) for code in codes] if isinstance(event, observatory.Interval) else []


@pytest.mark.parametrize("loop", LOOPS)
def test_a_healthy_run_posts_its_end_alone(server, loop):
    loop(run_name="job")
    [post] = posts(server, least=1)
    assert (post["event"], post["step"], post["text"][:13]) == ("finished", 4, "job: Finished")


def test_evaluations_that_end_well_post_nothing(server):
    trainer(Toy(), None).evaluate(rows(4))
    assert posts(server) == []


def test_each_first_warning_the_divergence_and_the_death_are_posted(server):
    with pytest.raises(observatory.NonFiniteError):
        with_trainer(steps=8, spoil=lambda model, x, loss: loss * float("nan"))
    warned = [("warning", "nonfinite-gradients"), ("warning", "nonfinite-loss")]
    assert posts(server, "event", "code", least=4) == [("died", None), ("diverged", "training-diverged"), *warned]


def test_a_stall_is_posted_while_it_lasts(server):
    def hang(step):
        deadline = time.monotonic() + 40
        while step == 4 and "in hang" not in str(server.pushes) and time.monotonic() < deadline:
            time.sleep(0.05)

    with_trainer(hang, steps=6, stall_after=0.1)
    assert any("in hang" in post["text"] for post in posts(server) if post["event"] == "stalled")


def terminated():
    be_patient()
    with_trainer(lambda step: step == 2 and signal.raise_signal(signal.SIGTERM))


def test_a_death_by_a_signal_is_posted(server):
    processes.start(terminated)[1][0].join()
    assert posts(server, "event", "error") == [("died", "SIGTERM")]


def on_a_rank(crashes):
    rank = torch.distributed.get_rank()
    crash = AfterStep(lambda step, _: crashes and step == 2 and {}["on all ranks"])
    try:
        trained(Toy(), rows(8), crash, ours={"detectors": saying("of-all", *["of-rank-1"] * rank)}, **processes.DDP)
    except KeyError:
        assert crashes
    for thread in threading.enumerate():
        if thread.name in ("observatory-close", "observatory-webhook"):
            thread.join()
    torch.distributed.barrier()


@pytest.mark.parametrize(("crashes", "end"), [(False, "finished"), (True, "died")])
def test_one_rank_speaks_unless_the_event_is_anothers_own(server, crashes, end):
    processes.on_ranks(on_a_rank, crashes)
    assert posts(server, "event", "code") == [(end, None), ("warning", "of-all"), ("warning", "of-rank-1")]
    assert [post["rank"] for post in posts(server) if post.get("code") == "of-rank-1"] == [1]


def test_warnings_are_rate_limited_and_do_not_crowd_out_the_end(server):
    with_trainer(steps=1, detectors=saying(*(f"code-{i}" for i in range(15))))
    assert posts(server, "event", least=11) == [("finished",)] + [("warning",)] * 10
    assert any("5 posts went over the rate limit" in post["text"] for post in posts(server))


def test_a_server_that_never_answers_holds_up_neither_the_steps_nor_the_end(server):
    server.delay = 60
    with_trainer(lambda step: step == 2 and eventually(lambda: server.pushes), detectors=saying("early"))
    assert "webhook" in eventually(lambda: findings("export-failed"))[0]["message"]


def test_a_users_text_stays_text(server):
    with_trainer(run_name="<!channel> @everyone <http://x|y> &\nFinished")
    [post] = posts(server, least=1)
    assert post["text"].startswith("&lt;!channel&gt; @\u200beveryone &lt;http://x|y&gt; &amp;\\nFinished: ")
    assert post["mrkdwn"] is False


@pytest.mark.parametrize("status", [302, 404, 503])
def test_a_refusal_is_reported_and_the_address_shows_nowhere(server, caplog, capfd, monkeypatch, status):
    be_patient(monkeypatch.setattr)
    caplog.set_level(logging.DEBUG)
    server.status = status
    url = os.environ["OBSERVATORY_WEBHOOK_URL"].replace("//", f"//me:{server.token}@")
    with_trainer(webhook_url=url)
    assert f"HTTP {status}" in finding("export-failed")["message"]
    assert (len(server.pushes), server.headers[0]["Authorization"][:6]) == (1 + (status == 503), "Basic ")
    records = [file.read_text() for file in Path(os.environ["OBSERVATORY_DIR"]).rglob("*.jsonl")]
    outputs = [*records, caplog.text, *capfd.readouterr(), repr(Settings.load({})), *map(bytes.decode, server.pushes)]
    assert not [output for output in outputs if server.token in output]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("hooks.example/a/b/", "https://hooks.example/a/b/"), ("localhost:80/a?b=c", "http://localhost:80/a?b=c")],
)
def test_an_address_is_kept_whole_and_defaults_to_https(typed, meant):
    assert Settings.load({"webhook_url": typed}).webhook_url == meant


@pytest.mark.parametrize("typed", ["htps://hooks.example/hunter2", "https://hooks.example/hunter2 x", "true"])
def test_a_refused_address_is_not_echoed(typed):
    with pytest.raises(observatory.SettingsError) as raised:
        Settings.load({"webhook_url": typed})
    assert "hunter2" not in str(raised.value)
